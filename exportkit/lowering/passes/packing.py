"""Projections of one input become one product, so that decoding wakes its threads less often."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import onnx_ir as ir

from exportkit.lowering.emitter import dims, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.tensors import weight_of

_LARGE = 2**21  # bytes; from here on, splitting the result costs more than the extra call


def _groups(graph: Graph) -> list[list[ir.Node]]:
    """The small products that share their input, and their weights' orientation, storage and form of codes."""
    groups = defaultdict(list)
    for node in graph.nodes(Linear.OP_TYPE):
        linear = Linear.of(node)
        (weight,) = linear.weights
        storage = graph.storage_of(weight)
        is_shared = len(weight.uses()) > 1  # and so must stay one tensor
        if not is_shared and math.prod(dims(weight)) * storage // 8 < _LARGE:
            groups[linear.x, linear.transposed, storage, graph.forms.get(weight_of(weight))].append(node)
    return [nodes for nodes in groups.values() if len(nodes) > 1]


def _pack(graph: Graph, nodes: list[ir.Node]) -> None:
    g, products = graph.g, [Linear.of(node) for node in nodes]
    packed = replace(products[0], weights=tuple(product.weights[0] for product in products))
    result = packed.emit(g)
    parts = g.node("Split", [result, g.const(packed.widths)], len(nodes), axis=-1)
    for node, part in zip(nodes, parts, strict=True):
        graph.replace(node.outputs[0], typed(part, result.dtype, dims(node.outputs[0])))


def pack_projections(graph: Graph) -> bool:
    groups = _groups(graph)
    for nodes in groups:
        _pack(graph, nodes)
        graph.count("packed projections")
    return bool(groups)
