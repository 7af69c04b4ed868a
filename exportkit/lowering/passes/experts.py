"""Compute only the chosen experts, in a loop that holds one matrix at a time and multiplies it by its own rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from exportkit.lowering.aten.indexing import top_k
from exportkit.lowering.emitter import BOOL, FLOAT, INT32, INT64, Emitter, Value, dims, made_by, operands, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.rules import Rule, require
from exportkit.lowering.tensors import add_weight, is_weight, weight_of

EXPERT_BRANCH = "experts_branch"  # how the name starts of each graph that leads to one expert's product


def _by_expert(g: Emitter, rows: Value, matrices: Value, experts: Value, transposed: bool) -> Value:
    """rows [R, K] by matrices [E, N, K], or [E, K, N] if transposed: a Loop with a turn for each chosen expert."""
    count = dims(experts)[0]
    order = top_k(g, experts, count, 0, largest=False)[1]
    chosen, _, _, sizes = (typed(each, INT64, None) for each in g.node("Unique", [experts], 4, sorted=1))
    ends = g.op("CumSum", sizes, g.const(0))
    starts, ordered = g.op("Sub", ends, sizes), g.op("Gather", rows, order, axis=0)

    body = Emitter(ir.Graph([], [], nodes=[], name=g.name("expert")), outer=g)
    turn, proceed = body.input(g.name("turn"), INT64, ()), body.input(g.name("proceed"), BOOL, ())
    done = body.input(g.name("done"), INT64, None)
    done.type = parts = ir.SequenceType(ir.TensorType(rows.dtype))  # type: ignore[arg-type]
    start, end = (body.op("Gather", each, body.op("Unsqueeze", turn, body.const([0]))) for each in (starts, ends))
    matrix = body.op("Gather", matrices, body.op("Gather", chosen, turn), axis=0)
    own_rows = body.op("Slice", ordered, start, end, body.const([0]))
    product = body.op("Gemm", own_rows, matrix, transB=int(not transposed))
    more = body.op("SequenceInsert", done, product)
    body.graph.outputs.extend([body.op("Identity", proceed), more])

    (nothing,) = g.node("SequenceEmpty", [], dtype=int(rows.dtype))  # type: ignore[arg-type]
    (products,) = g.node("Loop", [g.op("Size", chosen), None, nothing], body=body.graph)
    more.type = nothing.type = products.type = parts
    joined = g.op("ConcatFromSequence", products, axis=0, dtype=rows.dtype)
    shape = (count, dims(matrices)[2 if transposed else 1])
    return g.op("Gather", joined, top_k(g, order, count, 0, largest=False)[1], axis=0, shape=shape)


class _Blocks(NamedTuple):
    """The rows, dealt into blocks of one height. Each block is one expert's."""

    owners: Value  # [blocks]: the expert
    sources: Value  # [blocks, height]: the row in each place, or 0 in a spare one
    places: Value  # [R, 2]: each row's block, and its place there


def _dealt(g: Emitter, experts: Value, total: int) -> _Blocks:
    """With a height above R / E, the rows fill fewer than E blocks, and each expert leaves at most one part-filled.

    What depends on the choices is int32, because tract takes an int64 for a symbolic size.
    """
    (count,) = dims(experts)
    height = g.op("Add", g.op("Div", g.size(count), g.const([total])), g.const([1]))
    zero, one, tall = g.const(0, INT32), g.const(1, INT32), g.cast(height, INT32)
    everyone, blocks = g.const(range(total), INT32), g.op("Min", g.size(count), g.const([2 * total - 1]))

    def column(vector: Value) -> Value:
        return g.op("Unsqueeze", vector, g.const([1]))

    def compared(op_type: str, down: Value, across: Value) -> Value:
        return g.cast(g.op(op_type, column(down), across, dtype=BOOL), INT32)

    def summed(table: Value, axis: int) -> Value:
        return g.op("ReduceSum", table, g.const([axis]), keepdims=0)

    def sum_before(values: Value) -> Value:
        return g.op("CumSum", values, g.const(0), exclusive=1)

    experts = g.op("Gather", everyone, experts, axis=0)  # an index may count from the end
    chose = compared("Equal", experts, everyone)  # [R, E]
    rank = summed(g.op("Mul", sum_before(chose), chose), 1)  # among the rows of its expert
    filled = g.op("Div", g.op("Add", summed(chose, 0), g.op("Sub", tall, one)), tall)  # each expert's blocks
    firsts = sum_before(filled)
    block = g.op("Add", g.op("Gather", firsts, experts, axis=0), g.op("Div", rank, tall))
    places = g.cast(g.op("Concat", column(block), column(g.op("Mod", rank, tall)), axis=1), INT64)

    numbers = g.op("Slice", g.const(range(2 * total - 1), INT32), g.const([0]), blocks)
    owners = g.op("Sub", summed(compared("GreaterOrEqual", numbers, firsts), 1), one)
    spare = g.op("Expand", zero, g.op("Concat", blocks, height, axis=0))
    sources = g.op("ScatterND", spare, places, g.cast(g.arange(count), INT32))
    return _Blocks(owners, sources, places)


