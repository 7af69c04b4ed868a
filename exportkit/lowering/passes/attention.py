"""Attention, with its cache, as onnxruntime's GroupQueryAttention.

Every row is given the full length, and the model's own mask goes in `attention_bias`. That is right for any padding.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import sympy

from exportkit.lowering.emitter import FLOAT, INT32, MICROSOFT, Emitter, Value, dims, made_by, typed
from exportkit.lowering.graph import Graph, ancestors
from exportkit.lowering.match import NoMatch
from exportkit.lowering.passes.attention_mask import established_window
from exportkit.lowering.passes.attention_pattern import Attention, Scores, read_attention
from exportkit.tracing.sizes import B, S, T


def _appended(graph: Graph, present: Value) -> tuple[Value, Value]:
    """The past input and the new entries, if attention reads the cache just as the graph returns it."""
    if made_by(present, "GroupQueryAttention"):
        raise NoMatch("it reads the cache that other attention has written")
    joined = made_by(present, "Concat")
    slot = joined.inputs[0].meta.get("slot") if joined and len(joined.inputs) == 2 else None
    if slot is None or len(dims(present)) != 4 or graph.output(slot.present) is not present:
        raise NoMatch("its keys or values change between the cache and attention")
    return joined.inputs[0], joined.inputs[1]


def _window(graph: Graph, bias: Value) -> int | None:
    """The kernel skips keys outside a window. The bias hides them too, so this only saves time."""
    if "window" not in bias.meta:  # many layers share one mask
        bias.meta["window"] = established_window(graph, bias)
    return bias.meta["window"]


def _heads(scores: Scores) -> int:
    return int(sympy.simplify(math.prod(dims(scores.query)[:-2]) / B))


def _bias(g: Emitter, scores: Scores) -> Value:
    heads = _heads(scores)
    if not scores.biases:
        raise NoMatch("it has no mask")

    def four_axes(bias: Value) -> Value:
        shape = dims(bias)
        if len(shape) == 3 and shape[0] == B * heads:
            return g.reshape(bias, (B, heads, *shape[1:]))
        return g.reshape(bias, (1,) * (4 - len(shape)) + shape)

    total = reduce(lambda left, right: g.math("Add", left, right), map(four_axes, scores.biases))
    return g.expand(total, (*dims(total)[:2], S, T))


def _fuse(graph: Graph, found: Attention) -> None:
    g, scores = graph.g, found.scores
    (past_key, key), (past_value, value) = _appended(graph, found.key), _appended(graph, found.value)
    _, kv_heads, _, size = dims(key)
    heads = _heads(scores)
    if dims(value) != dims(key):
        raise NoMatch("its keys and values differ in width")
    if size % 8:
        raise NoMatch(f"its head size, {size}, is no multiple of 8")
    if {found.key.producer(), found.value.producer()} & set(ancestors(scores.biases)):
        raise NoMatch("its mask depends on its cache")
    if graph.options.target == "web" and not graph.spec.splits_calls:
        raise NoMatch("the web kernel takes a second turn a row at a time, and this model needs the whole call")
    bias = _bias(g, scores)
    window = _window(graph, bias)

    query = g.reshape(scores.query, (B, heads, S, size))
    inputs: list[Value | None] = [g.flatten(g.swap(each, 1, 2), 2) for each in (query, key, value)]
    inputs += [past_key, past_value, g.expand(g.cast(T - 1, INT32), (B,)), g.cast(T, INT32), None, None, None]
    inputs += [bias, found.sink]
    if graph.options.target == "ort":  # query_seqlens admits several tokens onto a past at batch > 1
        inputs += [None] * 4 + [g.expand(g.cast(S, INT32), (B,))]
    output, present_key, present_value = g.node(
        f"{MICROSOFT}::GroupQueryAttention",
        inputs,
        3,
        num_heads=heads,
        kv_num_heads=kv_heads,
        scale=float(scores.scale),
        softcap=scores.softcap,
        local_window_size=window,
    )
    by_head = g.swap(g.reshape(typed(output, FLOAT, (B, S, heads * size)), (B, S, heads, size)), 1, 2)
    graph.replace(found.output, g.reshape(by_head, dims(found.output)))
    graph.replace(found.key, present_key)
    graph.replace(found.value, present_value)
    graph.count("attention")


def allow_parts_if_causal(graph: Graph) -> None:
    """A token that sees later ones would miss those in the next chunk."""
    if not graph.splits_if_causal:
        return
    with suppress(NoMatch):
        found = [each for node in graph.nodes("Softmax") if (each := read_attention(graph.g, node.outputs[0]))]
        for attention in found:
            _window(graph, _bias(graph.g, attention.scores))
        graph.spec = replace(graph.spec, splits_calls=bool(found))


def fuse_attention(graph: Graph) -> None:
    index = 0
    for node in graph.nodes("Softmax"):
        try:
            found = read_attention(graph.g, node.outputs[0])
            if found is None:
                continue
            _fuse(graph, found)
        except NoMatch as reason:
            graph.unfused[str(reason)].append(index)
        index += 1
    if not index and any(slot.name == "key" for slot in graph.spec.slots):
        graph.facts.notes.append("Standard operators in attention: it has no softmax over [new tokens, all tokens].")
