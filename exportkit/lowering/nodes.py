"""Nodes of our own. Each stands for something that was recognised, until a later pass lowers it for the target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import onnx_ir as ir

from exportkit.lowering.emitter import OURS, Emitter, Value, dims, operands

LINEAR_SCAN = "LinearScan"


@dataclass(frozen=True)
class Linear:
    """The product of `x` with each weight, side by side. It waits for the weights' storage to be chosen."""

    OP_TYPE: ClassVar[str] = "Linear"

    x: Value
    weights: tuple[Value, ...]  # each [outputs, inputs]
    transposed: bool  # they are [inputs, outputs]

    @classmethod
    def of(cls, node: ir.Node) -> Linear:
        x, *weights = operands(node)
        return cls(x, tuple(weights), bool(node.attributes["transposed"].value))

    @property
    def widths(self) -> list[int]:
        """Of each weight's result."""
        return [dims(weight)[1 if self.transposed else 0] for weight in self.weights]

    def emit(self, g: Emitter) -> Value:
        shape = (*dims(self.x)[:-1], sum(self.widths))
        return g.op(f"{OURS}::{self.OP_TYPE}", self.x, *self.weights, transposed=int(self.transposed), shape=shape)


@dataclass(frozen=True)
class Attention:
    """softmax(softcap * tanh(query . key * scale / softcap) + bias, beside the sink) . value"""

    OP_TYPE: ClassVar[str] = "Attention"

    spelled_out: Value  # the result of the model's own operators, for where no kernel takes the node
    query: Value  # [B, heads, S, size]
    key: Value  # [B, heads or fewer, T, size]
    value: Value
    bias: Value | None  # [B or 1, heads or 1, S, T]
    sink: Value | None  # [heads]
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, node: ir.Node) -> Attention:
        spelled_out, query, key, value, bias, sink = (*node.inputs, None, None)[:6]
        assert spelled_out is not None and query is not None and key is not None and value is not None
        scale, softcap = node.attributes["scale"].as_float(), node.attributes.get_float("softcap")
        return cls(spelled_out, query, key, value, bias, sink, scale, softcap)

    def emit(self, g: Emitter) -> ir.Node:
        """The node takes over every use of `spelled_out`."""
        inputs = (self.spelled_out, self.query, self.key, self.value, self.bias, self.sink)
        shape = dims(self.spelled_out)
        result = g.op(f"{OURS}::{self.OP_TYPE}", *inputs, shape=shape, scale=float(self.scale), softcap=self.softcap)
        node = result.producer()
        assert node is not None
        self.spelled_out.replace_all_uses_with(result, replace_graph_outputs=True)
        node.replace_input_with(0, self.spelled_out)
        return node


@dataclass(frozen=True)
class Choice:
    """Two ways to compute one result. The condition follows from the call's sizes, and says which is quicker."""

    OP_TYPE: ClassVar[str] = "Choice"

    condition: Value
    then: Value
    otherwise: Value

    @classmethod
    def of(cls, node: ir.Node) -> Choice:
        return cls(*operands(node))

    def emit(self, g: Emitter) -> Value:
        inputs = (self.condition, self.then, self.otherwise)
        return g.op(f"{OURS}::{self.OP_TYPE}", *inputs, dtype=self.then.dtype, shape=dims(self.then))


class LinearScan(NamedTuple):
    """The recurrence of `patching.scan`, which has the shapes. Its results are the outputs and the last state."""

    query: Value
    key: Value
    value: Value
    decay: Value
    beta: Value | None
    state: Value

    @classmethod
    def of(cls, node: ir.Node) -> LinearScan:
        return cls(*node.inputs)  # type: ignore[arg-type]
