"""Matrix products, norms, activations and attention."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np
import sympy

from exportkit.lowering.aten.table import OPERATORS, Result, along_an_axis, translates
from exportkit.lowering.emitter import (
    BOOL,
    DOUBLE,
    FLOAT,
    OURS,
    Emitter,
    Operand,
    Value,
    broadcast,
    dims,
    made_by,
    typed,
)
from exportkit.lowering.nodes import LINEAR_SCAN, Linear
from exportkit.lowering.tensors import is_weight
from exportkit.tracing.sizes import Size


@translates("matmul", "mm", "bmm")
def matmul(g: Emitter, out: Result | None, x: Value, y: Value) -> Value:
    """A product with a weight matrix stays a `Linear` node until its storage is chosen."""
    left, right = dims(x), dims(y)
    shape = out.dims if out else (*broadcast(left[:-2], right[:-2]), *left[-2:-1], right[-1])
    if left[-1] == 0:
        return g.expand(g.const(0, x.dtype or FLOAT), shape)
    if x.dtype == DOUBLE:  # onnxruntime 1.18 would fuse a MatMul into a kernel that it has only for fp32
        rows, columns = "i" if len(left) > 1 else "", "j" if len(right) > 1 else ""
        equation = f"...{rows}k,...k{columns}->...{rows}{columns}"
        return typed(_einsum(g, Result(shape, DOUBLE), equation, [x, y]), DOUBLE, shape)
    swapped = made_by(y, "Transpose")
    weight = swapped.inputs[0] if swapped else y
    if is_weight(weight) and len(right) == 2:
        unflat = made_by(x, "Reshape")
        if unflat and len(left) == 2 and dims(unflat.inputs[0])[-1] == left[-1]:
            x = unflat.inputs[0]
        product = Linear(x, (weight,), transposed=not swapped).emit(g)
        return g.reshape(product, shape)
    return g.op("MatMul", x, y, shape=shape)


@translates("linear")
def _linear(g: Emitter, out: Result, x: Value, weight: Value, bias: Value | None) -> Value:
    return _biased(g, matmul(g, out, x, g.swap(weight, 0, -1)), bias)


def _biased(g: Emitter, product: Value, bias: Value | None) -> Value:
    if bias is None:
        return product
    flattened = made_by(product, "Reshape")
    if flattened and len(dims(bias)) == 1 and made_by(flattened.inputs[0], Linear.OP_TYPE):
        return g.reshape(g.math("Add", flattened.inputs[0], bias), dims(product))
    return g.math("Add", product, bias)


@translates("addmm", "baddbmm")
def _addmm(g: Emitter, out: Result, bias: Value, x: Value, y: Value, beta: Operand, alpha: Operand) -> Value:
    product = OPERATORS["mul"](g, out, matmul(g, out, x, y), alpha)
    return _biased(g, product, OPERATORS["mul"](g, out, bias, beta) if beta else None)


@translates("einsum")
def _einsum(g: Emitter, out: Result, equation: str, operands: list[Value], *_: object) -> Value:
    if any(0 in dims(each) for each in operands):
        return g.expand(g.const(0, out.dtype), out.dims)
    spelled = _spelled_out(equation.replace(" ", ""), [len(dims(each)) for each in operands])
    return g.op("Einsum", *(g.cast(each, out.dtype) for each in operands), equation=spelled)


def _spelled_out(equation: str, ranks: list[int]) -> str:
    """With an output, and letters for each ellipsis: in ONNX they must all cover as many axes."""
    inputs, arrow, output = equation.partition("->")
    terms = inputs.split(",")
    if not arrow:
        output = "..." + "".join(sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1))
    covered = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(each for each in string.ascii_letters if each not in equation)[: max(covered)]
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, covered, strict=True)]
    return f"{','.join(terms)}->{output.replace('...', spare)}"


@translates("outer")
def _outer(g: Emitter, out: Result, x: Value, y: Value) -> Value:
    return g.math("Mul", g.reshape(x, (*dims(x), 1)), y, dtype=out.dtype)


@translates("conv1d.default")
def _conv1d(g: Emitter, out: Result, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    strides, padding, dilations, groups = settings
    batch, shape = (g.reshape(x, (1, *dims(x))), (1, *out.dims)) if len(dims(x)) == 2 else (x, out.dims)
    attributes = {"strides": strides, "pads": padding * 2, "dilations": dilations, "group": groups}
    return g.reshape(g.op("Conv", batch, weight, bias, shape=shape, **attributes), out.dims)


@translates("softmax", "_softmax")
@along_an_axis
def _softmax(g: Emitter, out: Result, x: Value, axis: int, *_: object) -> Value:
    return g.math("Softmax", x, dtype=out.dtype, axis=axis % len(out.dims))


@translates("log_softmax")
@along_an_axis
def _log_softmax(g: Emitter, out: Result, x: Value, axis: int, *_: object) -> Value:
    return g.math("LogSoftmax", x, dtype=out.dtype, axis=axis)


@translates("silu")
def _silu(g: Emitter, out: Result, x: Value) -> Value:
    if out.dtype == DOUBLE:  # onnxruntime 1.18 would fuse the usual form into a kernel that it has only for fp32
        return g.math("Mul", x, OPERATORS["sigmoid"](g, out, x))
    return g.math("Mul", x, g.math("Sigmoid", x))


@translates("gelu")
def _gelu(g: Emitter, out: Result, x: Value, approximate: str) -> Value:
    return g.math("Gelu", x, approximate=approximate)


def _log_of_one_plus_exp(g: Emitter, out: Result, x: Value) -> Value:
    if out.dtype != DOUBLE:
        return g.math("Softplus", x)
    small = g.math("Exp", g.math("Neg", g.math("Abs", x)))
    return g.math("Add", g.math("Relu", x), OPERATORS["log1p"](g, out, small))


@translates("softplus")
def _softplus(g: Emitter, out: Result, x: Value, beta: float, threshold: float) -> Value:
    if beta == 1 and threshold >= 20 and out.dtype != DOUBLE:  # from there on, the two sides are the same fp32
        return g.math("Softplus", x)
    scaled = g.math("Mul", x, beta)
    curved = g.math("Div", _log_of_one_plus_exp(g, out, scaled), beta)
    return g.where(g.math("Greater", scaled, threshold, result=BOOL), x, curved, out.dtype)


@translates("log_sigmoid")
def _log_sigmoid(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Neg", _log_of_one_plus_exp(g, out, g.math("Neg", x)))


def _ones(g: Emitter, out: Result, shape: list[Size]) -> Value:
    is_fixed = all(isinstance(size, int) for size in shape)
    return g.const(np.ones(shape), out.dtype) if is_fixed else g.expand(g.const(1, out.dtype), shape)


@translates("layer_norm")
def _layer_norm(
    g: Emitter,
    out: Result,
    x: Value,
    shape: list[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *_: object,
) -> Value:
    weight = _ones(g, out, shape) if weight is None else weight
    return g.op("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


@translates("rms_norm")
def _rms_norm(g: Emitter, out: Result, x: Value, shape: list[Size], weight: Value | None, eps: float | None) -> Value:
    kept = Result((*out.dims[: -len(shape)], *[1] * len(shape)), out.dtype)
    mean = OPERATORS["mean"](g, kept, g.math("Mul", x, x), list(range(-len(shape), 0)))
    padded = g.math("Add", mean, float(np.finfo(out.dtype.numpy()).eps) if eps is None else eps)
    normed = g.math("Mul", x, OPERATORS["rsqrt"](g, kept, padded))
    return normed if weight is None else g.math("Mul", normed, weight)


@translates("scaled_dot_product_attention")
def _attention(
    g: Emitter, out: Result, query: Value, key: Value, value: Value, mask: Value | None, *settings: Any
) -> Value | None:
    dropout, is_causal, scale, grouped = settings
    if dropout:
        return None
    if grouped:
        key, value = (_repeated_heads(g, each, dims(query)[-3]) for each in (key, value))
    if scale is None:
        width = dims(query)[-1]
        scale = 1 / math.sqrt(width) if isinstance(width, int) else 1 / sympy.sqrt(width)
    scores = g.math("Mul", matmul(g, None, query, g.swap(key, -1, -2)), scale)
    lowest = float(np.finfo(out.dtype.numpy()).min)
    if is_causal:
        new, total = dims(scores)[-2:]
        earlier = g.math("LessOrEqual", g.arange(total), g.reshape(g.arange(new), (new, 1)), result=BOOL)
        scores = g.math("Add", scores, g.where(earlier, 0, lowest, out.dtype))
    if mask is not None:
        scores = g.math("Add", scores, g.where(mask, 0, lowest, out.dtype) if mask.dtype == BOOL else mask)
    output = matmul(g, out, g.math("Softmax", scores, axis=len(dims(scores)) - 1), value)
    if mask is None:
        return output
    # A query that sees no key gets zeros. They are put in after the product, so that attention can still be fused.
    visible = mask if mask.dtype == BOOL else g.math("Greater", mask, -math.inf, result=BOOL)
    sees_a_key = OPERATORS["any"](g, Result((*dims(mask)[:-1], 1), BOOL), visible, -1)
    return g.where(sees_a_key, output, 0, out.dtype)


def _repeated_heads(g: Emitter, x: Value, heads: int) -> Value:
    out = Result((*dims(x)[:-3], heads, *dims(x)[-2:]), x.dtype or FLOAT)
    return OPERATORS["repeat_interleave.self_int"](g, out, x, heads // dims(x)[-3], -3)


@translates("linear_scan")
def _linear_scan(g: Emitter, out: list[Result], *inputs: Value | None) -> list[Value]:
    values = g.node(f"{OURS}::{LINEAR_SCAN}", inputs, 2)
    return [typed(value, part.dtype, part.dims) for value, part in zip(values, out, strict=True)]
