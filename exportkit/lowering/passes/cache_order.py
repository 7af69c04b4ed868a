"""For a model that keeps its cache's axes in another order than the graph does: work in the graph's order.

The trace turns each past into the model's order, appends to it, and turns the result back. Here only the new entries
are turned, which spares two copies of the whole cache and leaves the form that the attention kernels take.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from exportkit.lowering.emitter import RESHAPES, Value, dims, has_dims, made_by, operands, reshaped_from
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.layouts import cancel_layouts
from exportkit.lowering.rules import Rule


class _Turned(NamedTuple):
    """`node` works on `source`, after that was transposed by `order`."""

    node: ir.Node
    source: Value
    order: list[int]


def _turned(node: ir.Node, value: Value) -> Iterator[_Turned]:
    if transpose := made_by(value, "Transpose"):
        yield _Turned(node, transpose.inputs[0], list(transpose.attributes["perm"].value))


def _appending(concat: ir.Node) -> Iterator[_Turned]:
    yield from (each for each in _turned(concat, operands(concat)[0]) if each.source.is_graph_input())


def _append_first(graph: Graph, match: _Turned) -> None:
    g, (concat, past, order) = graph.g, match
    back = [order.index(axis) for axis in range(len(order))]
    new = [g.transpose(each, back) for each in operands(concat)[1:]]
    present = g.concat([past, *new], order[concat.attributes["axis"].as_int()])
    graph.replace(concat.outputs[0], g.transpose(present, order))


def _repeating_heads(reshape: ir.Node) -> Iterator[_Turned]:
    """[..., groups, size] to [..., groups, 1, size], expanded, and merged to [..., heads, size]."""
    spread, (merged,) = made_by(reshape.inputs[0], "Expand"), reshape.outputs
    if not spread or not all(map(has_dims, (merged, spread.inputs[0], spread.outputs[0]))):
        return
    shape = dims(spread.inputs[0])
    if len(shape) != 5 or shape[3] != 1:
        return
    (*outer, groups, _, size), repeats = shape, dims(spread.outputs[0])[3]
    grouped = reshaped_from(spread.inputs[0], (*outer, groups, size))
    shapes = (dims(grouped), dims(spread.outputs[0]), dims(merged))
    if shapes == ((*outer, groups, size), (*outer, groups, repeats, size), (*outer, groups * repeats, size)):
        yield from (each for each in _turned(reshape, grouped) if each.order[2:] == [1, 3])


def _repeat_first(graph: Graph, match: _Turned) -> None:
    g, (reshape, by_group, order) = graph.g, match
    (rows, groups, tokens, size), heads = dims(by_group), dims(reshape.outputs[0])[2]
    spread = g.expand(
        g.reshape(by_group, (rows, groups, 1, tokens, size)), (rows, groups, heads // groups, tokens, size)
    )
    graph.replace(reshape.outputs[0], g.transpose(g.reshape(spread, (rows, heads, tokens, size)), order))


_APPEND = Rule(name="append in the cache's order", op_types=("Concat",), pattern=_appending, rewrite=_append_first)
_REPEAT = Rule(name="repeat in the cache's order", op_types=RESHAPES, pattern=_repeating_heads, rewrite=_repeat_first)


def keep_cache_order(graph: Graph) -> bool:
    if not any(slot.order for slot in graph.spec.slots):
        return False
    for rule in (_APPEND, _REPEAT, cancel_layouts):
        rule(graph)
        graph.prune()
    return True
