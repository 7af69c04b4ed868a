"""Compute only the chosen experts: one loop over those that some row chose, each multiplying its own rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from exportkit.lowering.aten.indexing import top_k
from exportkit.lowering.emitter import BOOL, INT64, Emitter, Value, dims, made_by, operands, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.rules import Rule, require


def _grouped_product(g: Emitter, rows: Value, matrices: Value, experts: Value, transposed: bool) -> Value:
    """rows [R, K] by matrices [E, N, K], or [E, K, N] if transposed."""
    count = dims(experts)[0]
    order = top_k(g, experts, count, 0, largest=False)[1]
    chosen, _, _, sizes = (typed(each, INT64, None) for each in g.node("Unique", [experts], 4, sorted=1))
    ends = g.op("CumSum", sizes, g.const(0))
    starts, ordered = g.op("Sub", ends, sizes), g.op("Gather", rows, order, axis=0)

    body = Emitter(ir.Graph([], [], nodes=[], name=g.name("expert")), outer=g)
    turn, proceed = body.input(g.name("turn"), INT64, ()), body.input(g.name("proceed"), BOOL, ())
    done = body.input(g.name("done"), INT64, None)
    done.type = parts = ir.SequenceType(ir.TensorType(rows.dtype))  # type: ignore[arg-type]
    start, end = (body.op("Gather", each, body.op("Unsqueeze", turn, g.const([0]))) for each in (starts, ends))
    matrix = body.op("Gather", matrices, body.op("Gather", chosen, turn), axis=0)
    product = body.op("Gemm", body.op("Slice", ordered, start, end, g.const([0])), matrix, transB=int(not transposed))
    more = body.op("SequenceInsert", done, product)
    body.graph.outputs.extend([body.op("Identity", proceed), more])

    (nothing,) = g.node("SequenceEmpty", [], dtype=int(rows.dtype))  # type: ignore[arg-type]
    (products,) = g.node("Loop", [g.op("Size", chosen), None, nothing], body=body.graph)
    more.type = nothing.type = products.type = parts
    joined = g.op("ConcatFromSequence", products, axis=0, dtype=rows.dtype)
    shape = (count, dims(matrices)[2 if transposed else 1])
    return g.op("Gather", joined, top_k(g, order, count, 0, largest=False)[1], axis=0, shape=shape)


class _Product(NamedTuple):
    """matrices[experts] @ rows, or rows @ matrices[experts] if `transposed`"""

    result: Value
    rows: Value
    matrices: Value
    experts: Value
    axis: int
    transposed: bool


def _products(node: ir.Node) -> Iterator[_Product]:
    left, right = operands(node)
    for picked, rows, transposed in ((left, right, False), (right, left, True)):
        if gather := made_by(picked, "Gather"):
            matrices, experts = operands(gather)
            yield _Product(node.outputs[0], rows, matrices, experts, gather.attributes.get_int("axis", 0), transposed)


def _check(graph: Graph, product: _Product) -> None:
    is_stack = product.axis == 0 and len(dims(product.matrices)) == 3 and len(dims(product.experts)) == 1
    require(is_stack, "it does not pick one matrix for each row out of a stack")
    shape = dims(product.rows)
    require(len(shape) == 3 and shape[1 if product.transposed else 2] == 1, "a matrix meets more than one vector")


def _rewrite(graph: Graph, product: _Product) -> None:
    g = graph.g
    rows, experts = g.flatten(product.rows, 1), g.cast(product.experts, INT64)
    grouped = _grouped_product(g, rows, product.matrices, experts, product.transposed)
    graph.replace(product.result, g.reshape(grouped, dims(product.result)))


loop_over_experts = Rule(
    name="loop over chosen experts",
    op_types=("MatMul",),
    pattern=_products,
    check=_check,
    rewrite=_rewrite,
    is_fusion=True,
)
