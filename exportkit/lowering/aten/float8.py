"""A cast to an 8-bit float and back, which only rounds. It becomes arithmetic, since few runtimes have those types."""

from __future__ import annotations

import math

import torch

from exportkit.lowering.aten.table import entry
from exportkit.lowering.emitter import BOOL, FLOAT, INT64, Emitter, Value, dims

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_CASTS = ("to", "_to_copy")


def is_round_trip(node: torch.fx.Node) -> bool:
    """Whether this casts to an 8-bit float, and its result is only cast to wider types."""

    def is_narrow(cast: torch.fx.Node) -> bool:
        return cast.meta["val"].dtype in _FLOAT8

    users = [user for user in node.users if not entry(user.target).startswith("_assert")]
    if not users or not all(entry(each.target) in _CASTS for each in (node, *users)):
        return False
    return is_narrow(node) and not any(map(is_narrow, users))


def rounded(g: Emitter, x: Value, dtype: torch.dtype) -> Value:
    """The nearest value of `dtype`, ties to even, in fp32. Scaling by a power of two is exact."""
    x, limits = g.cast(x, FLOAT), torch.finfo(dtype)
    powers = [2.0**each for each in range(int(math.log2(limits.smallest_normal)), int(math.log2(limits.max)) + 1)]
    column = g.reshape(g.math("Abs", x), (*dims(x), 1))
    reached = g.cast(g.math("GreaterOrEqual", column, g.const(powers[1:], FLOAT), result=BOOL), FLOAT)
    binade = g.cast(g.op("ReduceSum", reached, g.const([-1]), keepdims=0, shape=dims(x)), INT64)
    step = g.op("Gather", g.const([power * limits.eps for power in powers], FLOAT), binade, axis=0, shape=dims(x))
    nearest = g.math("Mul", g.math("Round", g.math("Div", x, step)), step)
    overflow = float(torch.tensor(math.inf).to(dtype))  # the largest value, infinity or NaN
    is_beyond = g.math("Greater", g.math("Abs", nearest), limits.max, result=BOOL)
    return g.where(is_beyond, g.math("Mul", g.math("Sign", x), overflow), nearest, FLOAT)
