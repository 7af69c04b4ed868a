"""Cancel the transposes and reshapes that fusions leave next to each other."""

from collections.abc import Iterator

import onnx_ir as ir

from exportkit.lowering.emitter import dims, has_dims, operands
from exportkit.lowering.graph import Graph
from exportkit.lowering.rules import Rule


def _of_known_shape(node: ir.Node) -> Iterator[ir.Node]:
    if has_dims(operands(node)[0]) and has_dims(node.outputs[0]):
        yield node


def _emit_again(graph: Graph, node: ir.Node) -> None:
    """The emitter merges a layout change with the one before it."""
    source, (result,) = operands(node)[0], node.outputs
    if node.op_type == "Transpose":
        graph.replace(result, graph.g.transpose(source, node.attributes["perm"].value))
    else:
        graph.replace(result, graph.g.reshape(source, dims(result)))


cancel_layouts = Rule(name="layouts", op_types=("Transpose", "Reshape"), pattern=_of_known_shape, rewrite=_emit_again)
