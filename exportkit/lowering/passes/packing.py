"""Projections of one input become one product, so that decoding wakes its threads less often."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from exportkit.lowering.emitter import OURS, dims, typed
from exportkit.lowering.graph import Graph

_LARGE = 2**21  # bytes; from here on, splitting the result costs more than the extra call


def pack_projections(graph: Graph) -> None:
    groups: dict[Any, list[Any]] = defaultdict(list)
    for node in graph.nodes("Linear"):
        x, weight = node.inputs
        size = math.prod(dims(weight)) * weight.meta.get("storage", 32) // 8
        if len(weight.uses()) == 1 and size < _LARGE:  # a shared weight must stay one tensor
            groups[x, node.attributes["transposed"].value, weight.meta.get("storage")].append(node)
    for (x, transposed, _), nodes in groups.items():
        if len(nodes) > 1:
            widths = [dims(node.outputs[0])[-1] for node in nodes]
            weights = [node.inputs[1] for node in nodes]
            packed = graph.g.op(
                f"{OURS}::Linear", x, *weights, transposed=transposed, shape=(*dims(x)[:-1], sum(widths))
            )
            parts = graph.g.node("Split", [packed, graph.g.const(widths)], len(nodes), axis=-1)
            for node, part in zip(nodes, parts, strict=True):
                graph.replace(node.outputs[0], typed(part, packed.dtype, dims(node.outputs[0])))
            graph.count("packed projections")
