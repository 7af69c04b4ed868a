"""Read what goes into a softmax as a scaled product of queries and keys, plus biases."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from exportkit.lowering.emitter import FLOAT, RESHAPES, Dims, Emitter, Value, dims, has_dims, made_by, operands, scalar
from exportkit.lowering.patterns import pairs

LOWEST = float(np.finfo(np.float32).min)
HIDDEN = -1e4  # a bias at or below this hides a key


class _Regrouping(NamedTuple):
    """Some models merge the batch and the heads for the product, and part them again after it."""

    before: Dims
    after: Dims


@dataclass(frozen=True)
class Bias:
    """Something that the code adds to the scores, and what it does to the sum afterwards."""

    source: Value
    shown_where: bool | None = None  # if `source` is a condition: its value for the keys that stay visible
    later: tuple[float | _Regrouping, ...] = ()  # a number is a factor

    def then(self, step: float | _Regrouping) -> Bias:
        return replace(self, later=(*self.later, step))

    @property
    def shape(self) -> Dims:
        regrouped = [step.after for step in self.later if isinstance(step, _Regrouping)]
        return regrouped[-1] if regrouped else dims(self.source)

    def emit(self, g: Emitter) -> Value:
        value = self.source
        if self.shown_where is not None:
            value = g.where(value, 0, LOWEST, FLOAT) if self.shown_where else g.where(value, LOWEST, 0, FLOAT)
        for step in self.later:
            if isinstance(step, _Regrouping):
                value = g.reshape(g.expand(value, step.before), step.after)
            else:
                value = g.math("Mul", value, step)
        return value


@dataclass(frozen=True)
class Scores:
    """softcap * tanh(query . key * scale / softcap) + the sum of the biases"""

    query: Value
    transposed_key: Value
    scale: float = 1.0
    softcap: float | None = None
    biases: tuple[Bias, ...] = ()
    is_floored: bool = False  # the code keeps the sum from overflowing

    def plus(self, bias: Bias) -> Scores:
        return replace(self, biases=(*self.biases, bias))

    def times(self, factor: float) -> Scores:
        softcap = self.softcap and self.softcap * factor
        biases = tuple(bias.then(factor) for bias in self.biases)
        return replace(self, scale=self.scale * factor, softcap=softcap, biases=biases)


def _masked_scores(where: ir.Node, lengths: Dims) -> Scores | None:
    """where(shown, scores, lowest), or where(hidden, lowest, scores)"""
    condition, if_true, if_false = operands(where)
    for shown_where, kept, fill in ((True, if_true, if_false), (False, if_false, if_true)):
        if has_dims(condition) and (scalar(fill) or 0) <= HIDDEN and (inner := scores_of(kept, lengths)):
            return inner.plus(Bias(condition, shown_where))
    return None


def _arithmetic_on_scores(value: Value, lengths: Dims) -> Scores | None:
    for scores, bias in pairs(value, "Add"):
        if inner := scores_of(scores, lengths):
            return inner.plus(Bias(bias))
    for scores, factor in pairs(value, "Mul"):
        if (number := scalar(factor) or 0) > 0 and (inner := scores_of(scores, lengths)):
            return inner.times(number)
    for scores, divisor in pairs(value, "Div"):
        if (number := scalar(divisor) or 0) > 0 and (inner := scores_of(scores, lengths)):
            return inner.times(1 / number)
    for scores, floor in pairs(value, "Max"):
        if (scalar(floor) or 0) <= LOWEST and (inner := scores_of(scores, lengths)):
            return replace(inner, is_floored=True)
    return None


def scores_of(value: Value, lengths: Dims) -> Scores | None:
    """`lengths` are the counts of the queries and of the keys."""
    if not has_dims(value) or dims(value)[-2:] != lengths:
        return None
    if product := made_by(value, "MatMul"):
        query, transposed_key = operands(product)
        return Scores(query, transposed_key)
    if (node := made_by(value, *RESHAPES)) and (inner := scores_of(node.inputs[0], lengths)):
        regrouping = _Regrouping(dims(node.inputs[0]), dims(value))
        return replace(inner, biases=tuple(bias.then(regrouping) for bias in inner.biases))
    if (node := made_by(value, "Tanh")) and (inner := scores_of(node.inputs[0], lengths)):
        return None if inner.biases or inner.softcap else replace(inner, softcap=1.0)
    if node := made_by(value, "Where"):
        return _masked_scores(node, lengths)
    return _arithmetic_on_scores(value, lengths)
