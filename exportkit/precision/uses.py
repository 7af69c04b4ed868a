"""How a graph uses each weight, which decides whether the weight can be stored in fewer bits.

A table is a weight that is read a row at a time, such as an embedding. A stack is read an expert's matrix at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from exportkit.errors import some
from exportkit.loading.weights import Matrix, Weight
from exportkit.lowering.emitter import FLOAT, Emitter, Value, dims, operands
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.passes.experts import expert_products
from exportkit.lowering.tensors import weight_of
from exportkit.precision.blocks import BLOCK
from exportkit.precision.stacks import experts_of

UNSEEN = "calibration saw no product with it"


@dataclass(frozen=True)
class Compressible:
    """A parameter that only lookups and matrix products read, and those in one orientation."""

    matrix: Matrix  # as [outputs, inputs]
    is_table: bool
    experts: int = 0  # if it is a stack

    @property
    def weight(self) -> Weight:
        return self.matrix.weight

    @property
    def matrices(self) -> list[Matrix]:
        """Each gets a storage of its own."""
        if not self.experts:
            return [self.matrix]
        return [Matrix(each, self.matrix.transposed) for each in experts_of(self.weight, self.experts)]


def lookups(value: Value) -> list[ir.Node]:
    gathers = (use for use in value.uses() if use.node.op_type == "Gather" and use.idx == 0)
    return [use.node for use in gathers if use.node.attributes.get_int("axis", 0) == 0]


def _parameters(graph: Graph) -> list[Value]:
    """Without the buffers: a computed table, as of sines and cosines, stays exact."""
    return [value for value in graph.weights() if weight_of(value).is_parameter]


def _as_compressible(value: Value) -> Compressible | None:
    linears = (Linear.of(node) for node in value.consumers() if node.op_type == Linear.OP_TYPE)
    transposed = [linear.transposed for linear in linears if linear.x is not value]
    products = expert_products(value)
    transposed += [each.transposed for each in products] or [False for _ in lookups(value)]
    if (
        value.dtype != FLOAT
        or len(dims(value)) < 2
        or len(transposed) != len(value.uses())
        or len(set(transposed)) != 1
    ):
        return None
    matrix = Matrix(weight_of(value), transposed[0])
    return Compressible(matrix, False, dims(value)[0]) if products else Compressible(matrix, bool(lookups(value)))


def _by_weight(graphs: Sequence[Graph]) -> dict[Weight, Compressible | None]:
    """A weight has one storage, so every graph that reads it must allow that."""
    uses: dict[Weight, Compressible | None] = {}
    for value in (value for graph in graphs for value in _parameters(graph)):
        own = _as_compressible(value)
        earlier = uses.get(weight_of(value), own)
        agree = own and earlier and (own.matrix, own.experts) == (earlier.matrix, earlier.experts)
        uses[weight_of(value)] = (own if own and own.is_table else earlier) if agree else None
    return uses


def compressible(graphs: Sequence[Graph]) -> list[Compressible]:
    return list(filter(None, _by_weight(graphs).values()))


def note_kept(graph: Graph, weights: Iterable[Weight], storage: str, reason: str) -> None:
    if names := [weight.name for weight in weights]:
        graph.note(f"Kept in {storage}, because {reason}: {some(names)}.")


def note_incompressible(graphs: Sequence[Graph]) -> None:
    """Name the other parameters that are matrices, with two long axes. A bias or a short convolution is none."""
    others = (weight for weight, use in _by_weight(graphs).items() if use is None)
    matrices = (weight for weight in others if sum(size >= BLOCK for size in weight.shape) > 1)
    note_kept(graphs[0], matrices, "fp32", "the model uses it other than in a plain product or lookup")


def replace_lookups(graph: Graph, table: Value, look_up: Callable[[Emitter, Value], Value]) -> None:
    """`look_up(emitter, indices)` gives the rows in fp32. A lookup may stand in the body of a loop."""
    for node in lookups(table):
        scope = node.graph
        assert isinstance(scope, ir.Graph)
        g = graph.g if scope is graph.g.graph else Emitter(scope, outer=graph.g)
        graph.replace(node.outputs[0], look_up(g, operands(node)[1]))
        scope.remove(node, safe=True)
        if g is not graph.g:
            scope.sort()
