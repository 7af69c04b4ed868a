"""The pass that stores weights in blocks: MatMulNBits for products, and a dequantizing lookup for tables."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from exportkit.contract.manifest import QuantizedMatrix, Rows
from exportkit.lowering.emitter import FLOAT, INT64, MICROSOFT, Emitter, Value, dims
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.storage import packed_name
from exportkit.lowering.tensors import StreamedTensor
from exportkit.precision.blocks import BLOCK, Blocks, to_8_bits
from exportkit.precision.calibrate import Calibration
from exportkit.precision.streaming import Matrix
from exportkit.precision.tables import replace_lookups

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level for its fast integer kernels


def _matrix(graph: Graph, weight: Value) -> Matrix:
    return Matrix(graph.skeleton, weight.meta["tensor"], weight.meta["transposed"])


def _stored(graph: Graph, calibration: Calibration, weights: tuple[Value, ...]) -> list[Value]:
    """Initializers for the codes, the scales and, at 4 bits, the zeros of these weights, one below the other."""
    bits, matrices = weights[0].meta["storage"], [_matrix(graph, weight) for weight in weights]

    def blocks(matrix: Matrix) -> Any:
        if bits == 4:
            return calibration.four_bit_blocks(matrix.tensor)
        return (to_8_bits(part) for _, part in matrix.chunks())

    def chunks(field: str) -> Iterator[np.ndarray]:
        return (getattr(part, field).numpy() for matrix in matrices for part in blocks(matrix))

    rows = (sum(matrix.shape[0] for matrix in matrices), *matrices[0].shape[1:-1])
    count, name = math.ceil(matrices[0].shape[-1] / BLOCK), packed_name(list(weights))
    shapes = [(*rows, count, BLOCK * bits // 8), (*rows, count), (*rows, math.ceil(count / 2))][: 2 + (bits == 4)]
    parts = [
        Rows(str(weight.name), matrix.shape[0], matrix.transposed)
        for weight, matrix in zip(weights, matrices, strict=True)
    ]
    graph.facts.quantized[name] = QuantizedMatrix(bits, BLOCK, parts)
    dtypes = (ir.DataType.UINT8, FLOAT, ir.DataType.UINT8)
    return [
        graph.g.initializer(f"{name}.{field}", StreamedTensor(partial(chunks, field), dtype, shape))
        for field, dtype, shape in zip(Blocks._fields, dtypes, shapes, strict=False)
    ]


def _dequantized(stored: list[Value], width: int, g: Emitter, indices: Value) -> Value:
    codes, scales = stored
    centred = g.math("Sub", g.op("Gather", codes, indices, axis=0), 128, dtype=FLOAT)
    scale = g.op("Unsqueeze", g.op("Gather", scales, indices, axis=0), g.const([-1]))
    blocks = g.op("Mul", centred, scale)
    shape = g.op("Concat", g.op("Shape", blocks, end=-2, dtype=INT64), g.const([-1]), axis=0)
    rows = g.op("Reshape", blocks, shape)
    return g.op("Slice", rows, g.const([0]), g.const([width]), g.const([-1])) if width % BLOCK else rows


def store_in_blocks(graph: Graph, calibration: Calibration) -> None:
    """For each weight whose `storage` is 4 or 8. A tied table's blocks serve its lookup and its product."""
    stored = cache(partial(_stored, graph, calibration))
    for node in graph.nodes("Linear"):
        x, *weights = node.inputs
        if (bits := weights[0].meta.get("storage")) in (4, 8):
            shape = dims(node.outputs[0])
            settings = {"bits": bits, "block_size": BLOCK, "accuracy_level": _INT8_ACTIVATIONS}
            product = graph.g.op(
                f"{MICROSOFT}::MatMulNBits", x, *stored(tuple(weights)), K=dims(x)[-1], N=shape[-1], **settings
            )
            graph.replace(node.outputs[0], product)
    for weight in list(graph.g.graph.initializers.values()):
        if weight.meta.get("is_table") and weight.meta.get("storage") == 8:
            replace_lookups(graph, weight, partial(_dequantized, stored((weight,)), dims(weight)[-1]))
