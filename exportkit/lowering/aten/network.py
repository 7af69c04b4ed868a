"""Matrix products, norms, activations and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from exportkit.lowering.aten.table import OPERATORS, Result, translates
from exportkit.lowering.emitter import BOOL, OURS, Emitter, Value, broadcast, dims, made_by, typed


def is_weight(value: Value) -> bool:
    return "tensor" in value.meta


@translates("matmul", "mm", "bmm")
def matmul(g: Emitter, out: Any, x: Value, y: Value) -> Value:
    """A product with a weight matrix stays a `Linear` node until its storage is chosen."""
    left, right = dims(x), dims(y)
    shape = out.dims if out else (*broadcast(left[:-2], right[:-2]), *left[-2:-1], right[-1])
    swapped = made_by(y, "Transpose")
    weight = swapped.inputs[0] if swapped else y
    if is_weight(weight) and len(right) == 2:
        unflat = made_by(x, "Reshape")
        if unflat and len(left) == 2 and dims(unflat.inputs[0])[-1] == left[-1]:
            x = unflat.inputs[0]
        product = g.op(f"{OURS}::Linear", x, weight, transposed=int(not swapped), shape=(*dims(x)[:-1], right[-1]))
        return g.reshape(product, shape)
    return g.op("MatMul", x, y, shape=shape)


@translates("linear")
def _linear(g: Emitter, out: Result, x: Value, weight: Value, bias: Value | None) -> Value:
    return _biased(g, matmul(g, out, x, g.swap(weight, 0, -1)), bias)


def _biased(g: Emitter, product: Value, bias: Value | None) -> Value:
    if bias is None:
        return product
    flattened = made_by(product, "Reshape")
    if flattened and len(dims(bias)) == 1 and made_by(flattened.inputs[0], "Linear"):
        return g.reshape(g.math("Add", flattened.inputs[0], bias), dims(product))
    return g.math("Add", product, bias)


@translates("addmm", "baddbmm")
def _addmm(g: Emitter, out: Result, bias: Value, x: Value, y: Value, beta: Any, alpha: Any) -> Value:
    product = OPERATORS["mul"](g, out, matmul(g, out, x, y), alpha)
    return _biased(g, product, OPERATORS["mul"](g, out, bias, beta) if beta else None)


@translates("einsum")
def _einsum(g: Emitter, out: Result, equation: str, operands: list[Value], *_: Any) -> Value:
    return g.op("Einsum", *operands, equation=equation.replace(" ", ""))


@translates("outer")
def _outer(g: Emitter, out: Result, x: Value, y: Value) -> Value:
    return g.math("Mul", g.reshape(x, (*dims(x), 1)), y, dtype=out.dtype)


@translates("conv1d.default")
def _conv1d(g: Emitter, out: Result, x: Value, weight: Value, bias: Any, *settings: Any) -> Value:
    strides, padding, dilations, groups = settings
    return g.op("Conv", x, weight, bias, strides=strides, pads=padding * 2, dilations=dilations, group=groups)


@translates("softmax", "_softmax")
def _softmax(g: Emitter, out: Result, x: Value, axis: int, *_: Any) -> Value:
    return g.math("Softmax", x, dtype=out.dtype, axis=axis % len(out.dims))


@translates("log_softmax")
def _log_softmax(g: Emitter, out: Result, x: Value, axis: int, *_: Any) -> Value:
    return g.math("LogSoftmax", x, dtype=out.dtype, axis=axis)


@translates("silu")
def _silu(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Mul", x, g.math("Sigmoid", x))


@translates("gelu")
def _gelu(g: Emitter, out: Result, x: Value, approximate: str) -> Value:
    return g.math("Gelu", x, approximate=approximate)


@translates("softplus")
def _softplus(g: Emitter, out: Result, x: Value, beta: float, threshold: float) -> Value | None:
    return g.math("Softplus", x) if beta == 1 and threshold >= 20 else None


@translates("log_sigmoid")
def _log_sigmoid(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Neg", g.math("Softplus", g.math("Neg", x)))


@translates("layer_norm")
def _layer_norm(g: Emitter, out: Result, x: Value, shape: Any, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    weight = g.const(np.ones(shape), out.dtype) if weight is None else weight
    return g.op("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


@translates("rms_norm")
def _rms_norm(g: Emitter, out: Result, x: Value, shape: Any, weight: Any, eps: float | None) -> Value:
    kept = Result((*out.dims[: -len(shape)], *[1] * len(shape)), out.dtype)
    mean = OPERATORS["mean"](g, kept, g.math("Mul", x, x), list(range(-len(shape), 0)))
    padded = g.math("Add", mean, float(np.finfo(np.float32).eps) if eps is None else eps)
    normed = g.math("Mul", x, OPERATORS["rsqrt"](g, kept, padded))
    return normed if weight is None else g.math("Mul", normed, weight)


@translates("scaled_dot_product_attention")
def _attention(g: Emitter, out: Result, query: Value, key: Value, value: Value, mask: Any, *settings: Any) -> Any:
    dropout, is_causal, scale, grouped = settings
    if dropout or is_causal:
        return None
    if grouped:
        count = dims(query)[-3] // dims(key)[-3]
        repeat = OPERATORS["repeat_interleave.self_int"]
        key, value = (
            repeat(g, Result((*dims(query)[:-2], *dims(each)[-2:]), out.dtype), each, count, -3)
            for each in (key, value)
        )
    scores = g.math("Mul", matmul(g, None, query, g.swap(key, -1, -2)), scale or 1 / math.sqrt(dims(query)[-1]))
    if mask is not None:
        lowest = float(np.finfo(np.float32).min)
        scores = g.math("Add", scores, g.where(mask, 0, lowest, out.dtype) if mask.dtype == BOOL else mask)
    return matmul(g, out, g.math("Softmax", scores, axis=len(out.dims) - 1), value)


@translates("linear_scan")
def _linear_scan(g: Emitter, out: list[Result], *inputs: Value | None) -> list[Value]:
    values = g.node(f"{OURS}::LinearScan", inputs, 2)
    return [typed(value, part.dtype, part.dims) for value, part in zip(values, out, strict=True)]
