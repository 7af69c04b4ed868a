"""An `Attention` node's formula in standard operators, for keys other than those that the model's own code read."""

from __future__ import annotations

from exportkit.lowering.emitter import Emitter, Value, dims
from exportkit.lowering.nodes import Attention
from exportkit.lowering.passes.attention_scores import LOWEST


def _by_group(g: Emitter, left: Value, right: Value) -> Value:
    """left @ right, where `right` may have fewer heads. It is not repeated: the heads that share one are stacked."""
    (rows, heads, queries, inner), (_, groups, _, width) = dims(left), dims(right)
    stacked = g.reshape(left, (rows, groups, heads // groups * queries, inner))
    product = g.op("MatMul", stacked, right, shape=(*dims(stacked)[:3], width))
    return g.reshape(product, (rows, heads, queries, width))


def products_of(g: Emitter, query: Value, key: Value) -> Value:
    """[B, heads, S, keys]"""
    return _by_group(g, query, g.swap(key, 2, 3))


def attend(g: Emitter, attention: Attention) -> Value:
    """[B, heads, S, the values' width]"""
    return mix(g, attention, products_of(g, attention.query, attention.key))


def mix(g: Emitter, attention: Attention, products: Value) -> Value:
    """The same, from the products of its queries and keys."""
    scores = g.math("Mul", products, attention.scale)
    if attention.softcap:
        scores = g.math("Mul", g.math("Tanh", g.math("Div", scores, attention.softcap)), attention.softcap)
    if attention.bias is not None:  # two masks add up to -inf, which would make a padded query's softmax NaN
        scores = g.math("Add", scores, g.math("Max", attention.bias, LOWEST))
    *by_query, keys = dims(scores)
    if attention.sink is not None:
        sinks = g.expand(g.reshape(attention.sink, (1, by_query[1], 1, 1)), (*by_query, 1))
        scores = g.concat([scores, sinks], 3)
    weights = g.slice(g.op("Softmax", scores, axis=3, shape=dims(scores)), 3, 0, keys)
    return _by_group(g, weights, attention.value)
