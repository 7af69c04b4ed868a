"""An operator that `lowering.aten` lacks is exported alone by torch.onnx, and spliced in."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from torch.fx.node import map_arg

from exportkit.errors import ExportError, brief
from exportkit.lowering.emitter import Emitter, Value

OPSET = 21


class _OneOperator(torch.nn.Module):
    """A traced size arrives as the length of a vector."""

    def __init__(self, node: torch.fx.Node) -> None:
        super().__init__()
        self.node = node

    def forward(self, *inputs: torch.Tensor) -> Any:
        given = dict(zip(self.node.all_input_nodes, inputs, strict=True))
        args, kwargs = map_arg(
            (self.node.args, self.node.kwargs),
            lambda each: given[each] if isinstance(each.meta["val"], torch.Tensor) else given[each].shape[0],
        )
        return self.node.target(*args, **kwargs)  # type: ignore[operator]


def _exported(node: torch.fx.Node) -> ir.Graph:
    inputs, shapes = [], []
    for each in node.all_input_nodes:
        traced = each.meta["val"]
        shape = traced.shape if isinstance(traced, torch.Tensor) else (traced,)
        hints = [size if isinstance(size, int) else size.node.hint or 2 for size in shape]
        inputs.append(torch.zeros(hints, dtype=getattr(traced, "dtype", torch.float32)))
        shapes.append({axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if not isinstance(size, int)})
    try:
        program: Any = torch.onnx.export(
            _OneOperator(node).eval(),
            tuple(inputs),
            dynamic_shapes=(tuple(shapes),),
            opset_version=OPSET,
            verbose=False,
        )
    except Exception as error:
        raise ExportError(
            f"The model uses {node.target}, which has no ONNX form ({brief(error.__cause__ or error)})."
        ) from error
    return program.model.graph


def splice(g: Emitter, node: torch.fx.Node, inputs: list[Any]) -> list[Value]:
    """The operator's outputs. `inputs` go with the node's input nodes."""
    if "onnx_graph" not in node.meta:
        node.meta["onnx_graph"] = _exported(node)
    graph = node.meta["onnx_graph"].clone()
    outputs = list(graph.outputs)
    graph.outputs.clear()
    given = [each if isinstance(each, Value) else g.op("ConstantOfShape", g.size(each)) for each in inputs]
    outer = dict(zip(graph.inputs, given, strict=True))
    outer |= {value: g.const(value.const_value.numpy(), value.dtype) for value in graph.initializers.values()}
    for inner, value in outer.items():
        inner.replace_all_uses_with(value)
    for each in ir.traversal.RecursiveGraphIterator(graph):
        each.name = g.name(each.op_type)
        each.metadata_props.clear()
        for index, value in enumerate(each.outputs):
            value.name, value.shape = f"{each.name}:{index}", None
            value.metadata_props.clear()
    nodes = list(graph)
    graph.remove(nodes)
    g.graph.extend(nodes)
    return [outer.get(value, value) for value in outputs]