def _by_block(g: Emitter, rows: Value, matrices: Value, experts: Value, transposed: bool) -> Value:
    """The same product as a Scan whose turns all have the same shapes. Spare places cost up to twice the work."""
    blocks, width = _dealt(g, experts, dims(matrices)[0]), dims(matrices)[2 if transposed else 1]
    body = Emitter(ir.Graph([], [], nodes=[], name=g.name("block")), outer=g)
    owner, block = body.input(g.name("owner"), INT32, ()), body.input(g.name("rows"), rows.dtype or FLOAT, None)
    # This changes no value. Without it tract's optimizer moves axes in and out of the loop for ever.
    block = body.op("Gather", body.op("Unsqueeze", block, body.const([0])), body.const(0), axis=0)
    matrix = body.op("Gather", matrices, owner, axis=0)
    body.graph.outputs.append(body.op("Gemm", block, matrix, transB=int(not transposed)))

    dealt = g.op("Gather", rows, blocks.sources, axis=0)  # OpenVINO lets a body read only constants from outside
    (products,) = g.node("Scan", [blocks.owners, dealt], body=body.graph, num_scan_inputs=2)
    return g.op("GatherND", typed(products, rows.dtype, None), blocks.places, shape=(dims(experts)[0], width))


class ExpertProduct(NamedTuple):
    """In the body of either loop: the choice of an expert's matrix, and the product with it."""

    gather: ir.Node
    gemm: ir.Node

    @property
    def transposed(self) -> bool:
        return not self.gemm.attributes.get_int("transB", 0)


def expert_products(stack: Value) -> list[ExpertProduct]:
    gathers = (node for node in stack.consumers() if node.op_type == "Gather" and node.graph is not stack.graph)
    pairs = (ExpertProduct(node, user) for node in gathers for user in node.outputs[0].consumers())
    return [each for each in pairs if each.gemm.op_type == "Gemm"]


def _stored_as_stack(graph: Graph, matrices: Value) -> Value:
    """A weight [E * A, B] that is only ever viewed as [E, A, B] is stored in that shape."""
    reshape = made_by(matrices, "Reshape")
    flat = reshape.inputs[0] if reshape else matrices
    if not (reshape and is_weight(flat) and len(flat.uses()) == 1 and dims(flat)[1:] == dims(matrices)[2:]):
        return matrices
    flat.name = f"{flat.name}.flat"
    stack = add_weight(graph.g, weight_of(flat), flat.dtype or FLOAT, dims(matrices))
    graph.replace(matrices, stack)
    return stack


class _Product(NamedTuple):
    """matrices[experts] @ rows, or rows @ matrices[experts] if `transposed`"""

    result: Value
    rows: Value
    matrices: Value
    experts: Value
    axis: int
    transposed: bool


def _products(node: ir.Node) -> Iterator[_Product]:
    left, right = operands(node)
    for picked, rows, transposed in ((left, right, False), (right, left, True)):
        if gather := made_by(picked, "Gather"):
            matrices, experts = operands(gather)
            yield _Product(node.outputs[0], rows, matrices, experts, gather.attributes.get_int("axis", 0), transposed)


def _check(graph: Graph, product: _Product) -> None:
    is_stack = product.axis == 0 and len(dims(product.matrices)) == 3 and len(dims(product.experts)) == 1
    require(is_stack, "it does not pick one matrix for each row out of a stack")
    shape = dims(product.rows)
    require(len(shape) == 3 and shape[1 if product.transposed else 2] == 1, "a matrix meets more than one vector")


def _rewrite(graph: Graph, product: _Product) -> None:
    g = graph.g
    rows, experts = g.flatten(product.rows, 1), g.cast(product.experts, INT64)
    # OpenVINO corrupts its memory in a loop whose shapes change from turn to turn, and tract has no Loop.
    multiply = _by_block if graph.target.is_standard else _by_expert
    grouped = multiply(g, rows, _stored_as_stack(graph, product.matrices), experts, product.transposed)
    graph.replace(product.result, g.reshape(grouped, dims(product.result)))


loop_over_experts = Rule(
    name="loop over chosen experts",
    op_types=("MatMul",),
    pattern=_products,
    check=_check,
    rewrite=_rewrite,
    is_fusion=True,
)
