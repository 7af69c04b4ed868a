"""Turn each remaining `Linear` node into a MatMul, with its weights stored once and in the layout that it reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from exportkit.loading.weights import row_chunks
from exportkit.lowering.emitter import Value, dims
from exportkit.lowering.graph import Graph
from exportkit.lowering.tensors import StreamedTensor


def packed_name(weights: list[Value]) -> str:
    """`layers.0.q_proj.weight` and `layers.0.k_proj.weight` give `layers.0.q_proj.weight+k_proj.weight`."""
    first, *others = (str(weight.name) for weight in weights)
    return "+".join([first, *(".".join(name.split(".")[-2:]) for name in others)])


def _matrix(graph: Graph, weights: list[Value], transposed: bool) -> Value:
    """The weights side by side, as [K, N]."""
    read = graph.skeleton.read
    shape = (dims(weights[0])[not transposed], sum(dims(weight)[transposed] for weight in weights))

    def chunks() -> Iterator[np.ndarray]:
        for rows in row_chunks(shape):
            tensors = [weight.meta["tensor"] for weight in weights]
            parts = [read(each, rows) if transposed else read(each, slice(None), rows).T for each in tensors]
            yield torch.cat([part.contiguous() for part in parts], dim=1).numpy()

    dtype: Any = weights[0].dtype
    return graph.g.initializer(packed_name(weights) + ".T" * (not transposed), StreamedTensor(chunks, dtype, shape))


def store_weights(graph: Graph) -> None:
    g, stored = graph.g, {}
    for node in graph.nodes("Linear"):
        x, *weights = node.inputs
        transposed = bool(node.attributes["transposed"].value)
        users = weights[0].consumers()
        if any(user.op_type != "Linear" or user.attributes["transposed"].value != transposed for user in users):
            matrix = weights[0] if transposed else g.swap(weights[0], 0, 1)  # tied, as to the embedding table
        else:
            if weights[0] not in stored:
                stored[weights[0]] = _matrix(graph, weights, transposed)
            matrix = stored[weights[0]]
        graph.replace(node.outputs[0], g.op("MatMul", x, matrix))
