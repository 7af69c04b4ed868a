"""Recognise attention in the standard operators that a layer's own code traced to, and make it one node.

This reads what the code computed, and never the model's config. The node says nothing of causality or of the cache:
each kernel's own rule establishes what that kernel assumes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import onnx_ir as ir
import sympy

from exportkit.lowering.emitter import (
    RESHAPES,
    Dims,
    Emitter,
    Value,
    dims,
    has_dims,
    made_by,
    operands,
    reshaped_from,
    scalar,
)
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Attention
from exportkit.lowering.passes.attention_scores import Bias, Scores, scores_of
from exportkit.lowering.patterns import last_axis_slice, only_user, pairs
from exportkit.lowering.rules import Refusal, Rule, require
from exportkit.tracing.sizes import B, S, T


@dataclass(frozen=True)
class _Match:
    softmax: ir.Node
    scores: Scores
    key: Value | None  # None if the graph has it only transposed
    value: Value
    sink: Value | None  # [1, heads, 1, 1]
    output: Value  # [B, heads, S, size], or with the first two merged

    @property
    def heads(self) -> sympy.Expr:
        return sympy.cancel(math.prod(dims(self.scores.query)[:-2]) / B)


def _without_sink(logits: Value) -> tuple[Value, Value | None]:
    """The scores and the sinks in `cat(scores, sinks) - max`."""
    for shifted, largest in pairs(logits, "Sub"):
        if (node := made_by(largest, "ReduceMax")) and node.inputs[0] is shifted and dims(largest)[-1] == 1:
            logits = shifted
    joined = made_by(logits, "Concat")
    if not joined or len(joined.inputs) != 2 or dims(joined.inputs[1])[-1] != 1:
        return logits, None
    scores, sink = operands(joined)
    while node := made_by(sink, "Expand"):
        sink = node.inputs[0]
    require(dims(sink) == (1, dims(logits)[1], 1, 1), "its attention sinks vary by token")
    return scores, sink


def _ungrouped(value: Value) -> Value:
    """Keys or values before their repetition for grouped heads, and before any merging of the batch with the heads."""
    node = made_by(value, *RESHAPES)
    if node and (spread := made_by(node.inputs[0], "Expand")):
        shape = dims(spread.inputs[0])  # [B, groups, 1, T, size]
        if len(shape) == 5 and shape[2] == 1 and dims(spread.outputs[0])[1] == shape[1]:
            by_group = (*shape[:2], *shape[3:])
            source = reshaped_from(spread.inputs[0], by_group)
            return source if dims(source) == by_group else value
    if node and len(dims(value)) == 3 and dims(node.inputs[0])[-2:] == dims(value)[-2:]:
        return node.inputs[0]
    return value


def _key(scores: Scores) -> tuple[Value | None, Scores]:
    """The keys before their transpose, and the scores with any factor on the keys taken into their scale."""
    node, rank = made_by(scores.transposed_key, "Transpose"), len(dims(scores.transposed_key))
    if node is None or list(node.attributes["perm"].value) != [*range(rank - 2), rank - 1, rank - 2]:
        return None, scores
    key = _ungrouped(node.inputs[0])
    for unscaled, factor in pairs(key, "Mul"):
        if (number := scalar(factor) or 0) > 0:
            return _ungrouped(unscaled), replace(scores, scale=scores.scale * number)
    return key, scores


def _spans_the_sequence(softmax: ir.Node) -> bool:
    """Whether it runs over [new tokens, all tokens], with or without a sink."""
    (weights,) = softmax.outputs
    shape = dims(weights) if has_dims(weights) else ()
    return shape[-2:] in ((S, T), (S, T + 1)) and softmax.attributes["axis"].value == len(shape) - 1


def _pattern(softmax: ir.Node) -> Iterator[_Match]:
    if not _spans_the_sequence(softmax):
        return
    logits, sink = _without_sink(operands(softmax)[0])
    weights = softmax.outputs[0]
    if sink is not None:
        without_sink = only_user(weights, "Slice")
        cut = None if without_sink is None else last_axis_slice(without_sink)
        if without_sink is None or cut is None or (cut.start, cut.step) != (0, 1):
            raise Refusal("it uses its attention sinks in a way of its own")
        weights = without_sink
    weights = only_user(weights, "Reshape") or weights
    output = only_user(weights, "MatMul")
    product = made_by(output, "MatMul")
    if output is None or product.inputs[0] is not weights or dims(weights)[-2:] != (S, T):
        raise Refusal("its attention weights do more than multiply the values")
    scores = scores_of(logits, (S, T))
    if scores is None:
        raise Refusal("its scores are no scaled product of queries and keys plus a bias")
    key, scores = _key(scores)
    yield _Match(softmax, scores, key, _ungrouped(product.inputs[1]), sink, output)


def _fits(bias: Dims, heads: sympy.Expr) -> bool:
    """Whether a bias has the batch and the heads as two axes, or merged into one."""
    if len(bias) == 3 and bias[0] == B * heads:
        return True
    rows, by_head, _, _ = (1, 1, 1, 1, *bias)[-4:]
    return len(bias) <= 4 and rows in (1, B) and by_head in (1, heads)


def _check(graph: Graph, match: _Match) -> None:
    scores = match.scores
    rows = dims(match.key or scores.transposed_key)[0]
    is_usual = len(dims(scores.query)) in (3, 4) and rows == B and match.heads.is_Integer
    require(
        is_usual and all(_fits(bias.shape, match.heads) for bias in scores.biases),
        "its heads are laid out in a way of its own",
    )


def _emit_bias(g: Emitter, bias: Bias, heads: int) -> Value:
    """With four axes."""
    value = bias.emit(g)
    shape = dims(value)
    if len(shape) == 3 and shape[0] == B * heads:
        return g.reshape(value, (B, heads, *shape[1:]))
    return g.reshape(value, (1,) * (4 - len(shape)) + shape)


def _rewrite(graph: Graph, match: _Match) -> None:
    g, scores, heads = graph.g, match.scores, int(match.heads)
    bias = None
    if scores.biases:
        terms = [_emit_bias(g, each, heads) for each in scores.biases]
        total = reduce(lambda left, right: g.math("Add", left, right), terms)
        bias = g.expand(total, (*dims(total)[:2], S, T))
    attention = Attention(
        spelled_out=match.output,
        query=g.reshape(scores.query, (B, heads, *dims(scores.query)[-2:])),
        key=match.key or g.swap(scores.transposed_key, -1, -2),
        value=match.value,
        bias=bias,
        sink=None if match.sink is None else g.flatten(match.sink, 0),
        scale=scores.scale,
        softcap=scores.softcap,
    )
    graph.attention_layers[attention.emit(g)] = graph.attention_layers[match.softmax]


_RULE = Rule(name="attention pattern", op_types=("Softmax",), pattern=_pattern, check=_check, rewrite=_rewrite)


def recognise_attention(graph: Graph) -> bool:
    softmaxes = filter(_spans_the_sequence, graph.nodes("Softmax"))
    graph.attention_layers = {softmax: layer for layer, softmax in enumerate(softmaxes)}
    return _RULE(graph)
