"""Compute the states of cross-attention only in the step that is given them empty.

Until this pass, attention reads each such state as it comes in, and the state that goes out is computed from the
encoder's results. Here that computation moves into an `If`, whose results both go out and feed attention. In a later
step they are the states that came in, and where the caller binds one buffer to both, nothing is copied.
"""

from __future__ import annotations

import onnx_ir as ir

from exportkit.contract.signature import ENCODER_STATES
from exportkit.errors import ExportError
from exportkit.lowering.emitter import BOOL, INT64, Emitter, Value, dims, typed
from exportkit.lowering.graph import Graph, ancestors, reads


def require_from_encoder_alone(graph: Graph) -> None:
    computed = [graph.output(slot.present) for slot in graph.spec.read_only]
    sources = {value for node in ancestors(computed) if node.op_type != "Shape" for value in reads(node)}
    if any(value.is_graph_input() and value.name != ENCODER_STATES for value in sources):
        raise ExportError(
            "The model's cross-attention state depends on more than its encoder, so no graph can keep it."
        )


def _branch(g: Emitter, name: str, nodes: list[ir.Node], results: list[Value]) -> ir.Graph:
    g.graph.remove(nodes)
    body = Emitter(ir.Graph([], [], nodes=nodes, name=g.name(name)), outer=g)
    copies = (ir.node("Identity", [each], name=g.name("Identity"), graph=body.graph) for each in results)
    for node, result in zip(list(copies), results, strict=True):
        node.outputs[0].name = f"{node.name}:0"
        body.graph.outputs.append(typed(node.outputs[0], result.dtype, None))
    return body.graph


def compute_cross_state_once(graph: Graph) -> bool:
    g, slots = graph.g, graph.spec.read_only
    if not slots:
        return False
    require_from_encoder_alone(graph)
    pasts, computed = [graph.inputs[slot.past] for slot in slots], [graph.output(slot.present) for slot in slots]
    readers = [list(past.uses()) for past in pasts]
    places = [graph.output_names.index(slot.present) for slot in slots]
    for place, past in zip(places, pasts, strict=True):
        g.graph.outputs[place] = past
    shared = set(ancestors(g.graph.outputs))
    own = [node for node in ancestors(computed) if node not in shared]
    axis = slots[0].shape.index(None) + 1
    length = g.op("Shape", pasts[0], start=axis, end=axis + 1, dtype=INT64, shape=(1,))
    is_empty = g.math("Less", length, 1, result=BOOL)
    branches = {"then_branch": _branch(g, "first_step", own, computed), "else_branch": _branch(g, "later", [], pasts)}
    states = g.node("If", [is_empty], len(slots), **branches)
    for state, past, place, uses in zip(states, pasts, places, readers, strict=True):
        g.graph.outputs[place] = typed(state, past.dtype, dims(past))
        for node, index in uses:
            node.replace_input_with(index, state)
    return True
