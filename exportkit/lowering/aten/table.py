"""The table of translations. Each takes the emitter, the traced result, then the operator's arguments in order.

A translation sees neither complex numbers nor 16-bit floats, and its result has no axis that is always empty:
`lowering.operators` deals with those first. It also casts what the translation returns to the traced type.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from exportkit.compat.tracer import Operator, schema_of
from exportkit.lowering.emitter import Dims, Emitter, Value, dims, typed

Translation = TypeVar("Translation", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
PROMOTING: set[str] = set()  # the entries that bring their operands to one type before they compute


class Result(NamedTuple):
    """What tracing says that an operator returns. A complex tensor is a real one with a last axis of 2."""

    dims: Dims
    dtype: ir.DataType
    is_complex: bool = False
    short: ir.DataType | None = None  # the 16-bit float that this fp32 result will be rounded to


def translates(*names: str, promotes: bool = False) -> Callable[[Translation], Translation]:
    """Register for `name`, or `name.overload`. A translation returns None for a case that it leaves to torch.onnx."""

    def register(function: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, function))
        PROMOTING.update(names if promotes else ())
        return function

    return register


def entry(target: object) -> str:
    """The name under which the table has this operator, or would. `add_` is `add`, and `__ior__` is `__or__`."""
    if not isinstance(target, Operator):
        return ""
    if target.namespace not in ("aten", "exportkit") or any(each.is_out for each in schema_of(target).arguments):
        return str(target)
    name, overload = target.__name__.split(".")
    if name in ("__ior__", "__iand__", "__ixor__"):
        name = "__" + name[3:]
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    return f"{name}.{overload}" if f"{name}.{overload}" in OPERATORS else name


def as_result(g: Emitter, value: Value, result: Result) -> Value:
    return g.cast(typed(value, value.dtype, result.dims), result.dtype)


def along_an_axis(translation: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator that takes an axis: torch then reads a 0-d tensor as a vector of one element."""

    @wraps(translation)
    def translate(g: Emitter, out: Result | list[Result], x: Value, *args: Any) -> Any:
        if dims(x):
            return translation(g, out, x, *args)
        operands = [
            g.reshape(each, (1,)) if isinstance(each, Value) and not dims(each) else each for each in (x, *args)
        ]
        outs = out if isinstance(out, list) else [out]
        vectors = [each._replace(dims=each.dims or (1,)) for each in outs]
        values = translation(g, vectors if outs is out else vectors[0], *operands)
        if values is None:
            return None
        values = [
            g.reshape(as_result(g, value, vector), each.dims)
            for value, vector, each in zip(values if outs is out else [values], vectors, outs, strict=True)
        ]
        return values if outs is out else values[0]

    return translate
