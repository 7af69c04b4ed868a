"""The pass that stores weights in blocks: MatMulNBits for products, and a dequantizing lookup for tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Set
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from exportkit.contract.manifest import QuantizedMatrix, Rows
from exportkit.loading.weights import Matrix, Storage, Weight
from exportkit.lowering.emitter import FLOAT, HALF, INT64, MICROSOFT, Emitter, Value, dims
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.passes.storage import packed_name
from exportkit.lowering.tensors import StreamedTensor, weight_of
from exportkit.precision.blocks import BLOCK, Blocks, to_8_bits
from exportkit.precision.calibrate import Calibration
from exportkit.precision.half import to_half
from exportkit.precision.streaming import chunks_of
from exportkit.precision.uses import lookups, replace_lookups

_UINT8 = ir.DataType.UINT8
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level for its fast integer kernels


def _stored(
    graph: Graph, calibration: Calibration, in_half: Set[Weight], values: tuple[Value, ...], transposed: bool
) -> list[Value]:
    """Initializers for the codes, the scales and, at 4 bits, the zeros of these weights, one below the other."""
    storage = graph.storage_of(values[0])
    matrices = [Matrix(weight_of(value), transposed) for value in values]

    def blocks(matrix: Matrix) -> Iterable[Blocks]:
        if storage is Storage.INT4:
            return calibration.four_bit_blocks(matrix.weight)
        return (to_8_bits(part) for _, part in chunks_of(matrix))

    def initializer(field: str, dtype: ir.DataType, *shape: int) -> Value:
        def chunks() -> Iterator[np.ndarray]:
            return (getattr(part, field).numpy() for matrix in matrices for part in blocks(matrix))

        return graph.g.initializer(f"{name}.{field}", StreamedTensor(chunks, dtype, (*rows, *shape)))

    rows = (sum(matrix.shape[0] for matrix in matrices), *matrices[0].shape[1:-1])
    count, name = math.ceil(matrices[0].shape[-1] / BLOCK), packed_name(values)
    parts = [Rows(str(value.name), matrix.shape[0], transposed) for value, matrix in zip(values, matrices, strict=True)]
    graph.facts.quantized[name] = QuantizedMatrix(storage.value, BLOCK, parts)
    scales = HALF if in_half >= set(map(weight_of, values)) else FLOAT
    stored = [initializer("codes", _UINT8, count, BLOCK * storage // 8), initializer("scales", scales, count)]
    if storage is Storage.INT4:
        stored.append(initializer("zeros", _UINT8, math.ceil(count / 2)))
    return stored


def _dequantized(stored: list[Value], width: int, g: Emitter, indices: Value) -> Value:
    codes, scales = stored
    centred = g.math("Sub", g.op("Gather", codes, indices, axis=0), 128, dtype=FLOAT)
    scale = g.op("Unsqueeze", g.cast(g.op("Gather", scales, indices, axis=0), FLOAT), g.const([-1]))
    blocks = g.op("Mul", centred, scale)
    shape = g.op("Concat", g.op("Shape", blocks, end=-2, dtype=INT64), g.const([-1]), axis=0)
    rows = g.op("Reshape", blocks, shape)
    return g.op("Slice", rows, g.const([0]), g.const([width]), g.const([-1])) if width % BLOCK else rows


def store_in_blocks(graph: Graph, calibration: Calibration, in_half: Set[Weight]) -> bool:
    """For each weight whose storage is 4 or 8 bits. A tied table's blocks serve its lookup and its product.

    Those `in_half` get fp16 scales, and their products run in fp16.
    """
    stored = cache(partial(_stored, graph, calibration, in_half))
    for node in graph.nodes(Linear.OP_TYPE):
        linear = Linear.of(node)
        if (storage := graph.storage_of(linear.weights[0])) in (Storage.INT4, Storage.INT8):
            codes, scales, *zeros = stored(linear.weights, linear.transposed)
            product = graph.g.op(
                f"{MICROSOFT}::MatMulNBits",
                to_half(graph.g, linear.x) if scales.dtype == HALF else linear.x,
                codes,
                scales,
                *zeros,
                shape=dims(node.outputs[0]),
                K=dims(linear.x)[-1],
                N=sum(linear.widths),
                bits=storage.value,
                block_size=BLOCK,
                accuracy_level=_INT8_ACTIVATIONS,
            )
            graph.replace(node.outputs[0], graph.g.cast(product, FLOAT))
    for table in graph.weights():
        if lookups(table) and graph.storage_of(table) is Storage.INT8:
            replace_lookups(graph, table, partial(_dequantized, stored((table,), False), dims(table)[-1]))
    return True
