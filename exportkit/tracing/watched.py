"""Numbers that act as the tracer's symbolic sizes do, and report each thing that is done with them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

# Takes the operation's name, its operands and its plain result, and returns the result to go on with.
Observer = Callable[[str, tuple[object, ...], object], object]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs")
_ROUNDINGS: dict[str, Callable[..., object]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
}
_CONVERSIONS: dict[str, Callable[..., object]] = {
    "bool": bool,
    "int": int,
    "float": float,
    "index": operator.index,
}


class Watched:
    """No subclass of int, since `0.5 * size` would then never reach it."""

    def __init__(self, value: int | float, observer: Observer) -> None:
        self.value, self.observer = value, observer

    def __repr__(self) -> str:
        return repr(self.value)

    def __hash__(self) -> int:
        """A traced size has none either. As a key, this one would outlive the step in a cache such as einops's."""
        raise TypeError("unhashable type: a size")


class WatchedInt(Watched, torch.SymInt):
    """torch takes it wherever it takes a size, and hands it to the active TorchFunctionMode unread."""


class WatchedFloat(Watched, torch.SymFloat):
    pass


def watch(value: int | float, observer: Observer) -> Watched:
    return (WatchedInt if isinstance(value, int) else WatchedFloat)(value, observer)


def plain(value: Any) -> Any:
    """The same arguments, with no watched number among them."""
    if isinstance(value, Watched):
        return value.value
    if isinstance(value, slice):
        return slice(*plain((value.start, value.stop, value.step)))
    if type(value) in (list, tuple, torch.Size):
        return type(value)([plain(each) for each in value])
    return {key: plain(each) for key, each in value.items()} if type(value) is dict else value


def _method(
    name: str, compute: Callable[..., object], *, reflected: bool = False, converts: bool = False
) -> Callable[..., object]:
    def method(self: Watched, *others: object) -> object:
        if not all(isinstance(other, Watched | int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        result = compute(*plain(operands))
        observed = self.observer(name, operands, result)
        return result if converts else observed

    return method


for _name in (*_ARITHMETIC, *_OTHERS):
    setattr(Watched, f"__{_name}__", _method(_name, getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(Watched, f"__r{_name}__", _method(_name, getattr(operator, f"__{_name}__"), reflected=True))
for _name, _compute in (_ROUNDINGS | _CONVERSIONS).items():
    setattr(Watched, f"__{_name}__", _method(_name, _compute, converts=_name in _CONVERSIONS))
