"""Latent attention in its absorbed form, for the steps in which that takes fewer operations.

The cache holds one latent vector for each token, and the model multiplies all of them into every head's keys and values
at each step. Products associate, so the keys' matrix can be applied to the queries instead, and the values' matrix to
the weighted sum of the latents. That holds for any mask and any cache. It spares the work on the past, but each pair
of a query and a key then costs a latent's width twice, so a long call keeps the model's own operators.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from exportkit.lowering.emitter import BOOL, INT64, Emitter, Value, dims, made_by, reshaped_from
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Attention, Choice, Linear
from exportkit.lowering.passes.attention_plain import mix, products_of
from exportkit.lowering.passes.matrices import matrix_of
from exportkit.lowering.patterns import Cut, last_axis_slice
from exportkit.lowering.rules import Rule
from exportkit.tracing.sizes import B, S, T


class _Latent(NamedTuple):
    """A head's key is a run of its part of the expansion, followed by `shared`. Its value is another run."""

    node: ir.Node
    expansion: Linear  # of the latents, [B, 1, T, rank]
    keys: range
    values: range
    shared: Value  # [B, 1, T, width], which carries the rotation


def _expansion(by_head: Value) -> Linear | None:
    """The product that gives [B, heads, T, width], from one vector for each token."""
    swap = made_by(by_head, "Transpose")
    if not swap or list(swap.attributes["perm"].value) != [0, 2, 1, 3]:
        return None
    product = made_by(reshaped_from(swap.inputs[0], ()), Linear.OP_TYPE)
    return Linear.of(product) if product and dims(product.inputs[0])[:-1] in ((B, 1, T), (B, T)) else None


def _run(cut: Cut, value: Value) -> range:
    return range(cut.start, cut.start + dims(value)[-1])


def _pattern(node: ir.Node) -> Iterator[_Latent]:
    attention = Attention.of(node)
    joined, by_head = made_by(attention.key, "Concat"), (B, dims(attention.query)[1], T)
    if not joined or len(joined.inputs) != 2 or any(dims(each)[:-1] != by_head for each in joined.inputs):
        return
    own, repeated = joined.inputs[0], made_by(joined.inputs[1], "Expand")
    keys, values = last_axis_slice(own), last_axis_slice(attention.value)
    if not (repeated and keys and values and keys.source is values.source and keys.step == values.step == 1):
        return
    shared, expansion = repeated.inputs[0], _expansion(keys.source)
    if expansion and min(keys.start, values.start) >= 0 and dims(shared) == (B, 1, *dims(joined.inputs[1])[2:]):
        yield _Latent(node, expansion, _run(keys, own), _run(values, attention.value), shared)


def _by_head(g: Emitter, x: Value, matrices: Value) -> Value:
    """[B, heads, S, inputs] by [heads, inputs, outputs]. Each matrix is read once for all rows."""
    heads, inputs, outputs = dims(matrices)
    rows = g.reshape(g.swap(x, 0, 1), (heads, B * S, inputs))
    product = g.op("MatMul", rows, matrices, shape=(heads, B * S, outputs))
    return g.swap(g.reshape(product, (heads, B, S, outputs)), 0, 1)


def _absorbed(g: Emitter, match: _Latent) -> Value:
    attention, (_, expansion, keys, values, shared) = Attention.of(match.node), match
    heads, rank = dims(attention.query)[1], dims(expansion.x)[-1]
    latents = g.reshape(expansion.x, (B, 1, T, rank))
    matrix = g.reshape(matrix_of(g, expansion), (rank, heads, sum(expansion.widths) // heads))
    of_keys, of_values = (g.slice(matrix, 2, run.start, len(run)) for run in (keys, values))
    own_query = _by_head(g, g.slice(attention.query, 3, 0, len(keys)), g.transpose(of_keys, (1, 2, 0)))
    shared_query = g.slice(attention.query, 3, len(keys), dims(shared)[-1])
    products = g.math("Add", products_of(g, own_query, latents), products_of(g, shared_query, shared))
    return _by_head(g, mix(g, replace(attention, value=latents), products), g.swap(of_values, 0, 1))


def _rewrite(graph: Graph, match: _Latent) -> None:
    g, (result,) = graph.g, match.node.outputs
    rank, width = dims(match.expansion.x)[-1], len(match.keys) + len(match.values)
    added, spared = S * T * (2 * rank - width), (T - S) * rank * width  # multiplications, for each head
    is_cheaper = g.math("Less", added, spared, dtype=INT64, result=BOOL)
    absorbed = g.reshape(_absorbed(g, match), dims(result))
    graph.replace(result, Choice(is_cheaper, absorbed, Attention.of(match.node).spelled_out).emit(g))


_RULE = Rule(name="latent attention", op_types=(Attention.OP_TYPE,), pattern=_pattern, rewrite=_rewrite, is_fusion=True)


def absorb_latent_attention(graph: Graph) -> bool:
    return graph.target.branches_cheaply and _RULE(graph)
