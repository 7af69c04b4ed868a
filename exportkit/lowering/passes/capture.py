"""What graph capture asks of a graph: no copy between the host and the device, and no loop."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from exportkit.contract.guards import ASSERTION
from exportkit.contract.signature import LOGITS
from exportkit.lowering.assertions import Assertions
from exportkit.lowering.emitter import BOOL, FLOAT, HALF, INT64, Emitter, Value, dims
from exportkit.lowering.graph import Graph
from exportkit.targets import group_query_attention as gqa
from exportkit.tracing.sizes import S, T


def is_assertion(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "Reshape" and str(node.name).startswith(ASSERTION)


def require_none(g: Emitter, wrong: Mapping[str, Value], logits: Value) -> Value:
    """The same logits, where each of these tensors is all zeros. Its key says what is needed for that.

    A shape can't follow a tensor's values without a copy to the host. So the sum is an index into a table of one entry.
    The CPU's Gather raises on any other. CUDA's gives 0 for it, and then the logits are NaN.
    """
    factor = None
    for need, values in wrong.items():
        total = g.op("ReduceSum", values, keepdims=0, shape=())
        one = g.op("Gather", g.const([1.0], FLOAT), total, axis=0, shape=())
        one.producer().name = g.name("_".join([ASSERTION, *need.split()]))  # type: ignore[union-attr]
        factor = one if factor is None else g.math("Mul", factor, one)
    return logits if factor is None else g.op("Mul", logits, g.math("Div", factor, factor), shape=dims(logits))


def refuse_fixed_masks(graph: Graph) -> bool:
    """For a graph that takes the mask's last columns for the new tokens'."""
    g, assertions = graph.g, Assertions(graph.g)
    for slot in (slot for slot in graph.spec.growing if slot.role.is_attention):
        length = g.op("Shape", graph.inputs[slot.past], start=2, end=3, dtype=INT64, shape=(1,))
        assertions.on_value(g.math("Equal", length, g.size(T - S), result=BOOL), "a mask that grows with the past")
        g.graph.outputs[graph.output_names.index(LOGITS)] = assertions.gate(graph.output(LOGITS))
        return True
    return False


def assert_without_copies(graph: Graph) -> bool:
    """An assertion reshapes a number that the host has computed. The impossible shape alone makes onnxruntime raise."""
    assertions = list(filter(is_assertion, graph.nodes("Reshape")))
    for node in assertions:
        node.replace_input_with(0, graph.g.const([1.0], FLOAT))
    return bool(assertions)


def note_what_leaves_the_device(graph: Graph) -> bool:
    if graph.facts.packs_rows and any(node.outputs[0].dtype != HALF for node in graph.nodes(gqa.OP_TYPE)):
        graph.note("CUDA's attention has no fp32 kernel, so in this graph attention would run on the CPU.")
    if graph.facts.packs_rows and graph.nodes("Loop", "Scan"):
        graph.note("The graph is not for CUDA's graph capture: it has a loop, such as the one over its experts.")
    return False
