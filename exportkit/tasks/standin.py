"""Let a skeleton's answer depend on its inputs, without reading its weights."""

from __future__ import annotations

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs, is_view_of_parameter

Tensor = torch.Tensor

# By function: the places among its arguments of the input and of the matrix.
_LOOKUPS: dict[object, tuple[int, int]] = {functional.embedding: (0, 1), Tensor.__getitem__: (1, 0)}
_PRODUCTS: dict[object, tuple[int, int]] = {functional.linear: (0, 1), torch.addmm: (1, 2)}
_PRODUCTS |= dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), (0, 1))


def _is_blank(matrix: object) -> bool:
    """Whether this is a matrix of zeros, going by its last row and column."""
    if not isinstance(matrix, Tensor) or matrix.ndim != 2 or not matrix.is_floating_point() or not matrix.numel():
        return False
    return not matrix[-1].any() and not matrix[:, -1].any()


class StandInWeights(TorchFunctionMode):
    """A skeleton's large matrices are zeros, so it answers every input alike. Inside this mode, a lookup in a matrix
    of zeros, or a product with one, acts as if it held fixed, arbitrary values. Other matrices act as they are."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        output = func(*args, **kwargs or {})
        places = _LOOKUPS.get(func) or _PRODUCTS.get(func)
        if places is None or max(places) >= len(args):
            return output
        given, matrix = (args[place] for place in places)
        if not isinstance(given, Tensor) or given.dtype == torch.bool or not _is_blank(matrix):
            return output
        columns = torch.arange(output.shape[-1])
        if func in _LOOKUPS:
            return output + ((given[..., None] + 1) * (columns + 1)).sin()
        return output + given[..., columns % given.shape[-1]] * columns.square().cos()


class SharedZeros(TorchFunctionMode):
    """The patched experts pick a matrix for each token out of a stack. Zeros are picked without making copies."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func is Tensor.__getitem__ and args[0].ndim == 3 and args[0].is_floating_point():
            stack, places = args
            is_list = isinstance(places, Tensor) and places.ndim == 1 and places.dtype == torch.int64 and len(places)
            if is_list and _are_blank(stack, places):
                return stack[int(places[0])].expand(len(places), -1, -1)
        return func(*args, **kwargs or {})


def _are_blank(stack: Tensor, places: Tensor) -> bool:
    """Only a parameter's, or those of a view of one: a step may write to what it picks of its activations."""
    return is_view_of_parameter(stack) and not any(stack[place].any() for place in places.unique().tolist())
