"""Initializers that are computed while they are written, a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

Chunks = Callable[[], Iterable[np.ndarray]]


class StreamedTensor(ir.LazyTensor):
    """`chunks()` yields consecutive runs of the tensor's rows."""

    __slots__ = ("chunks",)

    def __init__(self, chunks: Chunks, dtype: ir.DataType, shape: Iterable[int]) -> None:
        sizes = list(shape)

        def whole() -> ir.Tensor:
            return ir.Tensor(np.concatenate([chunk.ravel() for chunk in chunks()]).astype(dtype.numpy()).reshape(sizes))

        super().__init__(whole, dtype, ir.Shape(sizes))
        self.chunks = chunks

    def tofile(self, file: Any) -> None:
        for chunk in self.chunks():
            file.write(np.ascontiguousarray(chunk, self.dtype.numpy()).data)
