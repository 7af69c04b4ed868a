"""Give each expert a product of its own, at the end of a tree of `If` nodes in the experts' loop.

MatMulNBits has its fast kernels only for constant weights, which it repacks as the graph is loaded. Codes that are
gathered out of a stack are dequantized whole at every call, which takes about ten times as long for one token.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from exportkit.lowering.emitter import BOOL, FLOAT, Emitter, Value, dims, operands
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.experts import EXPERT_BRANCH, ExpertProduct

Multiply = Callable[[Emitter, Value, int], Value]  # rows by the matrix of the expert with this number


def _binary_digits(g: Emitter, number: Value, count: int) -> list[Value]:
    """Lowest first, out of a table, so that a branch holds nothing but its `If`. The number may count from the end."""
    places = range((count - 1).bit_length())
    if not places:
        return []
    table = g.const([[each >> place & 1 for place in places] for each in range(count)], BOOL)
    return g.node("Split", [g.op("Gather", table, number, axis=0)], len(places), num_outputs=len(places))


def branch_by_expert(graph: Graph, product: ExpertProduct, multiply: Multiply) -> None:
    (stack, chosen), rows = operands(product.gather), operands(product.gemm)[0]

    def among(g: Emitter, experts: range) -> Value:
        if len(experts) == 1:
            return multiply(g, rows, experts[0])
        digit = (len(experts) - 1).bit_length() - 1  # the highest in which their numbers differ
        early, late = experts[: 2**digit], experts[2**digit :]
        return g.op("If", digits[digit], dtype=FLOAT, then_branch=branch(late), else_branch=branch(early))

    def branch(experts: range) -> ir.Graph:
        body = Emitter(ir.Graph([], [], nodes=[], name=graph.g.name(EXPERT_BRANCH)), outer=graph.g)
        body.graph.outputs.append(among(body, experts))
        return body.graph

    scope = product.gemm.graph
    assert isinstance(scope, ir.Graph)
    g = Emitter(scope, outer=graph.g)
    digits = _binary_digits(g, chosen, dims(stack)[0])
    graph.replace(product.gemm.outputs[0], among(g, range(dims(stack)[0])))
    scope.remove([product.gemm, product.gather], safe=True)
    scope.sort()
