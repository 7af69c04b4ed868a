"""Make a `Linear` node of each plain product with a weight that is spelled another way, so that it can be rounded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from exportkit.lowering.emitter import Emitter, Value, dims, made_by, operands
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.rules import Rule, require
from exportkit.lowering.tensors import is_weight
from exportkit.precision.spellings import Axes, einsum_axes


def _moved(g: Emitter, value: Value, source: int, destination: int) -> Value:
    order = list(range(len(dims(value))))
    destination %= len(order)
    order.insert(destination, order.pop(source))
    return g.transpose(value, order)


class _Product(NamedTuple):
    result: Value
    x: Value
    weight: Value
    axes: Axes


def _axes(node: ir.Node, x: Value, weight_at: int) -> Axes | None:
    if node.op_type == "Einsum":
        return einsum_axes(node.attributes["equation"].as_string(), weight_at)
    return Axes(transposed=False, summed=-2, output=-2) if weight_at == 0 and len(dims(x)) > 1 else None  # weight @ x


def _products(node: ir.Node) -> Iterator[_Product]:
    inputs = operands(node)
    for weight_at in (1, 0) if len(inputs) == 2 else ():
        operand, x = inputs[weight_at], inputs[1 - weight_at]
        swapped = made_by(operand, "Transpose")
        weight = swapped.inputs[0] if swapped else operand
        if is_weight(weight) and len(dims(weight)) == 2 and (axes := _axes(node, x, weight_at)):
            yield _Product(node.outputs[0], x, weight, axes._replace(transposed=axes.transposed != bool(swapped)))


def _check(graph: Graph, product: _Product) -> None:
    inputs = dims(product.weight)[0 if product.axes.transposed else 1]
    require(dims(product.x)[product.axes.summed] == inputs, "einsum broadcasts the summed axis")


def _rewrite(graph: Graph, product: _Product) -> None:
    g, axes = graph.g, product.axes
    result = Linear(_moved(g, product.x, axes.summed, -1), (product.weight,), axes.transposed).emit(g)
    graph.replace(product.result, _moved(g, result, -1, axes.output))


respell_products = Rule(
    name="products", op_types=("Einsum", "MatMul"), pattern=_products, check=_check, rewrite=_rewrite
)
