"""One call of a torch operator as ONNX nodes: by the table in `aten`, or else through torch.onnx."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.fx.node import map_arg

from exportkit.lowering import fallback
from exportkit.lowering.aten import OPERATORS, Result
from exportkit.lowering.emitter import Emitter, Value, typed

SizeOf = Callable[[Any], Any]  # a traced size as a number, or as a sympy expression in the emitter's symbols


def _plain_name(name: str) -> str:
    """`add_` is `add`, and `__ior__` is `__or__`."""
    if name in ("__ior__", "__iand__", "__ixor__"):
        return "__" + name[3:]
    return name if name.endswith("__") else name.removesuffix("_")


def lower_operator(g: Emitter, node: torch.fx.Node, env: Mapping[torch.fx.Node, Any], size_of: SizeOf) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), env.__getitem__)
    traced, target = node.meta["val"], node.target
    many = isinstance(traced, list | tuple)
    results = [_result(each, size_of) for each in (traced if many else [traced])]
    rest = target._schema.arguments[len(args) :]  # type: ignore[union-attr]
    arguments = [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
    name, overload = target.__name__.split(".")  # type: ignore[union-attr]
    translation = OPERATORS.get(f"{_plain_name(name)}.{overload}") or OPERATORS.get(_plain_name(name))
    values = translation and translation(g, results if many else results[0], *map(_listed, arguments))
    if values is None:
        values = fallback.splice(g, node, [env[each] for each in node.all_input_nodes])
    elif not many:
        values = [values]
    finished = [_finished(g, value, result) for value, result in zip(values, results, strict=True)]
    return finished if many else finished[0]


def _listed(argument: Any) -> Any:
    return list(argument) if isinstance(argument, list | tuple) else argument


def _result(traced: torch.Tensor, size_of: SizeOf) -> Result:
    shape = tuple(size_of(size) for size in traced.shape)
    if traced.is_complex():
        return Result((*shape, 2), from_torch_dtype(traced.dtype.to_real()), is_complex=True)
    return Result(shape, from_torch_dtype(traced.dtype))


def _finished(g: Emitter, value: Value, result: Result) -> Value:
    for axis, size in enumerate(result.dims):
        if isinstance(size, sympy.Symbol) and size not in g.symbols:  # a size that depends on data
            g.define(size, value, axis)
    return g.cast(typed(value, value.dtype, result.dims), result.dtype)
