"""Attention without a growing cache, as onnxruntime's MultiHeadAttention: an encoder's own, and cross-attention.

The kernel looks at every key, and adds the model's own bias as it is. So nothing has to be known of the mask, and a
query that sees no key gets what it gets in eager. Forms of masking for which that would not hold are left alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import onnx_ir as ir

from exportkit.lowering.emitter import FLOAT, MICROSOFT, RESHAPES, Dims, Emitter, Value, dims, has_dims, made_by
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.attention_scores import LOWEST, Scores, scores_of
from exportkit.lowering.patterns import only_user
from exportkit.lowering.rules import Rule, require

OP_TYPE = "MultiHeadAttention"


class _Match(NamedTuple):
    scores: Scores
    shape: Dims  # of the scores: [rows, heads, queries, keys], or with the first two merged
    value: Value
    output: Value


def _pattern(softmax: ir.Node) -> Iterator[_Match]:
    (logits,), (weights,) = softmax.inputs, softmax.outputs
    output = only_user(weights, "MatMul")
    if logits is None or output is None or not has_dims(weights):
        return
    shape, (left, value) = dims(weights), made_by(output, "MatMul").inputs
    is_over_keys = left is weights and softmax.attributes["axis"].value == len(shape) - 1
    if is_over_keys and (scores := scores_of(logits, shape[-2:])):
        yield _Match(scores, shape, value, output)


def _is_cross_state(graph: Graph, value: Value) -> bool:
    while node := made_by(value, *RESHAPES, "Expand"):
        value = node.inputs[0]
    return any(graph.inputs[slot.past] is value for slot in graph.spec.read_only)


def _check(graph: Graph, match: _Match) -> None:
    scores, shape, value, output = match
    operands = (scores.query, scores.transposed_key, value, output)
    require(all(has_dims(each) and each.dtype == FLOAT for each in operands), "it is not in fp32")
    has_heads = len(shape) == 3 or (len(shape) == 4 and isinstance(shape[1], int))
    require(
        has_heads and all(dims(each)[:-2] == shape[:-2] for each in operands),
        "its heads are laid out in a way of its own",
    )
    size = dims(value)[-1]
    require(isinstance(size, int) and dims(scores.query)[-1] == size, "its keys and values differ in width")
    require(not scores.softcap, "the kernel has no softcap")
    only_adds = not scores.is_floored and all(bias.shown_where is None for bias in scores.biases[:-1])
    require(only_adds, "a query that sees no key would get another result")


def _bias(g: Emitter, scores: Scores, shape: Dims) -> Value | None:
    """[rows or 1, heads or 1, queries, keys]"""
    if not scores.biases:
        return None
    total = reduce(partial(g.math, "Add"), (bias.emit(g) for bias in scores.biases))
    if len(scores.biases) > 1 and scores.biases[-1].shown_where is not None:  # a fill replaces, so it can't overflow
        total = g.math("Max", total, LOWEST)
    *outer, queries, keys = (1,) * (len(shape) - len(dims(total))) + dims(total)
    rows, heads = (*outer, 1)[:2]
    return g.expand(g.reshape(total, (rows, heads, queries, keys)), (rows, heads, *shape[-2:]))


def _by_token(g: Emitter, by_head: Value) -> Value:
    return g.flatten(g.swap(by_head, 1, 2), 2) if len(dims(by_head)) == 4 else by_head


def _to_kernel(graph: Graph, match: _Match) -> None:
    g, (scores, shape, value, output) = graph.g, match
    query, key = _by_token(g, scores.query), g.swap(scores.transposed_key, -1, -2)
    if made_by(value, "Transpose"):  # the kernel takes keys and values by token or by head, so they stay as they lie
        key, value = _by_token(g, key), _by_token(g, value)
    inputs = (query, key, value, None, None, _bias(g, scores, shape))
    heads = shape[1] if len(shape) == 4 else 1
    result = g.op(f"{MICROSOFT}::{OP_TYPE}", *inputs, shape=dims(query), num_heads=heads, scale=float(scores.scale))
    if len(shape) == 4:
        rows, _, queries, size = dims(scores.query)
        result = g.swap(g.reshape(result, (rows, queries, heads, size)), 1, 2)
    graph.replace(output, result)


def fuse_full_attention(graph: Graph) -> bool:
    def pattern(softmax: ir.Node) -> Iterator[_Match]:
        return (each for each in _pattern(softmax) if graph.is_encoder or _is_cross_state(graph, each.value))

    name = "encoder attention" if graph.is_encoder else "cross-attention"
    return Rule(name=name, op_types=("Softmax",), pattern=pattern, check=_check, rewrite=_to_kernel, is_fusion=True)(
        graph
    )
