"""Test sizes for equality as floats, in a portable graph.

tract holds an int64 that comes from a shape as a formula, and takes two formulas that differ for unequal at all sizes.
A float it has to compute when it runs.
"""

from __future__ import annotations

from exportkit.lowering.emitter import BOOL, DOUBLE, INT64, Value, operands
from exportkit.lowering.graph import Graph


def _from_sizes(graph: Graph) -> set[Value]:
    """The values that depend on a shape, and on no input's contents."""
    sizes: set[Value] = set()
    for node in graph.g.graph:
        varying = [each for each in node.inputs if each is not None and not each.is_initializer()]
        if node.op_type in ("Shape", "Size") or (varying and sizes.issuperset(varying)):
            sizes.update(node.outputs)
    return sizes


def equate_sizes_as_floats(graph: Graph) -> bool:
    if not graph.target.is_standard:
        return False
    sizes = _from_sizes(graph)
    nodes = [node for node in graph.nodes("Equal") if node.outputs[0] in sizes and operands(node)[0].dtype == INT64]
    for node in nodes:
        graph.replace(node.outputs[0], graph.g.math("Equal", *operands(node), dtype=DOUBLE, result=BOOL))
    return bool(nodes)
