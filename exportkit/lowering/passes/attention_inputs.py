"""Move into GroupQueryAttention what stands just before it: the rotation, and the split of a packed product."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from exportkit.lowering.emitter import Emitter, Value, dims, made_by, operands
from exportkit.lowering.graph import Graph
from exportkit.lowering.patterns import pairs
from exportkit.lowering.rules import Rule, require
from exportkit.targets.group_query_attention import OP_TYPE, Input, input_at
from exportkit.tracing.sizes import T


def _set_inputs(node: ir.Node, inputs: Mapping[Input, Value | None]) -> None:
    for place, value in inputs.items():
        node.replace_input_with(place, value)


class _Rotation(NamedTuple):
    """A RotaryEmbedding node."""

    x: Value
    positions: Value
    cos: Value
    sin: Value
    interleaved: int
    width: int  # of the part of each head that is turned
    heads: int

    @classmethod
    def of(cls, node: ir.Node) -> _Rotation:
        x, positions, cos, sin = operands(node)
        settings = (node.attributes[name].as_int() for name in ("interleaved", "rotary_embedding_dim", "num_heads"))
        return cls(x, positions, cos, sin, *settings)


class _Rotated(NamedTuple):
    attention: ir.Node
    query: _Rotation
    key: _Rotation


def _rotated_inputs(node: ir.Node) -> Iterator[_Rotated]:
    query, key = (made_by(node.inputs[place], "RotaryEmbedding") for place in (Input.QUERY, Input.KEY))
    if query and key:
        yield _Rotated(node, _Rotation.of(query), _Rotation.of(key))


def _check_rotation(graph: Graph, match: _Rotated) -> None:
    node, query, key = match
    require(graph.options.dtype == "fp32", "the tables would be rounded too")
    require(
        input_at(node.inputs, Input.QUERY_SEQLENS),
        "without query_seqlens, the kernel gives every row of a prompt the positions of row 0",
    )
    require(query._replace(x=key.x, heads=key.heads) == key, "the queries and the keys are not turned alike")
    heads = tuple(node.attributes[name].as_int() for name in ("num_heads", "kv_num_heads"))
    require((query.heads, key.heads) == heads, "it turns other heads")
    size = dims(query.x)[-1] // query.heads
    require(query.width % 16 == size % 16 == 0, "the kernel rotates only widths that are multiples of 16")


def _long_enough(g: Emitter, table: Value) -> Value:
    """The kernel wants a row for each cached token, though it reads only those that the positions name."""
    return g.op("Pad", table, g.sizes((0, 0, T, 0)))


def _rotate_inside(graph: Graph, match: _Rotated) -> None:
    node, query, key = match
    inputs = {
        Input.QUERY: query.x,
        Input.KEY: key.x,
        Input.COS_CACHE: _long_enough(graph.g, query.cos),
        Input.SIN_CACHE: _long_enough(graph.g, query.sin),
        Input.POSITION_IDS: query.positions,
    }
    _set_inputs(node, inputs)
    node.attributes.add(ir.AttrInt64("do_rotary", 1))
    node.attributes.add(ir.AttrInt64("rotary_interleaved", query.interleaved))


rotate_in_attention = Rule(
    name="rotation in attention",
    op_types=(OP_TYPE,),
    pattern=_rotated_inputs,
    check=_check_rotation,
    rewrite=_rotate_inside,
)


class _Packed(NamedTuple):
    attention: ir.Node
    split: ir.Node
    parts: list[Value]  # the query, the key and the value, before their biases
    biases: list[list[Value]]  # one for each of the three, as often as biases are added


def _without_biases(parts: Sequence[Value]) -> tuple[list[Value], list[Value]] | None:
    """If each part is `x + bias`: every x, and every bias."""
    sums = [next((pair for pair in pairs(part, "Add") if dims(pair[1]) == dims(part)[-1:]), None) for part in parts]
    stored = [pair for pair in sums if pair and pair[1].is_initializer()]
    return ([x for x, _ in stored], [bias for _, bias in stored]) if len(stored) == len(parts) else None


def _split_inputs(node: ir.Node) -> Iterator[_Packed]:
    parts = [value for value in node.inputs[: Input.VALUE + 1] if value is not None]
    biases: list[list[Value]] = []
    while biased := _without_biases(parts):
        parts = biased[0]
        biases.insert(0, biased[1])
    if split := made_by(parts[0], "Split"):
        yield _Packed(node, split, parts, biases)


def _check_split(graph: Graph, match: _Packed) -> None:
    require(list(match.split.outputs) == match.parts, "the parts are not the query, the key and the value, in order")
    require(match.split.attributes["axis"].value in (-1, 2), "the split is not along the width")


def _feed_packed(graph: Graph, match: _Packed) -> None:
    packed = operands(match.split)[0]
    for biases in match.biases:
        packed = graph.g.math("Add", packed, graph.g.concat(biases, 0))
    _set_inputs(match.attention, {Input.QUERY: packed, Input.KEY: None, Input.VALUE: None})


feed_attention_packed = Rule(
    name="packed attention inputs", op_types=(OP_TYPE,), pattern=_split_inputs, check=_check_split, rewrite=_feed_packed
)
