"""An attention bias that fp16 can hold.

A bias such as ALiBi grows with the length, and near 1,000 fp16 counts in halves. Softmax is the same for any shift of
a whole row, so each row is shifted in fp32 until its largest entry is 0. The entries that carry weight then lie near
0, where fp16 is fine. An attention sink is one more entry of the row, which the kernel takes by head and not by row,
so a row beside a sink can't be shifted.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import numpy as np

from exportkit.contract.signature import ATTENTION_MASK
from exportkit.lowering.emitter import BOOL, FLOAT, RESHAPES, Emitter, Value, constant, dims

_LOWEST = float(np.finfo(np.float32).min)
_HIDDEN = float(np.finfo(np.float16).min) / 2  # leaves room for a score, in a kernel that adds them in fp16
_MOST_LEVELS = 8
_MOVES = (*RESHAPES, "Expand", "Slice", "Transpose", "Identity")
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Min": min,
    "Max": max,
}


def _levels(value: Value) -> set[float] | None:
    """Every number that a value can hold, at any size, if they are few and follow from its operators."""
    node, array = value.producer(), constant(value)
    if value.dtype == BOOL or value.name == ATTENTION_MASK:
        return {0.0, 1.0}
    if array is not None:
        levels = set(map(float, np.unique(array)))
    elif node is None:
        return None
    elif node.op_type in _MOVES or (node.op_type == "Cast" and value.dtype == FLOAT):
        return _levels(node.inputs[0])  # type: ignore[arg-type]
    elif node.op_type in ("Where", *_ARITHMETIC) and len(node.inputs) == (3 if node.op_type == "Where" else 2):
        left, right = (_levels(each) for each in node.inputs[-2:])  # type: ignore[arg-type]
        if left is None or right is None:
            return None
        pairs = itertools.product(left, right)
        levels = left | right if node.op_type == "Where" else set(itertools.starmap(_ARITHMETIC[node.op_type], pairs))
    else:
        return None
    return levels if len(levels) <= _MOST_LEVELS else None


def only_masks(bias: Value) -> bool:
    """Whether a bias does nothing but hide keys."""
    levels = _levels(bias)
    return levels is not None and all(level == 0 or level <= -1e4 for level in levels)


def within_half(g: Emitter, bias: Value) -> Value:
    """The same attention, from a bias that loses nothing when it is cast to fp16. It is still fp32."""
    if not only_masks(bias):
        bias = g.math("Max", bias, _LOWEST)  # two masks add up to -inf, and -inf less -inf is NaN
        largest = g.op("ReduceMax", bias, g.const([-1]), keepdims=1, shape=(*dims(bias)[:-1], 1))
        bias = g.math("Sub", bias, largest)
    return g.math("Max", bias, _HIDDEN)  # the lowest fp32 is -inf in fp16, which makes a padded query's softmax NaN
