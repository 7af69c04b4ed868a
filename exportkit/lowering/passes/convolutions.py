"""A causal convolution that continues from a state, as onnxruntime's CausalConvWithState.

A model joins the state to the new tokens, convolves all of that with padding, and cuts the new tokens' results out. For
one token that is ten times the kernel's work. It gets no activation, since its SiLU is slower than a separate one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from exportkit.lowering.emitter import (
    END,
    FLOAT,
    MICROSOFT,
    Value,
    dims,
    has_dims,
    made_by,
    operands,
    scalar,
    size_in,
    typed,
)
from exportkit.lowering.graph import Graph
from exportkit.lowering.patterns import Op, Var
from exportkit.lowering.rules import Rule, require
from exportkit.tracing.sizes import Size

_X = Var()
_SILU = _X * Op("Sigmoid", _X)
_TOKENS = 2  # the axis, in [B, channels, tokens]


def _cut(value: Value) -> tuple[Value, Size] | None:
    """What `value` is a run of tokens of, and where in that it starts."""
    node = made_by(value, "Slice")
    if node is None or len(node.inputs) != 5 or not has_dims(value) or not has_dims(source := node.inputs[0]):
        return None
    start, end, axis, step = size_in(node.inputs[1]), *map(scalar, node.inputs[2:])
    if axis != _TOKENS or step != 1:
        return None
    if start is not None and start.is_nonnegative:
        return source, start
    return (source, dims(source)[_TOKENS] - dims(value)[_TOKENS]) if end == float(END) else None


class _Convolution(NamedTuple):
    """conv(joined)[..., start : start + new tokens], with or without a SiLU among the cuts"""

    result: Value
    conv: ir.Node
    joined: Value
    state: Value
    x: Value
    start: Size
    has_silu: bool

    def attribute(self, name: str, default: int) -> int:
        return self.conv.attributes.get_ints(name, [default])[0]


def _convolutions(node: ir.Node) -> Iterator[_Convolution]:
    value, has_silu = node.outputs[0], False
    start: Size = 0
    while (conv := made_by(value, "Conv")) is None:
        if cut := _cut(value):
            value, start = cut[0], start + cut[1]
        elif not has_silu and (bound := next(_SILU.matches(value), None)):
            value, has_silu = bound[_X], True
        else:
            return
    concat = made_by(conv.inputs[0], "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.attributes.get_int("axis") != _TOKENS:
        return
    state, x = operands(concat)
    is_known = all(map(has_dims, [node.outputs[0], state, x, *operands(conv)]))
    if is_known and len(dims(x)) == 3 and dims(node.outputs[0])[_TOKENS] == dims(x)[_TOKENS]:
        yield _Convolution(node.outputs[0], conv, concat.outputs[0], state, x, start, has_silu)


def _check(graph: Graph, match: _Convolution) -> None:
    (_, channels, held), (outputs, inputs, taps) = dims(match.state), dims(operands(match.conv)[1])
    dilation = match.attribute("dilations", 1)
    reach = (taps - 1) * dilation
    require(match.x.dtype == FLOAT, "it is not in fp32")
    require((outputs, inputs) == (channels, 1), "it mixes channels")
    require(match.attribute("strides", 1) == 1, "it skips tokens")
    require(isinstance(held, int) and held >= max(reach, 1), "its state does not hold all that a token sees")
    require(held % dilation == 0, "its state is no whole number of taps")
    last_seen = match.start - match.attribute("pads", 0) + reach  # by the first result, as an index into `joined`
    require(sympy.expand(last_seen - held) == 0, "a token's last tap is not on that token")


def _to_kernel(graph: Graph, match: _Convolution) -> None:
    g, (_, weight, *bias) = graph.g, operands(match.conv)
    (_, channels, held), dilation = dims(match.state), match.attribute("dilations", 1)
    # The kernel's state ends at the earliest tap, and transformers keeps one token more. So that gets a tap of zero.
    spare = held // dilation + 1 - dims(weight)[2]
    if spare:
        weight = g.concat([g.const(np.zeros((channels, 1, spare)), FLOAT), weight], 2)
    inputs = [match.x, weight, bias[0] if bias else None, match.state]
    output, last = g.node(f"{MICROSOFT}::CausalConvWithState", inputs, 2, dilation=dilation)
    typed(output, FLOAT, dims(match.x))
    graph.replace(match.result, g.math("Mul", output, g.math("Sigmoid", output)) if match.has_silu else output)
    for user in match.joined.consumers():
        cut = _cut(user.outputs[0])
        if cut and dims(user.outputs[0]) == dims(match.state) and sympy.expand(cut[1] - dims(match.x)[_TOKENS]) == 0:
            # A copy, since a runtime may bind the present to the past, and the kernel shifts its state by memcpy.
            graph.replace(user.outputs[0], g.math("Max", typed(last, FLOAT, dims(match.state))))


fuse_convolutions = Rule(
    name="causal convolution",
    op_types=("Slice", "Conv"),
    pattern=_convolutions,
    check=_check,
    rewrite=_to_kernel,
    is_fusion=True,
)
