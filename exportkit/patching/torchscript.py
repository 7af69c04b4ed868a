"""Calls that torch.onnx.export(dynamo=False) translates wrongly where sizes vary."""

from __future__ import annotations

import itertools

import torch
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs, tree_leaves

Tensor = torch.Tensor

_OUT_OF_PLACE: dict[Function, Function] = {
    Tensor.add_: Tensor.add,
    Tensor.sub_: Tensor.sub,
    Tensor.mul_: Tensor.mul,
    Tensor.floor_divide_: Tensor.floor_divide,
    Tensor.remainder_: Tensor.remainder,
}
_SCATTERS = (torch.scatter, Tensor.scatter, Tensor.scatter_)
_FACTORIES = (torch.full, torch.tensor, torch.as_tensor)  # these make a real tensor of a size


def _tensor_split(input: Tensor, indices: list[int], dim: int = 0) -> tuple[Tensor, ...]:
    """The exporter takes a list of one traced index for a number of sections."""
    before = (slice(None),) * (dim % input.ndim)
    return tuple(input[(*before, slice(*span))] for span in itertools.pairwise([None, *indices, None]))


def _repeat_interleave(input: Tensor, repeats: int, dim: int | None = None, output_size: object = None) -> Tensor:
    """The exporter gives `Tile` a matrix of counts, on which every run fails."""
    input, axis = (input.reshape(-1), 0) if dim is None else (input, dim % input.ndim)
    before, size, after = input.shape[:axis], input.shape[axis], input.shape[axis + 1 :]
    return input.unsqueeze(axis + 1).expand(*before, size, repeats, *after).reshape(*before, size * repeats, *after)


def _unflatten(input: Tensor, dim: int, sizes: list[int]) -> Tensor:
    """The exporter takes the result's shape for a constant."""
    axis = dim % input.ndim
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


class Respelling(TorchFunctionMode):
    """Meanwhile, those calls are made of others.

    To this tracer a size is a tensor, so `total = length; total += past` would change `length` too. Here it does not.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, Tensor] = {}  # by id

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        second = args[1] if len(args) > 1 else kwargs.get("indices", kwargs.get("repeats"))
        if func in (torch.tensor_split, Tensor.tensor_split) and isinstance(second, list | tuple):
            func = _tensor_split
        elif func in (torch.repeat_interleave, Tensor.repeat_interleave) and getattr(second, "ndim", None) == 0:
            func = _repeat_interleave
        elif func in (torch.unflatten, Tensor.unflatten):
            func = _unflatten
        elif func in _SCATTERS and isinstance(args[-1], bool):  # the tracer has no such form for a truth value
            args = (*args[:-1], torch.full_like(args[2], int(args[-1])).to(args[0].dtype))
        elif func in _OUT_OF_PLACE and id(args[0]) in self._sizes:
            func = _OUT_OF_PLACE[func]
        result = func(*args, **kwargs)
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_arithmetic = bool(operands) and all(id(each) in self._sizes for each in operands)
        if isinstance(result, torch.Size) or func is Tensor.size or (is_arithmetic and func not in _FACTORIES):
            sizes = result if isinstance(result, torch.Size) else [result]
            self._sizes |= {id(each): each for each in sizes if isinstance(each, Tensor) and not each.ndim}
        return result
