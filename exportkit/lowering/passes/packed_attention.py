"""Attention with no bias, as CUDA's fast kernels need it: each row's real tokens lie together, from slot 0 on.

The new tokens move to the left of their row on the way in, and their hidden states move back before the head. All
layers share that layout, so it is for all of them or for none.
"""

from __future__ import annotations

import onnx_ir as ir

from exportkit.contract.signature import (
    ATTENTION_MASK,
    INPUT_IDS,
    INPUTS_EMBEDS,
    LAST_HIDDEN_STATE,
    LOGITS,
    POSITION_IDS,
)
from exportkit.lowering.emitter import Value, dims, has_dims
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.passes.attention import fuse_attention
from exportkit.lowering.passes.capture import NOT_FOR_CAPTURE, is_assertion, require_none
from exportkit.lowering.passes.packed_conditions import establish_packing
from exportkit.lowering.passes.packed_rows import PackedRows
from exportkit.lowering.passes.rotary_tables import tabulate_rotations
from exportkit.lowering.rules import Refusal
from exportkit.targets import group_query_attention as gqa
from exportkit.tracing.sizes import B, S


def _set_output(graph: Graph, name: str, value: Value) -> None:
    graph.g.graph.outputs[graph.output_names.index(name)] = value


def _varying_inputs(node: ir.Node) -> list[Value]:
    given = (value for value in node.inputs if value is not None and not value.is_initializer())
    return [value for value in given if not is_assertion(value.producer())]


def _head(logits: Value) -> ir.Node | None:
    """The product that makes the logits, if they follow from its result alone, and nothing else does."""
    value = logits
    while node := value.producer():
        sources = _varying_inputs(node)
        if len(sources) != 1 or not has_dims(sources[0]) or dims(sources[0])[:2] != (B, S):
            break
        if node.op_type == Linear.OP_TYPE:
            return node
        (value,) = sources
        if len(value.uses()) > 1 or value.is_graph_output():
            break
    return None


def _move_outputs_back(graph: Graph, rows: PackedRows) -> None:
    if graph.options.logits == "all":
        if head := _head(graph.output(LOGITS)):
            head.replace_input_with(0, rows.moved_back(Linear.of(head).x))
        else:
            _set_output(graph, LOGITS, rows.moved_back(graph.output(LOGITS)))
    if graph.options.hidden_states:
        _set_output(graph, LAST_HIDDEN_STATE, rows.moved_back(graph.output(LAST_HIDDEN_STATE)))


def _pack(graph: Graph, new_masks: list[Value]) -> None:
    g, spec, positions = graph.g, graph.spec, graph.inputs[POSITION_IDS]
    tokens = graph.inputs[INPUTS_EMBEDS if graph.options.inputs_embeds else INPUT_IDS]
    readers = [(value, use) for value in (tokens, positions) for use in value.uses() if use.node.op_type != "Shape"]
    rows = PackedRows(g, graph.inputs[ATTENTION_MASK], graph.inputs[spec.slots[0].past])
    wrong = {"positions that count the real tokens of a fixed length mask": rows.misplaced(positions)}

    within = positions
    if spec.max_positions:  # CUDA's kernels read past a table's end without a word
        within = g.math("Min", g.math("Max", positions, 0), spec.max_positions - 1)
        wrong[f"positions below {spec.max_positions}"] = rows.differing(positions, within)
    moved = {tokens: rows.moved_left(tokens), positions: rows.moved_left(within)}
    for value, (node, index) in readers:
        node.replace_input_with(index, moved[value])
    for value in new_masks:
        graph.replace(value, rows.real_once_moved())
    _move_outputs_back(graph, rows)

    nodes = graph.nodes(gqa.OP_TYPE)
    for node in nodes:
        node.replace_input_with(gqa.Input.SEQLENS_K, rows.last_slots())
        node.replace_input_with(gqa.Input.ATTENTION_BIAS, None)
        while node.inputs[-1] is None:  # some of onnxruntime's optimizers crash on an empty last input
            node.resize_inputs(len(node.inputs) - 1)
    windows = sorted({window for node in nodes if (window := node.attributes.get_int("local_window_size"))})
    for window in windows:
        wrong[f"no padding inside a full window of {window}"] = rows.seeing_too_far(window)
        graph.note(f"Past its window of {window} tokens, the graph raises on padding between a row's tokens.")
    _set_output(graph, LOGITS, require_none(g, wrong, graph.output(LOGITS)))
    graph.facts.packs_rows, graph.facts.packed_windows = True, windows


def fuse_packed_attention(graph: Graph) -> bool:
    if graph.is_encoder:  # it runs once, and is not captured
        return False
    if not any(slot.role.is_attention for slot in graph.spec.slots):
        graph.note(f"{NOT_FOR_CAPTURE}: it has no attention, and its mask must end with the new tokens.")
        return False
    try:
        new_masks = establish_packing(graph)
    except Refusal as refusal:
        graph.note(f"{NOT_FOR_CAPTURE}, and has standard operators in attention: {refusal}.")
        return False
    fuse_attention(graph)
    graph.prune()
    tabulate_rotations(graph)
    _pack(graph, new_masks)
    return True
