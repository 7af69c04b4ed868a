"""Tables are weights that are read a row at a time: embeddings, and the stacked matrices of experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from exportkit.lowering.emitter import FLOAT, Emitter, Value, dims
from exportkit.lowering.graph import Graph
from exportkit.precision.blocks import BLOCK


def _lookups(weight: Value) -> list[Any]:
    gathers = (use for use in weight.uses() if use.node.op_type == "Gather" and use.idx == 0)
    return [use.node for use in gathers if use.node.attributes.get_int("axis", 0) == 0]


def weights_of(graph: Graph) -> list[Value]:
    """The model's own tensors that the graph reads."""
    return [each for each in graph.g.graph.initializers.values() if "tensor" in each.meta and each.uses()]


def _parameters(graph: Graph) -> list[Value]:
    """Without the buffers: a computed table, as of sines and cosines, stays exact."""
    parameters = {id(parameter) for parameter in graph.skeleton.model.parameters()}
    return [weight for weight in weights_of(graph) if id(weight.meta["tensor"]) in parameters]


def compressible(graph: Graph) -> list[Value]:
    """The parameters that only lookups and matrix products read, and those in one orientation."""
    found = []
    for weight in _parameters(graph):
        products = [node for node in weight.consumers() if node.op_type == "Linear" and node.inputs[0] is not weight]
        orientations = {node.attributes["transposed"].value for node in products} | ({0} if _lookups(weight) else set())
        only_these = len(products) + len(_lookups(weight)) == len(weight.uses())
        if weight.dtype == FLOAT and len(dims(weight)) > 1 and only_these:
            if len(orientations) == 1:
                weight.meta.update(transposed=bool(orientations.pop()), is_table=bool(_lookups(weight)))
                found.append(weight)
    return found


def incompressible(graph: Graph) -> list[Value]:
    """The other parameters that are matrices, with two long axes. A bias or a short convolution is none."""
    compressed = {id(weight.meta["tensor"]) for weight in compressible(graph)}
    others = (weight for weight in _parameters(graph) if id(weight.meta["tensor"]) not in compressed)
    return [weight for weight in others if sum(size >= BLOCK for size in dims(weight)) > 1]


def replace_lookups(graph: Graph, weight: Value, look_up: Callable[[Emitter, Value], Value]) -> None:
    """`look_up(emitter, indices)` gives the rows in fp32. A lookup may stand in the body of a loop."""
    for node in _lookups(weight):
        inside = node.graph is not graph.g.graph
        g = Emitter(node.graph, outer=graph.g) if inside else graph.g
        graph.replace(node.outputs[0], look_up(g, node.inputs[1]))
        g.graph.remove(node, safe=True)
        if inside:
            g.graph.sort()
