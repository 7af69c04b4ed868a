"""RMS norms as onnxruntime's kernel, together with the residual sum before them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from exportkit.lowering.emitter import FLOAT, MICROSOFT, Value, dims, made_by, operands, scalar, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.patterns import Number, Op, Var, only_user, pairs
from exportkit.lowering.rules import Rule, require

_X, _AXES, _EPSILON = Var(), Var(), Var()
_MEAN_SQUARE = Var(Op("ReduceMean", Op("Pow", _X, Number(2)) | _X * _X, _AXES))
_VARIANCE = _MEAN_SQUARE + _EPSILON
_RMS_NORM = (
    _X / Op("Sqrt", _VARIANCE) | _X * Op("Reciprocal", Op("Sqrt", _VARIANCE)) | _X * Op("Pow", _VARIANCE, Number(-0.5))
)


class _Norm(NamedTuple):
    result: Value
    x: Value
    mean_square: Value
    axes: Value
    epsilon: Value


def _norms(node: ir.Node) -> Iterator[_Norm]:
    (result,) = node.outputs
    for bound in _RMS_NORM.matches(result):
        yield _Norm(result, bound[_X], bound[_MEAN_SQUARE], bound[_AXES], bound[_EPSILON])


def _check_norm(graph: Graph, norm: _Norm) -> None:
    shape = dims(norm.x)
    require(norm.result.dtype == FLOAT, "it is not in fp32")
    over_last = scalar(norm.axes) == len(shape) - 1 and dims(norm.mean_square) == (*shape[:-1], 1)
    require(over_last, "its mean is not over the last axis")
    require(isinstance(shape[-1], int), "its width varies")
    require(scalar(norm.epsilon) is not None, "its epsilon is no constant")


def _before_transpose(x: Value) -> tuple[Value, list[int]]:
    """A norm of each head goes before the transpose to heads, which attention's own layout then cancels."""
    axes = list(range(len(dims(x))))
    transpose = made_by(x, "Transpose")
    order = list(transpose.attributes["perm"].value) if transpose else axes
    return (transpose.inputs[0], order) if transpose and order[-1] == axes[-1] else (x, axes)


def _to_norm_kernel(graph: Graph, norm: _Norm) -> None:
    """With the weight that follows, if there is one."""
    g, width = graph.g, dims(norm.x)[-1]
    scaled = only_user(norm.result, "Mul")
    weights = [other for _, other in pairs(scaled, "Mul") if other is not norm.result and dims(other) == (width,)]
    result, weight = (scaled, weights[0]) if scaled and weights else (norm.result, g.const(np.ones(width), FLOAT))
    epsilon = scalar(norm.epsilon)
    x, order = _before_transpose(norm.x)
    fused = g.op("SimplifiedLayerNormalization", x, weight, shape=dims(x), axis=-1, epsilon=epsilon, stash_type=1)
    graph.replace(result, g.transpose(fused, order))


fuse_norms = Rule(
    name="RMS norm", op_types=("Mul", "Div"), pattern=_norms, check=_check_norm, rewrite=_to_norm_kernel, is_fusion=True
)


class _Residual(NamedTuple):
    norm: ir.Node
    total: Value
    terms: tuple[Value, Value]


def _residuals(norm: ir.Node) -> Iterator[_Residual]:
    total = operands(norm)[0]
    return (_Residual(norm, total, terms) for terms in pairs(total, "Add"))


def _check_residual(graph: Graph, match: _Residual) -> None:
    shape = dims(match.total)
    require(len(shape) == 3, "the kernel takes [batch, tokens, width]")
    require(all(dims(term) == shape for term in match.terms), "a term of the sum is broadcast")


def _to_skip_kernel(graph: Graph, match: _Residual) -> None:
    weight, shape = operands(match.norm)[1], dims(match.total)
    normed, mean, inverse_deviation, total = graph.g.node(
        f"{MICROSOFT}::SkipSimplifiedLayerNormalization",
        [*match.terms, weight],
        4,
        epsilon=match.norm.attributes["epsilon"].value,
    )
    mean.name = inverse_deviation.name = ""
    graph.replace(match.norm.outputs[0], typed(normed, FLOAT, shape))
    graph.replace(match.total, typed(total, FLOAT, shape))


fuse_residuals = Rule(
    name="residual sum with norm",
    op_types=("SimplifiedLayerNormalization",),
    pattern=_residuals,
    check=_check_residual,
    rewrite=_to_skip_kernel,
    is_fusion=True,
)
