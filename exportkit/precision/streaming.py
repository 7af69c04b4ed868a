"""Run a skeleton with its true weights, each read when it is used, and watch its matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from exportkit.precision.stacks import Expert, experts_of
from exportkit.tasks.batches import Batch, Outputs

Tensor = torch.Tensor
_METADATA = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad", "data_ptr", "is_meta")
_STACKED_PRODUCTS = ("bmm", "matmul", "__matmul__")

Watch = Callable[[Matrix, Tensor], None]
WatchGradient = Callable[[Matrix, Tensor, Tensor], None]  # with the input, and the output's gradient


class _Product(torch.autograd.Function):
    """Keeps no weight for the backward pass: it reads them again."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Matrix, on_gradient: WatchGradient | None) -> Tensor:
        context.facts = matrix, on_gradient, x.detach()
        result = x.new_empty(*x.shape[:-1], matrix.shape[0])
        for rows, part in matrix.chunks():
            result[..., rows] = x @ part.T
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[object, ...]:
        matrix, on_gradient, x = context.facts
        context.facts = None  # the node lives as long as the loss does
        if on_gradient:
            on_gradient(matrix, x, gradient)
        return sum(gradient[..., rows] @ part for rows, part in matrix.chunks()), None, None


def _is_number(index: object) -> bool:
    return type(index) is int or (isinstance(index, Tensor) and index.ndim == 0 and index.dtype != torch.bool)


def _after(matrix: Matrix, name: str, given: Tensor, result: Tensor) -> Matrix:
    """What a copy or a transpose of the matrix is."""
    flipped = name in TRANSPOSES and result.stride() != given.stride()
    return replace(matrix, transposed=matrix.transposed != flipped)


class Streaming(TorchFunctionMode):
    def __init__(
        self,
        skeleton: Skeleton,
        on_input: Watch | None = None,
        on_output: Watch | None = None,
        on_gradient: WatchGradient | None = None,
    ) -> None:
        super().__init__()
        self._skeleton, self._on_input, self._on_output, self._on_gradient = skeleton, on_input, on_output, on_gradient
        self._copies = WeakTensorKeyDictionary()  # each transpose or copy of a parameter, with its Matrix
        # These views of a parameter hold what its handle holds, and are read only if more than a product needs them.
        self._experts = WeakTensorKeyDictionary()  # one expert's matrix, with its Matrix
        self._stacks = WeakTensorKeyDictionary()  # [E * A, B] as [E, A, B], with its Weight

    @contextmanager
    def active(self) -> Iterator[None]:
        model, with_gradients = self._skeleton.model, self._on_gradient is not None
        with libraries_for(model), forgetting(own_modules(model)), torch.set_grad_enabled(with_gradients), self:
            yield

    def run(self, batch: Batch, use_cache: bool = False) -> Outputs:
        with self.active():
            return batch.run(self._skeleton.model, use_cache)

    def _parameter(self, tensor: object) -> Weight | None:
        weight = self._skeleton.weight_of(tensor)
        return weight if weight and weight.is_parameter else None

    def _matrix(self, tensor: object) -> Matrix | None:
        """The weight whose rows this tensor's rows are, if there is one."""
        if not isinstance(tensor, Tensor) or tensor.ndim != 2 or tensor.dtype != torch.float32:
            return None
        weight = self._parameter(tensor)
        return Matrix(weight) if weight else self._experts.get(tensor) or self._copies.get(tensor)

    def _stack(self, tensor: object) -> Weight | None:
        if not isinstance(tensor, Tensor) or tensor.ndim != 3 or tensor.dtype != torch.float32:
            return None
        return self._parameter(tensor) or self._stacks.get(tensor)

    def _true_values(self, tensor: Tensor) -> Tensor:
        if matrix := self._experts.get(tensor):
            return matrix.read(slice(None))
        if stack := self._stacks.get(tensor):
            return stack.read().view(tensor.shape)
        return self._skeleton.true_values(tensor)

    def _of_experts(self, name: str, func: Function, args: Args) -> Tensor | None:
        """The result of a call that takes a stack apart, or multiplies by all of it. None for any other."""
        operands: list[Any] = [*args, None, None]
        first, second = operands[:2]
        if name in ("view", "reshape") and (weight := self._parameter(first)) and len(weight.shape) == 2:
            view = func(*args)
            if view.ndim == 3 and view.shape[-1] == weight.shape[-1]:
                self._stacks[view] = weight
                return view
        if name == "__getitem__" and (stack := self._stack(first)) and _is_number(second):
            expert = Expert.of(stack, range(len(first))[second], len(first))
            view = expert.handle.detach()  # another tensor, or the entry would keep its own key alive
            self._experts[view] = Matrix(expert)
            return view
        if name in TRANSPOSES and isinstance(first, Tensor) and (matrix := self._experts.get(first)):
            view = func(*args)
            self._experts[view] = _after(matrix, name, first, view)
            return view
        if name in _STACKED_PRODUCTS and (stack := self._stack(second)) and first.shape[:-2] == second.shape[:1]:
            pairs = zip(self._true_values(first), experts_of(stack, len(second)), strict=True)
            return torch.stack([self._product(Product(x, each.handle), Matrix(each, True)) for x, each in pairs])
        return None

    def _product(self, product: Product, matrix: Matrix) -> Tensor:
        x = product.arrange(self._true_values(product.x))
        if self._on_input:
            self._on_input(matrix, x)
        result = product.finish(_Product.apply(x, matrix, self._on_gradient))
        result = result if product.bias is None else result + product.beta * self._true_values(product.bias)
        if self._on_output:
            self._on_output(matrix, result)
        return result

    def _lookup(self, ids: Tensor, table: Weight) -> Tensor:
        embeddings = table.handle.new_zeros(*ids.shape, table.shape[1])
        for rows, part in Matrix(table).chunks():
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
        if not kwargs and (of_experts := self._of_experts(name, func, args)) is not None:
            return of_experts
        source = self._matrix(args[0]) if args and name in (*COPIES, *TRANSPOSES) else None
        if self._skeleton.placeholders:
            args, kwargs = tree_map_only(Tensor, self._true_values, (args, kwargs))
        result = func(*args, **kwargs)
        if source and isinstance(result, Tensor):
            self._copies[result] = _after(source, name, args[0], result)
        return result
