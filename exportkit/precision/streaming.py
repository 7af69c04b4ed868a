"""Run a skeleton with its true weights, each read when it is used, and watch its matrix products."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from exportkit.compat.torch import tree_map_only
from exportkit.loading.weights import Skeleton, row_chunks
from exportkit.patching.engine import unpatched
from exportkit.precision.spellings import COPIES, TRANSPOSES, Product, products_in
from exportkit.tasks.probe import call

Tensor = torch.Tensor
_METADATA = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad", "data_ptr", "is_meta")
# glibc keeps the freed chunks that lie between live activations, gigabytes of them in a large model, unless asked
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight seen as [outputs, inputs], however it is stored. A table's leading axes all count as outputs."""

    skeleton: Skeleton
    tensor: Tensor
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)[:: -1 if self.transposed else 1]

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        for rows in row_chunks(self.shape):
            read = self.skeleton.read
            yield rows, read(self.tensor, slice(None), rows).T if self.transposed else read(self.tensor, rows)
        if _trim_heap:
            _trim_heap(ctypes.c_size_t(0))


Watch = Callable[[Matrix, Tensor], None]


class _Product(torch.autograd.Function):
    """Keeps no weight for the backward pass: it reads them again."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Matrix, on_gradient: Watch | None) -> Tensor:
        context.facts = matrix, on_gradient
        result = x.new_empty(*x.shape[:-1], matrix.shape[0])
        for rows, part in matrix.chunks():
            result[..., rows] = x @ part.T
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        matrix, on_gradient = context.facts
        if on_gradient:
            on_gradient(matrix, gradient)
        return sum(gradient[..., rows] @ part for rows, part in matrix.chunks()), None, None


class Streaming(TorchFunctionMode):
    def __init__(
        self,
        skeleton: Skeleton,
        on_input: Watch | None = None,
        on_output: Watch | None = None,
        on_gradient: Watch | None = None,
    ) -> None:
        super().__init__()
        self._skeleton, self._on_input, self._on_output, self._on_gradient = skeleton, on_input, on_output, on_gradient
        self._parameters = {id(parameter) for parameter in skeleton.model.parameters()}
        self._copies = WeakTensorKeyDictionary()  # each transpose or copy of a parameter, with its Matrix

    def run(self, ids: Tensor, use_cache: bool = False) -> Any:
        ones = torch.ones_like(ids)
        inputs = {"input_ids": ids, "attention_mask": ones, "position_ids": ones.cumsum(1) - 1}
        with unpatched(), torch.set_grad_enabled(self._on_gradient is not None), self:
            return call(self._skeleton.model, None, **inputs, use_cache=use_cache)

    def _matrix(self, tensor: object) -> Matrix | None:
        """The weight whose rows this tensor's rows are, if there is one."""
        if not isinstance(tensor, Tensor) or tensor.ndim != 2 or tensor.dtype != torch.float32:
            return None
        return Matrix(self._skeleton, tensor) if id(tensor) in self._parameters else self._copies.get(tensor)

    def _true(self, tensor: Tensor) -> Tensor:
        return self._skeleton.read(tensor) if tensor.data_ptr() in self._skeleton.stored else tensor

    def _product(self, product: Product, matrix: Matrix) -> Tensor:
        x = product.arrange(self._true(product.x))
        if self._on_input:
            self._on_input(matrix, x)
        result = product.finish(_Product.apply(x, matrix, self._on_gradient))
        result = result if product.bias is None else result + product.beta * self._true(product.bias)
        if self._on_output:
            self._on_output(matrix, result)
        return result

    def _lookup(self, ids: Tensor, table: Tensor) -> Tensor:
        found = table.new_zeros(*ids.shape, table.shape[1])
        for rows, part in Matrix(self._skeleton, table).chunks():
            inside = (ids >= rows.start) & (ids < rows.stop)
            found[inside] = part[ids[inside] - rows.start]
        return found.requires_grad_(self._on_gradient is not None).clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":  # of a property, such as `T`
            name = getattr(func.__self__, "__name__", "")
        if name in _METADATA:
            return func(*args, **kwargs)
        for product in products_in(name, args, kwargs):
            if matrix := self._matrix(product.weight):
                return self._product(product, replace(matrix, transposed=matrix.transposed != product.transposed))
        if func is functional.embedding and id(args[1]) in self._parameters:
            return self._lookup(args[0], args[1])
        source = self._matrix(args[0]) if args and name in (*COPIES, *TRANSPOSES) else None
        if self._skeleton.stored:
            args, kwargs = tree_map_only(Tensor, self._true, (args, kwargs))
        result = func(*args, **kwargs)
        if source and isinstance(result, Tensor):
            flipped = name in TRANSPOSES and result.stride() != args[0].stride()
            self._copies[result] = replace(source, transposed=source.transposed != flipped)
        return result
