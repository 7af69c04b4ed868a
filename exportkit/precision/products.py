"""Make a `Linear` node of each plain product with a weight that is spelled another way, so that it can be rounded."""

from __future__ import annotations

import onnx_ir as ir

from exportkit.lowering.emitter import OURS, Emitter, Value, dims, made_by
from exportkit.lowering.graph import Graph
from exportkit.precision.spellings import einsum_axes


def _moved(g: Emitter, value: Value, source: int, destination: int) -> Value:
    order = list(range(len(dims(value))))
    destination %= len(order)
    order.insert(destination, order.pop(source))
    return g.transpose(value, order)


def _axes(node: ir.Node, x: Value, weight_at: int) -> tuple[bool, int, int] | None:
    if node.op_type == "Einsum":
        return einsum_axes(node.attributes["equation"].as_string(), weight_at)
    return (False, -2, -2) if weight_at == 0 and len(dims(x)) > 1 else None  # weight @ x


def respell_products(graph: Graph) -> None:
    g = graph.g
    for node in graph.nodes("Einsum", "MatMul"):
        for weight_at in (1, 0) if len(node.inputs) == 2 else ():
            operand, x = node.inputs[weight_at], node.inputs[1 - weight_at]
            swapped = made_by(operand, "Transpose")
            weight = swapped.inputs[0] if swapped else operand
            if "tensor" not in weight.meta or len(dims(weight)) != 2 or not (axes := _axes(node, x, weight_at)):
                continue
            transposed, x = axes[0] != bool(swapped), _moved(g, x, axes[1], -1)
            outputs, inputs = dims(weight)[:: -1 if transposed else 1]
            if dims(x)[-1] == inputs:  # einsum would broadcast an axis of 1
                product = g.op(f"{OURS}::Linear", x, weight, transposed=int(transposed), shape=(*dims(x)[:-1], outputs))
                graph.replace(node.outputs[0], _moved(g, product, -1, axes[2]))
                break
