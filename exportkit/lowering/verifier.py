"""What holds of the graph between any two passes. The tests and the zoo verify it after each pass that changes it.

A pass trusts the types and the symbolic shapes that earlier ones have recorded. onnxruntime never sees those shapes, so
a wrong one would show only much later, as a wrong fusion in some other model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir
import sympy

from exportkit.lowering.emitter import RESHAPES, Dims, Value, broadcast, dims, has_dims
from exportkit.lowering.graph import Graph
from exportkit.targets import Kernel
from exportkit.tracing.sizes import B, S, T

between_passes = False

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Max", "Min")
_OF_ONE_TYPE = (*_ELEMENTWISE, "MatMul", "Concat")
_KERNELS = {op_type: kernel for kernel in Kernel for op_type in kernel.value}


class InvalidGraph(Exception):
    pass


def _differ(first: Dims, second: Dims) -> bool:
    """Only where that is certain. The tracer may know unlike expressions, such as T and min(T, 512), to be equal."""
    if len(first) != len(second):
        return True
    gaps = (sympy.expand(left - right) for left, right in zip(first, second, strict=True) if left != right)
    return any(gap != 0 and gap.is_polynomial() and not _depends_on_data(gap) for gap in gaps)


def _depends_on_data(size: sympy.Expr) -> bool:
    return not size.free_symbols <= {B, S, T}


def _shape_faults(node: ir.Node, inputs: list[Value]) -> Iterator[str]:
    result = node.outputs[0]
    if not inputs or not has_dims(result) or not has_dims(inputs[0]):
        return
    source, shape = dims(inputs[0]), dims(result)
    if node.op_type == "Transpose":
        is_wrong = _differ(tuple(source[axis] for axis in node.attributes["perm"].value), shape)
    elif node.op_type in RESHAPES:
        is_wrong = _differ((math.prod(source),), (math.prod(shape),))
    elif node.op_type in _ELEMENTWISE and all(map(has_dims, inputs)):
        is_wrong = _differ(broadcast(*map(dims, inputs)), shape)
    else:
        return
    if is_wrong:
        yield f"its shape, {shape}, does not follow from its input's, {source}"


def _node_faults(graph: Graph, node: ir.Node, defined: set[Value]) -> Iterator[str]:
    inputs = [value for value in node.inputs if value is not None]
    for value in inputs:
        if value not in defined:
            yield f"it reads {value.name}, which nothing has made before it"
    if node.op_type in _KERNELS and not graph.target.has(_KERNELS[node.op_type]):
        yield f"the {graph.target.name} target has no such kernel"
    if node.op_type in _OF_ONE_TYPE and len({value.dtype for value in inputs if value.dtype}) > 1:
        yield "its inputs differ in type"
    yield from _shape_faults(node, inputs)


def _verify_scope(graph: Graph, scope: ir.Graph, outer: set[Value], names: set[str]) -> None:
    """`scope` is the graph itself, or the body of one of its loops."""
    defined = {*outer, *scope.inputs, *scope.initializers.values()}
    for node in scope:
        faults = list(_node_faults(graph, node, defined))
        outputs = [value.name for value in node.outputs if value.name]
        faults += [f"another value is named {name} too" for name in outputs if name in names]
        if faults:
            raise InvalidGraph(f"{node.name}: {faults[0]}")
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                _verify_scope(graph, attribute.as_graph(), defined, names)
        defined.update(node.outputs)
        names.update(outputs)
    for value in scope.outputs:
        if value not in defined:
            raise InvalidGraph(f"nothing makes the output {value.name}")


def verify(graph: Graph) -> None:
    _verify_scope(graph, graph.g.graph, set(), set())
