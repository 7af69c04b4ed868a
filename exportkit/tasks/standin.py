"""Let a skeleton's answer depend on its inputs, without reading its weights."""

from __future__ import annotations

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs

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
