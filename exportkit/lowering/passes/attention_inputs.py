"""Move into GroupQueryAttention what stands just before it: the rotation, and the split of a packed product."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from exportkit.lowering.emitter import Emitter, Value, dims, made_by
from exportkit.lowering.graph import Graph
from exportkit.lowering.match import operands
from exportkit.tracing.sizes import T

_COS, _SIN, _POSITIONS, _QUERY_SEQLENS = 7, 8, 9, 16


def _set_inputs(node: Any, inputs: dict[int, Value | None]) -> None:
    for index, value in inputs.items():
        node.replace_input_with(index, value)


def _long_enough(g: Emitter, table: Value) -> Value:
    """The kernel wants a row for each cached token, though it reads only those that the positions name."""
    return g.op("Pad", table, g.sizes((0, 0, T, 0)))


def _settings(rotation: Any) -> tuple[Any, ...]:
    return (
        *rotation.inputs[1:],
        *(rotation.attributes[name].value for name in ("interleaved", "rotary_embedding_dim")),
    )


def rotate_in_attention(graph: Graph) -> None:
    """Only with `query_seqlens`: without it, the kernel gives every row of a prompt the positions of row 0."""
    if graph.options.dtype != "fp32":  # the tables would be rounded too
        return
    for node in graph.nodes("GroupQueryAttention"):
        query, key = (made_by(each, "RotaryEmbedding") for each in node.inputs[:2])
        if len(node.inputs) <= _QUERY_SEQLENS or not query or not key or _settings(query) != _settings(key):
            continue
        positions, cos, sin, interleaved, width = _settings(query)
        if width % 16 == 0 and width * node.attributes["num_heads"].value == dims(node.inputs[0])[-1]:
            tables = {_COS: _long_enough(graph.g, cos), _SIN: _long_enough(graph.g, sin), _POSITIONS: positions}
            _set_inputs(node, {0: query.inputs[0], 1: key.inputs[0], **tables})
            node.attributes.add(ir.AttrInt64("do_rotary", 1))
            node.attributes.add(ir.AttrInt64("rotary_interleaved", interleaved))


def _whole(g: Emitter, parts: list[Value]) -> Value | None:
    """The tensor whose last axis these are the parts of, with the bias that each one got."""
    split = made_by(parts[0], "Split")
    if split and list(split.outputs) == parts and split.attributes["axis"].value in (-1, 2):
        return split.inputs[0]
    biased = [
        next((pair for pair in operands(part, "Add") if dims(pair[1]) == dims(part)[-1:]), None) for part in parts
    ]
    found = [pair for pair in biased if pair and pair[1].is_initializer()]
    whole = _whole(g, [part for part, _ in found]) if len(found) == len(parts) else None
    return None if whole is None else g.math("Add", whole, g.concat([bias for _, bias in found], 0))


def feed_attention_packed(graph: Graph) -> None:
    for node in graph.nodes("GroupQueryAttention"):
        if (whole := _whole(graph.g, list(node.inputs[:3]))) is not None:
            _set_inputs(node, {0: whole, 1: None, 2: None})
