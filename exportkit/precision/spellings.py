"""The ways in which torch code spells a product with a matrix, each read as `x @ weight.T`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Tensor = torch.Tensor
TRANSPOSES = ("T", "mT", "H", "mH", "t", "adjoint", "transpose", "swapaxes", "swapdims", "permute", "movedim")
COPIES = ("contiguous", "clone", "detach", "data", "to", "float", "type", "type_as")
_MATMULS = ("matmul", "linalg_matmul", "__matmul__", "mm")


@dataclass(frozen=True)
class Product:
    """`alpha * (x @ weight.T) + beta * bias`, summed over one axis of `x`. The outputs go to one axis of the result."""

    x: Tensor
    weight: Tensor
    transposed: bool = False  # the weight is [inputs, outputs]
    summed_axis: int = -1
    output_axis: int = -1
    bias: Tensor | None = None
    alpha: float = 1
    beta: float = 1

    def arrange(self, x: Tensor) -> Tensor:
        return x.movedim(self.summed_axis, -1)

    def finish(self, result: Tensor) -> Tensor:
        result = result.movedim(-1, self.output_axis).contiguous()
        return result if self.alpha == 1 else self.alpha * result


class Axes(NamedTuple):
    """As in `Product`."""

    transposed: bool
    summed: int
    output: int


def einsum_axes(equation: str, weight_at: int) -> Axes | None:
    """None unless this is a plain product with operand `weight_at` of two."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    terms = operands.split(",")
    if len(terms) != 2 or len(set(weight := terms[weight_at])) != 2 or len(weight) != 2:
        return None
    other = terms[1 - weight_at]
    if not arrow:
        once = sorted(letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        result = ("..." if "..." in other else "") + "".join(once)
    transposed = weight[0] in other
    summed, output = (weight[0], weight[1]) if transposed else (weight[1], weight[0])
    letters = other.replace("...", "")
    if len(set(letters)) < len(letters) or summed not in other or output in other or output not in result:
        return None
    if other.replace(summed, "") != result.replace(output, ""):
        return None

    def axis(term: str, letter: str) -> int:
        before, _, after = term.partition(letter)
        return len(before) if "..." in after else -1 - len(after)

    return Axes(transposed, axis(other, summed), axis(result, output))


def _either_side(left: Tensor, right: Tensor, **affine: Any) -> Iterator[Product]:
    yield Product(left, right, transposed=True, **affine)
    axis = -2 if right.ndim > 1 else -1
    yield Product(right, left, summed_axis=axis, output_axis=axis, **affine)


def products_in(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Product]:
    """Each reading of a call of this torch function or method. The caller knows which operands are weights."""

    def operands(*keywords: str) -> list[Any]:
        return [*args, *(kwargs.get(keyword) for keyword in keywords[len(args) :])]

    if kwargs.get("out") is not None:
        return
    if name == "linear":
        x, weight, bias = operands("input", "weight", "bias")
        yield Product(x, weight, bias=bias)
    elif name in _MATMULS:
        yield from _either_side(*operands("input", "mat2" if name == "mm" else "other")[:2])
    elif name == "__rmatmul__":
        yield from _either_side(args[1], args[0])
    elif name == "addmm":
        bias, left, right = operands("input", "mat1", "mat2")[:3]
        yield from _either_side(left, right, bias=bias, alpha=kwargs.get("alpha", 1), beta=kwargs.get("beta", 1))
    elif name == "einsum" and isinstance(args[0], str):
        tensors = args[1] if isinstance(args[1], list | tuple) else args[1:]
        for weight_at in (1, 0):
            if axes := einsum_axes(args[0], weight_at):
                yield Product(tensors[1 - weight_at], tensors[weight_at], *axes)
