"""Initializers that are computed while they are written, a few rows at a time, and the weights that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from exportkit import progress
from exportkit.loading.weights import Weight
from exportkit.lowering.emitter import Emitter, Value

Chunks = Callable[[], Iterable[np.ndarray]]
_WEIGHT = "weight"


class StreamedTensor(ir.LazyTensor):
    """`chunks()` yields consecutive runs of the tensor's rows."""

    __slots__ = ("chunks",)

    def __init__(self, chunks: Chunks, dtype: ir.DataType, shape: Iterable[int]) -> None:
        sizes = list(shape)

        def joined() -> ir.Tensor:
            return ir.Tensor(np.concatenate([chunk.ravel() for chunk in chunks()]).astype(dtype.numpy()).reshape(sizes))

        super().__init__(joined, dtype, ir.Shape(sizes))
        self.chunks = chunks

    def tofile(self, file: BinaryIO) -> None:
        for chunk in self.chunks():
            progress.advance(file.write(np.ascontiguousarray(chunk, self.dtype.numpy()).data))


def add_weight(g: Emitter, weight: Weight, dtype: ir.DataType, shape: Iterable[int] | None = None) -> Value:
    """An initializer that stands for one of the model's weights, or for a view of it in another `shape`."""

    def chunks() -> Iterator[np.ndarray]:
        return (part.numpy() for part in weight.runs())

    value = g.initializer(weight.name, StreamedTensor(chunks, dtype, shape or weight.shape))
    value.meta[_WEIGHT] = weight
    return value


def is_weight(value: Value) -> bool:
    return _WEIGHT in value.meta


def weight_of(value: Value) -> Weight:
    return value.meta[_WEIGHT]
