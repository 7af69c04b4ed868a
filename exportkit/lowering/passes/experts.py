"""Compute only the chosen experts: one loop over those that some row chose, each multiplying its own rows."""

from __future__ import annotations

import onnx_ir as ir

from exportkit.lowering.aten.indexing import top_k
from exportkit.lowering.emitter import BOOL, INT64, Emitter, Value, dims, made_by, typed
from exportkit.lowering.graph import Graph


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
    shape = (count, dims(matrices)[1 + transposed])
    return g.op("Gather", joined, top_k(g, order, count, 0, largest=False)[1], axis=0, shape=shape)


def loop_over_experts(graph: Graph) -> None:
    g = graph.g
    for node in graph.nodes("MatMul"):
        for side in (0, 1):
            picked, rows = made_by(node.inputs[side], "Gather"), node.inputs[1 - side]
            if not picked or picked.attributes.get_int("axis", 0) != 0:
                continue
            matrices, experts = picked.inputs
            shape = dims(rows)
            if (len(dims(matrices)), len(dims(experts)), len(shape)) == (3, 1, 3) and shape[2 - side] == 1:
                product = _grouped_product(g, g.flatten(rows, 1), matrices, g.cast(experts, INT64), bool(side))
                graph.replace(node.outputs[0], g.reshape(product, dims(node.outputs[0])))
                graph.count("loop over chosen experts")
