"""One call of a torch operator as ONNX nodes: by the table in `aten`, or else through torch.onnx.

What holds for every operator is settled here, once: complex numbers, 16-bit floats, empty and in-place results.
"""

from __future__ import annotations

from typing import Any

import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.fx.node import map_arg

from exportkit.compat.tracer import operator_of, schema_of
from exportkit.errors import ExportError
from exportkit.lowering import fallback
from exportkit.lowering.aten import OPERATORS, Result, float8, promotion
from exportkit.lowering.aten.complex import COMPLEX_OPERATORS, Complex
from exportkit.lowering.aten.gates import only_gates
from exportkit.lowering.aten.table import PROMOTING, as_result, entry
from exportkit.lowering.emitter import FLOAT, Emitter, Value
from exportkit.lowering.fallback import SizeOf
from exportkit.lowering.kernels import NoKernel

Node = torch.fx.Node
Env = dict[Node, Any]  # each node as a value, a list of values, a size or a submodule
_READ_THE_BITS = ("view", "view_copy", "nextafter")  # and so differ for a widened operand


def lower_operator(g: Emitter, node: Node, env: Env, size_of: SizeOf) -> Value | list[Value]:
    """`env` holds the node's inputs, as values and sizes. Of `meta["val"]`, only shapes and types are read."""
    traced = node.meta["val"]
    if float8.is_round_trip(node):
        return float8.rounded(g, env[node.all_input_nodes[0]], traced.dtype)
    results = [_result(each, size_of) for each in (traced if _has_many(node) else [traced])]
    try:
        if all(0 in result.dims and _is_known(g, result) for result in results):
            values = [g.empty(result.dims, result.dtype) for result in results]
        elif any(result.is_complex for result in results) or any(map(_is_complex, node.all_input_nodes)):
            values = _of_complex_numbers(g, node, env, results)
        else:
            values = _of_real_numbers(g, node, env, results, size_of)
    except NoKernel as error:
        raise ExportError(
            f"The model uses {node.target}, and {error}. Compute it in another type, or try --format pt2."
        ) from error
    for value, result in zip(values, results, strict=True):
        for axis, size in enumerate(result.dims):
            if isinstance(size, sympy.Symbol) and size not in g.symbols:  # a size that depends on data
                g.define(size, value, axis)
    values = [as_result(g, value, result) for value, result in zip(values, results, strict=True)]
    return values if _has_many(node) else values[0]


def constant_of(g: Emitter, tensor: torch.Tensor) -> Value:
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    held = real.float() if real.dtype == torch.bfloat16 else real  # numpy has no bf16
    return g.const(held.numpy(), from_torch_dtype(real.dtype))


def _has_many(node: Node) -> bool:
    return isinstance(node.meta["val"], list | tuple)


def _is_complex(node: Node) -> bool:
    return isinstance(traced := node.meta.get("val"), torch.Tensor) and traced.is_complex()


def _is_known(g: Emitter, result: Result) -> bool:
    return all(isinstance(size, int) or size.free_symbols <= g.symbols.keys() for size in result.dims)


def _result(traced: torch.Tensor, size_of: SizeOf) -> Result:
    shape = tuple(size_of(size) for size in traced.shape)
    if traced.is_complex():
        return Result((*shape, 2), from_torch_dtype(traced.dtype.to_real()), is_complex=True)
    return Result(shape, from_torch_dtype(traced.dtype))


def _listed(argument: object) -> object:
    return list(argument) if isinstance(argument, list | tuple) else argument


def _arguments(node: Node, env: Env) -> dict[str, Any]:
    """By name and in the schema's order, with the defaults filled in."""
    args, kwargs = map_arg((node.args, node.kwargs), env.__getitem__)
    schema = schema_of(operator_of(node)).arguments
    given = [*args, *(kwargs.get(each.name, each.default_value) for each in schema[len(args) :])]
    return {each.name: _listed(argument) for each, argument in zip(schema, given, strict=True)}


def _translated(g: Emitter, node: Node, translation: Any, results: list[Result], args: list[Any]) -> list[Value] | None:
    values = translation and translation(g, results if _has_many(node) else results[0], *args)
    return values if values is None or _has_many(node) else [values]


def _of_complex_numbers(g: Emitter, node: Node, env: Env, results: list[Result]) -> list[Value]:
    marked = {each: Complex(env[each]) if _is_complex(each) else env[each] for each in node.all_input_nodes}
    translation = COMPLEX_OPERATORS.get(entry(node.target))
    values = _translated(g, node, translation, results, list(_arguments(node, marked).values()))
    if values is None:
        raise ExportError(
            f"The model uses {node.target} on complex numbers, which ONNX lacks. "
            "Write it with their real and imaginary parts, or try --format pt2."
        )
    return values


def _of_real_numbers(g: Emitter, node: Node, env: Env, results: list[Result], size_of: SizeOf) -> list[Value]:
    target = operator_of(node)
    name, arguments = entry(target), _arguments(node, env)
    args = list(arguments.values())
    if name in PROMOTING or (name not in OPERATORS and torch.Tag.pointwise in target.tags):
        operands = [*args[:2], *(each for each in args[2:] if isinstance(each, Value))]
        common = promotion.promoted(g, *operands)
        if common in promotion.SHORT_FLOATS:
            args = promotion.rounded(g, name, args, common, numbers=name in PROMOTING)
        if schema_of(target).is_mutable and (
            name in PROMOTING or common.is_floating_point()
        ):  # it computes, then stores
            results = [result._replace(dtype=common) for result in results]
    elif arguments.get("dtype") and results[0].dtype in promotion.SHORT_FLOATS and isinstance(args[0], Value):
        args[0] = g.cast(args[0], results[0].dtype)  # as for sum(x, dtype=torch.bfloat16)
    if name not in _READ_THE_BITS:
        args = [promotion.widened(g, each) for each in args]
        results = [promotion.wide_result(result) for result in results]
    if name == "sigmoid" and results[0].dtype == FLOAT and node.users and only_gates(node):
        return [g.math("Sigmoid", args[0], dtype=FLOAT)]
    values = _translated(g, node, OPERATORS.get(name), results, args)
    return values or fallback.splice(g, node, dict(zip(arguments, args, strict=True)), size_of)
