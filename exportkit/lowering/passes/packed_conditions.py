"""Establish that a model computes the same with each row's padding taken out.

Attention must be all that joins a token to others, and its mask must say nothing but which keys are real, earlier and
within the window. Then a real token's result follows from the ids and positions of the real tokens up to it, wherever
they lie. `splits_calls` says that the rest of the code gives the same for any part of a call, down to one token. It may
still know a token's column, but only from the mask or the cache, so nothing else may read those.
"""

from __future__ import annotations

import onnx_ir as ir
import z3

from exportkit.contract.signature import ATTENTION_MASK
from exportkit.lowering.elements import Elements
from exportkit.lowering.emitter import INT64, Value, dims, has_dims, made_by
from exportkit.lowering.graph import Graph, reads
from exportkit.lowering.nodes import Attention
from exportkit.lowering.passes.attention import kernel_operands
from exportkit.lowering.passes.attention_mask import is_only_a_mask
from exportkit.lowering.passes.capture import is_assertion
from exportkit.lowering.rules import require
from exportkit.tracing.sizes import B, S, T
from exportkit.tracing.solver import Inexpressible, Solver


def _is_new_part_of(mask: Value, value: Value) -> bool:
    if not (made_by(value, "Slice") and value.dtype == INT64 and has_dims(value) and dims(value) == (B, S)):
        return False
    elements = Elements(mask)
    (row, token), inside = elements.any_index((B, S))
    column = token + elements.solver.term(T - S)
    return elements.solver.proves(elements.at(value, (row, token)) == elements.at(mask, (row, column)), *inside)


def _guards_only_cap_the_length(graph: Graph) -> bool:
    """They are tested on the mask's length, which may exceed the sequence's."""
    solver = Solver()
    try:
        admitted = z3.And(*(solver.read(guard.condition) for guard in graph.spec.guards), solver.context)
    except Inexpressible:
        return False
    shorter = z3.substitute(admitted, (solver.total, solver.total - 1))
    return solver.proves(shorter, admitted, solver.total > solver.new)


def _kernel_reads(graph: Graph, nodes: list[ir.Node]) -> dict[ir.Node, list[Value]]:
    """What each attention would read besides its cache and its lengths."""
    operands, pasts = {}, []
    for node in nodes:
        attention = Attention.of(node)
        (past_key, key), (past_value, value) = kernel_operands(graph, node)
        assert attention.bias is not None
        require(is_only_a_mask(graph, attention.bias), "its attention adds more to the scores than a causal mask")
        operands[node] = [attention.query, key, value, *filter(None, [attention.sink])]
        pasts += [past_key, past_value]
    require(len(set(pasts)) == len(pasts), "its layers share a cache")
    require(len(pasts) == len(graph.spec.slots), "a part of its cache belongs to no attention that the kernel takes")
    return operands


def establish_packing(graph: Graph) -> list[Value]:
    """Raises Refusal, with the reason. Returns all that the rest reads of the mask: its part for the new tokens."""
    spec, mask = graph.spec, graph.inputs[ATTENTION_MASK]
    require(not spec.read_only, "it has cross-attention")
    require(spec.is_plain, "its cache holds more than keys and values")
    require(not spec.position_axes, "a token has several positions")
    for port in spec.extra_inputs:
        require(not graph.inputs[port.name].uses(), f"it reads {port.name} beside its tokens")
    for refused in graph.refusals:
        require(refused.node not in graph.attention_layers, refused.reason)
    require(spec.splits_calls, "its code depends on the size of a call")
    require(_guards_only_cap_the_length(graph), "its code branches on the sequence's length")
    operands = _kernel_reads(graph, graph.nodes(Attention.OP_TYPE))

    presents, pasts = {slot.present for slot in spec.slots}, {graph.inputs[slot.past] for slot in spec.slots}
    waiting = [graph.output(name) for name in graph.output_names if name not in presents]
    waiting += [value for values in operands.values() for value in values]
    seen, new_masks = set(), []
    while waiting:
        value = waiting.pop()
        if value in seen:
            continue
        seen.add(value)
        require(value is not mask, "more than its attention reads the mask or the sequence's length")
        require(value not in pasts, "more than its attention reads the cache")
        node = value.producer()
        if _is_new_part_of(mask, value):
            new_masks.append(value)
        elif node is not None and node not in operands and not (is_assertion(node) and _is_on_sizes(node)):
            waiting += reads(node)
    return new_masks


def _is_on_sizes(assertion: ir.Node) -> bool:
    waiting = [assertion]
    while waiting:
        node = waiting.pop()
        if node.op_type != "Shape":
            if any(value.is_graph_input() for value in reads(node)):
                return False
            waiting += filter(None, (value.producer() for value in reads(node)))
    return True
