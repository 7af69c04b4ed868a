"""Run a skeleton with its true weights, each read when it is used, and watch its matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from exportkit.compat.torch import Args, Function, Kwargs, tree_map_only
from exportkit.loading.custom import libraries_for
from exportkit.loading.tables import forgetting, own_modules
from exportkit.loading.weights import Matrix, Skeleton, Weight
from exportkit.precision.spellings import COPIES, TRANSPOSES, Product, products_in
from exportkit.system.resources import release_freed_memory
from exportkit.tasks.batches import Batch, Outputs

Tensor = torch.Tensor
_METADATA = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad", "data_ptr", "is_meta")


def chunks_of(matrix: Matrix) -> Iterator[tuple[slice, Tensor]]:
    """Its runs of rows. Their memory goes back to the system after the last."""
    yield from matrix.chunks()
    release_freed_memory()


Watch = Callable[[Matrix, Tensor], None]


class _Product(torch.autograd.Function):
    """Keeps no weight for the backward pass: it reads them again."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Matrix, on_gradient: Watch | None) -> Tensor:
        context.facts = matrix, on_gradient
        result = x.new_empty(*x.shape[:-1], matrix.shape[0])
        for rows, part in chunks_of(matrix):
            result[..., rows] = x @ part.T
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[object, ...]:
        matrix, on_gradient = context.facts
        if on_gradient:
            on_gradient(matrix, gradient)
        return sum(gradient[..., rows] @ part for rows, part in chunks_of(matrix)), None, None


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
        self._copies = WeakTensorKeyDictionary()  # each transpose or copy of a parameter, with its Matrix

    def run(self, batch: Batch, use_cache: bool = False) -> Outputs:
        model, with_gradients = self._skeleton.model, self._on_gradient is not None
        with libraries_for(model), forgetting(own_modules(model)), torch.set_grad_enabled(with_gradients), self:
            return batch.run(model, use_cache)

    def _parameter(self, tensor: object) -> Weight | None:
        weight = self._skeleton.weight_of(tensor)
        return weight if weight and weight.is_parameter else None

    def _matrix(self, tensor: object) -> Matrix | None:
        """The weight whose rows this tensor's rows are, if there is one."""
        if not isinstance(tensor, Tensor) or tensor.ndim != 2 or tensor.dtype != torch.float32:
            return None
        weight = self._parameter(tensor)
        return Matrix(weight) if weight else self._copies.get(tensor)

    def _product(self, product: Product, matrix: Matrix) -> Tensor:
        x = product.arrange(self._skeleton.true_values(product.x))
        if self._on_input:
            self._on_input(matrix, x)
        result = product.finish(_Product.apply(x, matrix, self._on_gradient))
        result = result if product.bias is None else result + product.beta * self._skeleton.true_values(product.bias)
        if self._on_output:
            self._on_output(matrix, result)
        return result

    def _lookup(self, ids: Tensor, table: Weight) -> Tensor:
        embeddings = table.handle.new_zeros(*ids.shape, table.shape[1])
        for rows, part in chunks_of(Matrix(table)):
            inside = (ids >= rows.start) & (ids < rows.stop)
            embeddings[inside] = part[ids[inside] - rows.start]
        return embeddings.requires_grad_(self._on_gradient is not None).clone()

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":  # of a property, such as `T`
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name in _METADATA:
            return func(*args, **kwargs)
        for product in products_in(name, args, kwargs):
            if matrix := self._matrix(product.weight):
                return self._product(product, replace(matrix, transposed=matrix.transposed != product.transposed))
        if func is functional.embedding and (table := self._parameter(args[1])):
            return self._lookup(args[0], table)
        source = self._matrix(args[0]) if args and name in (*COPIES, *TRANSPOSES) else None
        if self._skeleton.placeholders:
            args, kwargs = tree_map_only(Tensor, self._skeleton.true_values, (args, kwargs))
        result = func(*args, **kwargs)
        if source and isinstance(result, Tensor):
            flipped = name in TRANSPOSES and result.stride() != args[0].stride()
            self._copies[result] = replace(source, transposed=source.transposed != flipped)
        return result
