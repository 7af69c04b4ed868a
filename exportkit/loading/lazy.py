"""Weights that stay in their files while the model's own code runs on them.

A `LazyWeight` has a shape and no memory, so no operator can see anything but its true values. One that only rearranges
it gives another. A product reads it a run of rows at a time, and a lookup reads the rows that it picks. Any other
operator gets it whole, for that one call. Writing to one raises.

Reading the weights takes longer than multiplying a few tokens by them. So passes that run in lockstep wait for each
other at each product, and share one reading of its matrix.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch

from exportkit.compat.torch import Args, Function, Kwargs, Wrapper, tree_leaves, tree_map_only, unsafe_view, written_by
from exportkit.loading import arranged
from exportkit.loading.stored import StoredTensor, row_chunks
from exportkit.loading.zeros import Placeholders
from exportkit.system.lockstep import shared_call

Tensor = torch.Tensor
aten = torch.ops.aten
_AT_ONCE = 2**21  # elements, few enough for the allocator to reuse their memory
_numbers = itertools.count()


class WeightWritten(Exception):
    """An operator would change a weight that is only in its file."""


class LazyWeight(Wrapper):
    source: StoredTensor
    number: int  # of the model's weight that it is a view of. They count up through the model
    steps: tuple[Hashable, ...]  # that lead from that weight to this view
    expert: int | None  # its place, if it is one of a stack

    @classmethod
    def of(cls, source: StoredTensor) -> Self:
        lazy = cls.shaped(source.shape)
        lazy.source, lazy.number, lazy.steps, lazy.expert = source, next(_numbers), (), None
        return lazy

    def viewed(self, arrange: Callable[..., StoredTensor], *arguments: Hashable) -> LazyWeight:
        source = arrange(self.source, *arguments)
        lazy = self.shaped(source.shape)
        lazy.source, lazy.number, lazy.steps = source, self.number, (*self.steps, (arrange, arguments))
        lazy.expert = arguments[1] if arrange is arranged.selected else self.expert  # type: ignore[assignment]
        return lazy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self.source.key}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.set_.source_Tensor and args[0] is args[1]:  # as a parametrization does, such as peft's
            return args[0]
        if any(isinstance(each, LazyWeight) for each in tree_leaves(written_by(func, args, kwargs))):
            raise WeightWritten(f"{func} writes to a weight")
        operator = _OPERATORS.get(func) or (_JOINING.get(func) if cls is JoinableWeight else None)
        result = operator(*args, **kwargs) if operator else None
        if result is None:
            args, kwargs = tree_map_only(LazyWeight, loaded, (args, kwargs))
            return func(*args, **kwargs)
        return result


class JoinableWeight(LazyWeight):
    """Stays lazy when it is stacked too. That suits loading, but a forward pass may write to what it has joined."""


def loaded(tensor: Tensor) -> Tensor:
    """With its values in memory, for several uses."""
    return tensor.source.load() if isinstance(tensor, LazyWeight) else tensor


def _same(source: StoredTensor) -> StoredTensor:
    return source


def _view(weight: LazyWeight, shape: Sequence[int]) -> Tensor | None:
    sizes = tuple(torch.empty(weight.shape, device="meta").view(shape).shape)
    return weight.viewed(arranged.reshaped, sizes) if sizes else None


def _slice(
    weight: LazyWeight, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor | None:
    places = range(weight.shape[axis])[start:end:step]
    return (
        weight.viewed(arranged.narrowed, axis % weight.ndim, places[0], len(places)) if places and step == 1 else None
    )


def _split(weight: LazyWeight, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor] | None:
    lengths = [part.shape[axis] for part in torch.empty(weight.shape, device="meta").split(sizes, axis)]
    ends = itertools.accumulate(lengths)
    return [aten.slice.Tensor(weight, axis, end - length, end) for end, length in zip(ends, lengths, strict=True)]


def _select(weight: LazyWeight, axis: int, place: int) -> Tensor | None:
    if weight.ndim == 1:
        return None
    return weight.viewed(arranged.selected, axis % weight.ndim, range(weight.shape[axis])[place])


def _cat(parts: Sequence[Tensor], axis: int = 0) -> Tensor | None:
    sources = [part.source for part in parts if isinstance(part, LazyWeight)]
    if len(sources) < len(parts):
        return None
    shape = torch.cat([torch.empty(each.shape, device="meta") for each in sources], axis).shape  # raises on a misfit
    return JoinableWeight.of(arranged.joined(sources, axis % len(shape)))


def _stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor | None:
    sources = [part.source for part in parts if isinstance(part, LazyWeight) and part.shape == parts[0].shape]
    if len(sources) < len(parts):
        return None
    return JoinableWeight.of(arranged.stacked(sources, axis % (parts[0].ndim + 1)))


def _rows(table: Tensor, places: Tensor | None, *_: object) -> Tensor | None:
    if not isinstance(table, LazyWeight) or places is None or places.dtype not in (torch.int32, torch.int64):
        return None
    distinct, inverse = places.unique(return_inverse=True)
    if not len(distinct) or distinct[0] < 0 or distinct[-1] >= len(table):
        return None
    return torch.cat([table.source.read((slice(row, row + 1),)) for row in distinct.tolist()])[inverse]


def _products(matrix: StoredTensor, inputs: list[Tensor]) -> Sequence[Tensor]:
    """Each of `inputs` [tokens, K], by the transpose of `matrix` [N, K]."""
    tokens = torch.cat(inputs)
    result = tokens.new_empty(len(tokens), matrix.shape[0])
    for rows in row_chunks(matrix.shape, _AT_ONCE):
        result[:, rows] = tokens @ matrix.part((rows,)).float().T
    return [each.clone() for each in result.split([len(each) for each in inputs])]


def _mm(x: Tensor, weight: Tensor) -> Tensor | None:
    if isinstance(x, LazyWeight) or not isinstance(weight, LazyWeight):
        return None
    if x.dtype != weight.dtype or x.shape[1] != len(weight):
        return None
    matrix = arranged.transposed(weight.source, 0, 1)
    # Experts come first, so that no pass gets to the next layer while another is still among them.
    turn = (weight.expert is None, weight.expert or 0, weight.number)
    return shared_call((weight.number, weight.steps), turn, lambda inputs: _products(matrix, inputs), x)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    product = _mm(x, weight) if beta == alpha == 1 else None
    return None if product is None else product + bias


def _bmm(x: Tensor, stack: Tensor) -> Tensor | None:
    if not (isinstance(stack, LazyWeight) and len(x) == len(stack)):
        return None
    return torch.stack([torch.mm(rows, matrix) for rows, matrix in zip(x, stack, strict=True)])


# Each gives None for a call that it does not cover.
_OPERATORS: dict[object, Function] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default), lambda weight: weight.viewed(_same)),
    **dict.fromkeys((aten.view.default, unsafe_view), _view),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), _split),
    aten.unsqueeze.default: lambda weight, axis: _view(
        weight, torch.empty(weight.shape, device="meta").unsqueeze(axis).shape
    ),
    aten.t.default: lambda weight: weight.viewed(arranged.transposed, 0, -1),
    aten.transpose.int: lambda weight, first, second: weight.viewed(arranged.transposed, first, second),
    aten.permute.default: lambda weight, axes: weight.viewed(arranged.permuted, tuple(a % weight.ndim for a in axes)),
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: lambda weight, axis=0: [weight.select(axis, place) for place in range(weight.shape[axis])],
    aten.embedding.default: _rows,
    aten.index.Tensor: lambda table, places: _rows(table, places[0]) if len(places) == 1 else None,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
}
_JOINING: dict[object, Function] = {aten.cat.default: _cat, aten.stack.default: _stack}


def make_lazy(model: torch.nn.Module, placeholders: Placeholders) -> None:
    """Put a `LazyWeight` in the place of each placeholder among the model's parameters and buffers."""
    made: dict[int, Tensor] = {}
    for module in model.modules():
        own = (*module.named_parameters(recurse=False, remove_duplicate=False), *vars(module).items())
        for name, tensor in (*own, *module.named_buffers(recurse=False, remove_duplicate=False)):
            if source := placeholders.source_of(tensor):
                if id(tensor) not in made:
                    lazy = LazyWeight.of(source)
                    is_parameter = isinstance(tensor, torch.nn.Parameter)
                    made[id(tensor)] = torch.nn.Parameter(lazy, requires_grad=False) if is_parameter else lazy
                setattr(module, name, made[id(tensor)])
