"""How attention stands to the cache: which state it appends to, and what else reads that."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from exportkit.contract.state import Slot
from exportkit.lowering.emitter import Value, dims, made_by, operands
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Attention
from exportkit.lowering.rules import Refusal, require
from exportkit.targets import group_query_attention as gqa


class Appended(NamedTuple):
    slot: Slot
    past: Value
    new: Value
    present: Value


def _past_and_new(graph: Graph, present: Value) -> list[Value] | None:
    if joined := made_by(present, "Concat"):
        return operands(joined) if len(joined.inputs) == 2 else None
    written = made_by(present, "ScatterElements") if graph.spec.is_static else None
    if cleared := written and made_by(written.inputs[0], "Where"):  # as `tracing.static` appends
        return [cleared.inputs[1], written.inputs[2]]
    return None


def appended(graph: Graph, present: Value) -> Appended:
    """Raises Refusal unless attention reads the cache just as the graph returns it: the past, then the new entries."""
    require(not made_by(present, gqa.OP_TYPE), "it reads the cache that other attention has written")
    if (parts := _past_and_new(graph, present)) and len(dims(present)) == 4:
        past, new = parts
        slot = next((slot for slot in graph.spec.growing if graph.inputs[slot.past] is past), None)
        if slot and graph.output(slot.present) is present:
            return Appended(slot, past, new, present)
    raise Refusal("its keys or values change between the cache and attention")


def made_from(graph: Graph, sources: Collection[Value], readers: Collection[ir.Node]) -> set[Value]:
    """These values and all that follow from them, up to the results of these `Attention` nodes."""
    ends = {value for node in readers for value in (node.outputs[0], Attention.of(node).spelled_out)}
    reached, waiting = set(sources), list(sources)
    while waiting:
        for user in waiting.pop().consumers():
            results = set(graph.outermost(user).outputs) - reached - ends
            reached |= results
            waiting += results
    return reached


def require_only_readers(graph: Graph, nodes: Collection[ir.Node]) -> None:
    """Raises Refusal unless the cache that these nodes share is used only as their keys and values."""
    readers = [Attention.of(node) for node in nodes]
    states = [appended(graph, present) for present in (readers[0].key, readers[0].value)]
    reached = made_from(graph, [state.past for state in states], nodes) - {state.present for state in states}
    others = [each for reader in readers for each in (reader.query, reader.bias, reader.sink)]
    others += [*(state.new for state in states), *graph.g.graph.outputs]
    is_returned_once = all(list(graph.g.graph.outputs).count(state.present) == 1 for state in states)
    require(is_returned_once and reached.isdisjoint(others), "its cache has other readers too")
