"""Logarithms of a size in a model's own code, as in the steps by which dynamic NTK scales RoPE.

`math.log` needs a true number, which would fix the size at the traced one. Here it gives a function of the size
instead, and Python's arithmetic composes more of them. Where the code at last needs a number or a truth value, the
function is computed at every size around the traced one. The run of sizes that give the same result becomes a guard.
"""

from __future__ import annotations

import builtins
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import sympy
import torch

from exportkit.compat.torch import Args, Function, Kwargs, tree_map_only
from exportkit.contract.guards import FUNCTIONS, INFIX, fold
from exportkit.tracing.sizes import Sizes
from exportkit.tracing.solver import Inexpressible, as_expression

OnGuard = Callable[[sympy.Basic], None]

_LARGEST = 2**18  # size that is tried
_LOGARITHMS = ("log", "log2", "log10")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")
_OPERATORS = INFIX | FUNCTIONS


@dataclass(frozen=True, eq=False)
class _OfSize:
    size: sympy.Symbol
    traced: int  # that size in this trace
    at: Callable[[int], Any]
    on_guard: OnGuard

    def _gives(self, size: int, result: object) -> bool:
        try:
            return bool(self.at(size) == result)
        except (ArithmeticError, ValueError):
            return False

    def fixed(self) -> Any:
        result = self.at(self.traced)
        below = next((size for size in range(self.traced, 0, -1) if not self._gives(size, result)), 0)
        above = next((size for size in range(self.traced, _LARGEST) if not self._gives(size, result)), _LARGEST)
        self.on_guard(self.size > below)
        self.on_guard(self.size <= above - 1)
        return result

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        args, kwargs = tree_map_only(cls, cls.fixed, (args, kwargs or {}))
        return func(*args, **kwargs or {})


def _applied(function: Function, *operands: Any, **options: Any) -> Any:
    functions = [each for each in operands if isinstance(each, _OfSize)]
    others = (each for each in operands if not isinstance(each, _OfSize))
    if len({each.size for each in functions}) != 1 or not all(isinstance(each, int | float) for each in others):
        return function(*(each.fixed() if isinstance(each, _OfSize) else each for each in operands), **options)

    def at(size: int) -> object:
        return function(*(each.at(size) if isinstance(each, _OfSize) else each for each in operands), **options)

    return _OfSize(functions[0].size, functions[0].traced, at, functions[0].on_guard)


def _lifted(function: Function) -> Function:
    return lambda *operands, **options: _applied(function, *operands, **options)


def _converting(convert: Function) -> Function:
    return lambda number: _applied(convert, number).fixed()


for _name in (*_ARITHMETIC, *_OTHERS):
    setattr(_OfSize, f"__{_name}__", _lifted(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(_OfSize, f"__r{_name}__", _lifted(lambda self, other, name=_name: getattr(operator, name)(other, self)))
for _function in (math.ceil, math.floor, math.trunc, round):
    setattr(_OfSize, f"__{_function.__name__}__", _lifted(_function))
for _conversion in (bool, int, float, operator.index, hash, str):
    setattr(_OfSize, f"__{_conversion.__name__}__", _converting(_conversion))


@contextmanager
def following_logarithms(
    modules: Iterable[torch.nn.Module], sizes: Sizes, traced: dict[sympy.Symbol, int], on_guard: OnGuard
) -> Iterator[None]:
    """Meanwhile, the files of these modules have `math`, `min` and `max` of ours."""

    def as_function(number: object) -> object:
        expr = sizes.of(number) if isinstance(number, torch.SymInt | torch.SymFloat) else None
        if not isinstance(expr, sympy.Basic) or len(expr.free_symbols) != 1 or not expr.free_symbols <= set(traced):
            return number
        try:
            (size,), formula = expr.free_symbols, as_expression(expr)
        except Inexpressible:
            return number

        def at(value: int) -> object:
            return fold(formula, lambda leaf: value if isinstance(leaf, str) else leaf, _OPERATORS)

        return _OfSize(size, traced[size], at, on_guard)

    def logarithm(name: str) -> Function:
        return lambda *numbers: _applied(getattr(math, name), *map(as_function, numbers))

    logarithms = {name: logarithm(name) for name in _LOGARITHMS}
    with ExitStack() as undo:
        for name in {kind.__module__ for module in modules for kind in type(module).__mro__}:
            names = vars(sys.modules[name]) if name in sys.modules else {}
            ours: dict[str, object] = {
                key: each for key, each in logarithms.items() if names.get(key) is vars(math)[key]
            }
            if name.partition(".")[0] in ("torch", "transformers") or not (ours or names.get("math") is math):
                continue
            ours |= {"math": SimpleNamespace(**vars(math) | logarithms)} if names.get("math") is math else {}
            ours |= {key: _lifted(getattr(builtins, key)) for key in ("min", "max") if key not in names}
            undo.enter_context(mock.patch.multiple(sys.modules[name], create=True, **ours))  # type: ignore[call-overload]
        yield
