"""Small steps for reading patterns out of the graph."""

from __future__ import annotations

from typing import Any

from exportkit.lowering.emitter import Value, dims, made_by, scalar

_COMMUTATIVE = ("Add", "Mul", "Max")


class NoMatch(Exception):
    """A pattern does not fit. The message says why, for the summary."""


def operands(value: Value | None, op_type: str) -> list[tuple[Value, Value]]:
    """Each way to read `value` as `left <op_type> right`."""
    node = made_by(value, op_type)
    if node is None or any(each.meta.get("dims") is None for each in node.inputs):
        return []
    left, right = node.inputs
    return [(left, right), (right, left)] if op_type in _COMMUTATIVE else [(left, right)]


def only_user(value: Value | None, op_type: str) -> Any:
    """The output of the one node that reads `value`, if it is of this type."""
    users = value.consumers() if value is not None and not value.is_graph_output() else ()
    return users[0].outputs[0] if len(users) == 1 and users[0].op_type == op_type else None


def last_axis_slice(value: Value) -> tuple[Value, int, int] | None:
    """The source, start and step, if `value` is cut from another's last axis."""
    node = made_by(value, "Slice")
    if node is None or len(node.inputs) < 5 or value.meta.get("dims") is None:
        return None
    start, _, axis, step = map(scalar, node.inputs[1:])
    if start is None or step is None or axis != len(dims(value)) - 1:
        return None
    return node.inputs[0], int(start), int(step)
