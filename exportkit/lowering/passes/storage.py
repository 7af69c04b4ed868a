"""Turn each remaining `Linear` node into a MatMul, with its weights stored once and in the layout that it reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from exportkit.loading.stored import row_chunks
from exportkit.loading.weights import Matrix
from exportkit.lowering.emitter import FLOAT, Value
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.tensors import StreamedTensor, weight_of


def packed_name(weights: Sequence[Value]) -> str:
    """`layers.0.q_proj.weight` and `layers.0.k_proj.weight` give `layers.0.q_proj.weight+k_proj.weight`."""
    first, *others = (str(weight.name) for weight in weights)
    return "+".join([first, *(".".join(name.split(".")[-2:]) for name in others)])


def _side_by_side(graph: Graph, linear: Linear) -> Value:
    """The weights as one [inputs, outputs] matrix."""
    parts = [Matrix(weight_of(value), transposed=not linear.transposed) for value in linear.weights]
    shape = (parts[0].shape[0], sum(linear.widths))

    def chunks() -> Iterator[np.ndarray]:
        for rows in row_chunks(shape):
            yield torch.cat([part.read(rows).contiguous() for part in parts], dim=1).numpy()

    name = packed_name(linear.weights) + ("" if linear.transposed else ".T")
    return graph.g.initializer(name, StreamedTensor(chunks, linear.weights[0].dtype or FLOAT, shape))


def _has_other_uses(linear: Linear) -> bool:
    """Whether something reads the weight as it lies, as a lookup does that it is tied to."""
    users = linear.weights[0].consumers()
    return any(user.op_type != Linear.OP_TYPE or Linear.of(user).transposed != linear.transposed for user in users)


def store_weights(graph: Graph) -> bool:
    g, stored, nodes = graph.g, {}, graph.nodes(Linear.OP_TYPE)
    for node in nodes:
        linear = Linear.of(node)
        first = linear.weights[0]
        if _has_other_uses(linear):
            matrix = first if linear.transposed else g.swap(first, 0, 1)
        else:
            if first not in stored:
                stored[first] = _side_by_side(graph, linear)
            matrix = stored[first]
        graph.replace(node.outputs[0], g.op("MatMul", linear.x, matrix))
    return bool(nodes)
