"""What CUDA's graph capture asks of a graph: no control flow, and no copy between the host and the device.

onnxruntime keeps shapes on the host, and arithmetic on shapes alone stays there. A kernel takes some of its inputs from
the host, such as Reshape's shape, and all others from the device. A value that lies on the wrong side is copied.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from exportkit.contract.guards import ASSERTION
from exportkit.lowering.emitter import BOOL, FLOAT, HALF, Emitter, Value, dims
from exportkit.lowering.graph import Graph
from exportkit.targets import group_query_attention as gqa

NOT_FOR_CAPTURE = "The graph is not for CUDA's graph capture"

_HOST_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "TopK", "Trilu", "CumSum"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Pad": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    gqa.OP_TYPE: (gqa.Input.TOTAL_SEQUENCE_LENGTH,),
}
_CONTROL_FLOW = {
    "Loop": "it has a Loop, such as the one over its experts",
    "Scan": "it has a Scan, such as that of a recurrent layer",
    "If": "it has an If, such as the one that keeps a softcap off WebGPU",
}


def is_assertion(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "Reshape" and str(node.name).startswith(ASSERTION)


def require_none(g: Emitter, wrong: Mapping[str, Value], logits: Value) -> Value:
    """The same logits, where each of these tensors is all zeros. Its key says what is needed for that.

    A shape can't follow a tensor's values without a copy to the host. So the sum is an index into a table of one entry,
    and the CPU's Gather raises on any other. A GPU's kernel can't raise, so there the logits become NaN.
    """
    factor = g.const(1.0, FLOAT)
    for need, values in wrong.items():
        total = g.op("ReduceSum", values, keepdims=0, shape=())
        checked = g.op("Gather", g.reshape(factor, (1,)), total, axis=0, shape=())
        checked.producer().name = g.name("_".join([ASSERTION, *need.split()]))  # type: ignore[union-attr]
        factor = g.where(g.math("Equal", total, 0, result=BOOL), checked, float("nan"), FLOAT)
    return g.op("Mul", logits, factor, shape=dims(logits))


def assert_without_copies(graph: Graph) -> bool:
    """An assertion reshapes a number that the host has computed. The impossible shape alone makes onnxruntime raise."""
    assertions = list(filter(is_assertion, graph.nodes("Reshape")))
    for node in assertions:
        node.replace_input_with(0, graph.g.const([1.0], FLOAT))
    return bool(assertions)


def _first_to_copy(graph: Graph) -> ir.Node | None:
    """The first node with an input on the wrong side."""
    on_host: dict[Value | None, bool] = dict.fromkeys(graph.inputs.values(), False)  # constants lie on either side
    for node in graph.g.graph:
        sides = {index: on_host[value] for index, value in enumerate(node.inputs) if value in on_host}
        if not sides:
            continue
        wanted = (1,) if node.op_type.startswith("Reduce") else _HOST_INPUTS.get(node.op_type, ())
        gives_size = node.op_type in ("Shape", "Size") or (all(sides.values()) and sides.keys().isdisjoint(wanted))
        if not gives_size and any(is_on_host != (index in wanted) for index, is_on_host in sides.items()):
            return node
        on_host |= dict.fromkeys(node.outputs, gives_size)
    return None


def note_what_leaves_the_device(graph: Graph) -> bool:
    """A graph whose rows are not packed has its note already."""
    if not graph.facts.packs_rows:
        return False
    if any(node.outputs[0].dtype != HALF for node in graph.nodes(gqa.OP_TYPE)):
        graph.note(f"{NOT_FOR_CAPTURE}: CUDA's attention has no fp32 kernel, so attention would run on the CPU.")
    if control_flow := graph.nodes(*_CONTROL_FLOW):
        for node in control_flow:
            graph.note(f"{NOT_FOR_CAPTURE}: {_CONTROL_FLOW[node.op_type]}.")
    elif copying := _first_to_copy(graph):
        graph.note(f"{NOT_FOR_CAPTURE}: its node {copying.name} needs a copy between the host and the device.")
    return False
