"""Lower each `Choice` to an `If`, with the nodes that only its sides need.

Until here both sides stand in the graph itself, where every pass sees them as it sees any other node. No operator has
an effect but its results, so a node may be left out of any step that does not read those.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from exportkit.lowering.emitter import INT64, Emitter, Value, constant, typed
from exportkit.lowering.graph import Graph, reads
from exportkit.lowering.nodes import Choice

_Side = tuple[ir.Node, bool]  # a choice, and the value of its condition


def _nodes_by_side(graph: Graph) -> dict[_Side, list[ir.Node]]:
    """In the graph's order. A node that sides of several choices need is listed for each."""
    always = set(graph.g.graph.outputs)
    sides: dict[Value, set[_Side]] = defaultdict(set)
    own: dict[_Side, list[ir.Node]] = defaultdict(list)
    for node in reversed(graph.g.graph):
        if node.op_type == Choice.OP_TYPE:
            choice = Choice.of(node)
            always.add(choice.condition)
            sides[choice.then].add((node, True))
            sides[choice.otherwise].add((node, False))
            continue
        needing = {side for value in node.outputs for side in sides.get(value, ())}
        has_body = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
        if (
            has_body
            or always.intersection(node.outputs)
            or any((each, not holds) in needing for each, holds in needing)
        ):
            always.update(reads(node))
            continue
        for side in needing:
            own[side].insert(0, node)
        for value in reads(node):
            sides[value] |= needing
    return own


def _branch(g: Emitter, nodes: list[ir.Node], result: Value) -> ir.Graph:
    body = Emitter(ir.Graph([], [], nodes=[], name=g.name("choice")), outer=g)
    copies: dict[Value, Value] = {}

    def inside(value: Value) -> Value:
        is_size = value.dtype == INT64 and constant(value) is not None
        return body.const(constant(value)) if is_size else copies.get(value, value)

    for node in nodes:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        inputs = [each and inside(each) for each in node.inputs]
        outputs = body.node(f"{node.domain}::{node.op_type}", inputs, len(node.outputs), **attributes)
        for old, new in zip(node.outputs, outputs, strict=True):
            copies[old] = typed(new, old.dtype, old.meta.get("dims"))
            new.name = old.name and new.name  # an output without a name is left out
    body.graph.outputs.append(copies[result] if result in copies else body.op("Identity", result))
    return body.graph


def branch_on_choices(graph: Graph) -> bool:
    g, nodes = graph.g, graph.nodes(Choice.OP_TYPE)
    own = _nodes_by_side(graph) if nodes else {}
    for node in nodes:
        choice, (result,) = Choice.of(node), node.outputs
        then, otherwise = _branch(g, own[node, True], choice.then), _branch(g, own[node, False], choice.otherwise)
        graph.replace(result, g.op("If", choice.condition, dtype=result.dtype, then_branch=then, else_branch=otherwise))
    return bool(nodes)
