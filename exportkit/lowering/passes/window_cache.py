"""--cache window: keys and values that attention reads only through a window go into a buffer of about that size.

Two things are established first, for every size. Each attention that reads them has a mask that hides all keys before
its window, and nothing else reads them. Then no result depends on an entry that the buffer has dropped.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import onnx_ir as ir
import sympy

from exportkit.compat.tracer import FloorDiv
from exportkit.contract.axes import BATCH, PAST
from exportkit.contract.state import Slot, Window
from exportkit.errors import InputError
from exportkit.lowering.emitter import Emitter, Value, dims, typed
from exportkit.lowering.graph import Graph, Refused
from exportkit.lowering.nodes import Attention
from exportkit.lowering.passes.attention import kernel_operands, to_kernel
from exportkit.lowering.passes.attention_cache import Appended, appended, require_only_readers
from exportkit.lowering.passes.attention_mask import narrowest_window
from exportkit.lowering.passes.attention_plain import attend
from exportkit.lowering.rules import Refusal, require
from exportkit.targets import Kernel
from exportkit.targets import group_query_attention as gqa
from exportkit.tracing.bounds import possible_windows
from exportkit.tracing.sizes import B, S, Size, T

_MOST_SLACK = 256  # entries beyond the window. With some, the buffer is not moved at every step


def _window(graph: Graph, nodes: list[ir.Node]) -> int | None:
    """Of attention that reads the same keys and values. Raises Refusal if it slides and they must stay whole."""
    sizes, readers = possible_windows(graph.spec), [Attention.of(node) for node in nodes]
    windows = [None if each.bias is None else narrowest_window(graph, each.bias, sizes) for each in readers]
    if not any(windows):
        return None
    require(all(windows), "other attention reads all of its cache")
    require_only_readers(graph, nodes)
    return max(filter(None, windows))


def _bound(graph: Graph, state: Appended, window: int) -> Window:
    slot = replace(state.slot, window=window, capacity=window + min(max(window // 4, 1), _MOST_SLACK))
    graph.spec = replace(graph.spec, slots=tuple(slot if each.key == slot.key else each for each in graph.spec.slots))
    typed(state.past, None, slot.layout.sized(B, T)).shape = ir.Shape(slot.layout.sized(BATCH, PAST))
    assert isinstance(slot.layout, Window)
    return slot.layout


def _dropped(layout: Window, length: Size) -> Size:
    """`Window.dropped`, of a size in the graph."""
    return FloorDiv(sympy.Max(length - layout.window, 0), layout.stride) * layout.stride


def _slide(g: Emitter, state: Appended, layout: Window) -> tuple[Value, Value]:
    """The past's entries followed by the new ones, and the buffer after the step. Its unused slots repeat the last."""
    before, after = _dropped(layout, T - S), _dropped(layout, T)
    entries = g.concat([g.slice(state.past, 2, 0, T - S - before), state.new], 2)
    places = g.math("Min", g.math("Add", g.arange(layout.capacity), after - before), T - before - 1)
    return entries, g.op("Gather", entries, places, axis=2, shape=dims(state.past))


def _with_standard_operators(graph: Graph, nodes: list[ir.Node], states: list[Appended], layout: Window) -> None:
    g = graph.g
    (keys, present_keys), (values, present_values) = (_slide(g, state, layout) for state in states)
    for node in nodes:
        attention = Attention.of(node)
        assert attention.bias is not None
        bias = g.slice(attention.bias, 3, _dropped(layout, T - S), dims(keys)[2])
        result = attend(g, replace(attention, key=keys, value=values, bias=bias))
        graph.replace(node.outputs[0], g.reshape(result, dims(node.outputs[0])))
    for state, present in zip(states, (present_keys, present_values), strict=True):
        graph.replace(state.present, present)


def _suits_the_kernel(graph: Graph, nodes: list[ir.Node]) -> bool:
    if not graph.target.has(Kernel.ATTENTION):
        return False
    try:
        require(len(nodes) == 1, "several layers read one window")
        kernel_operands(graph, nodes[0])
    except Refusal as refusal:
        graph.refusals += [Refused(gqa.FUSION, node, str(refusal)) for node in nodes]
        return False
    return True


def _keep_window(graph: Graph, nodes: list[ir.Node], window: int) -> None:
    attention = Attention.of(nodes[0])
    states = [appended(graph, present) for present in (attention.key, attention.value)]
    is_fused = _suits_the_kernel(graph, nodes)
    layout, _ = (_bound(graph, state, window) for state in states)
    if is_fused:
        to_kernel(graph, nodes[0])
        graph.count(gqa.FUSION)
    else:
        _with_standard_operators(graph, nodes, states, layout)


def _summary(slots: tuple[Slot, ...]) -> str:
    sliding, growing = ({slot.layer for slot in slots if bool(slot.window) is kind} for kind in (True, False))
    sizes = " or ".join(map(str, sorted({slot.capacity for slot in slots if slot.capacity})))
    rest = f" The cache still grows in {len(growing)}." if growing else ""
    return f"The cache keeps at most {sizes} tokens in {len(sliding)} of {len(sliding | growing)} layers.{rest}"


def keep_only_windows(graph: Graph) -> bool:
    if graph.options.cache != "window":
        return False
    readers: dict[tuple[Value, Value], list[ir.Node]] = defaultdict(list)
    for node in graph.nodes(Attention.OP_TYPE):
        readers[Attention.of(node).key, Attention.of(node).value].append(node)
    windows, reasons = [], {each.reason for each in graph.refusals if each.node in graph.attention_layers}
    for nodes in readers.values():
        try:
            if window := _window(graph, nodes):
                windows.append((nodes, window))
        except Refusal as refusal:
            reasons.add(str(refusal))
            graph.note(f"Attention layer {graph.attention_layers[nodes[0]]} keeps its whole history: {refusal}.")
    if not windows:
        why = "; ".join(sorted(reasons)) or "no mask of its attention is known to stay within a window at every length"
        raise InputError(f"--cache window can't bound any layer of this model: {why}. Drop it, or use --cache static.")
    for nodes, window in windows:
        _keep_window(graph, nodes, window)
    graph.note(_summary(graph.spec.growing))
    return True
