"""An operator that `lowering.aten` lacks is exported alone by torch.onnx, and spliced in.

That is a second trace, at sample sizes of its own. It stands for the operator only if all that it assumed about those
sizes follows from what the model's trace assumed, so anything more is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxruntime
import sympy
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from exportkit.compat.torch import tree_flatten, tree_leaves, tree_unflatten
from exportkit.compat.tracer import Symbolic, evaluated, first_expression, is_known_true, no_special_sizes, operator_of
from exportkit.errors import ExportError, brief
from exportkit.lowering import kernels
from exportkit.lowering.emitter import Emitter, Value
from exportkit.tracing.lock import ONE_TRACE_AT_A_TIME
from exportkit.tracing.sizes import Size

OPSET = 21
SizeOf = Callable[[object], Size]  # a traced size as a number, or as a sympy expression in the emitter's symbols
_UNKNOWN_SIZE = 7  # the sample of a size that depends on data


class _OneOperator(torch.nn.Module):
    """Takes the call's tensors, then a vector for each symbol in its other arguments: the symbol is its length."""

    def __init__(self, node: torch.fx.Node, arguments: dict[str, object]) -> None:
        super().__init__()
        names = [*list(arguments)[: len(node.args)], *node.kwargs]
        traced = map_arg((*node.args, *node.kwargs.values()), lambda each: each.meta["val"])
        self.target = operator_of(node)
        self.keywords = list(node.kwargs)
        self.leaves, self.layout = tree_flatten([arguments[name] for name in names])
        self.traced = tree_leaves(traced)
        numbers = [each for each in self.traced if isinstance(each, Symbolic)]
        symbols = {symbol: each.node.shape_env for each in numbers for symbol in each.node.expr.free_symbols}
        if not all(symbol.is_integer for symbol in symbols):
            raise ExportError(f"The model passes {node.target} a float from `.item()`. Pass it the tensor instead.")
        self.lengths = {each: symbols[each].create_symintnode(each, hint=None) for each in sorted(symbols, key=str)}

    @property
    def values(self) -> list[Value]:
        return [each for each in self.leaves if isinstance(each, Value)]

    @property
    def shapes(self) -> list[tuple[Any, ...]]:
        """The inputs' shapes in the model's trace."""
        shapes = [tuple(each.shape) for each in self.traced if isinstance(each, torch.Tensor)]
        return shapes + [(length,) for length in self.lengths.values()]

    def forward(self, *inputs: torch.Tensor) -> object:
        count = len(inputs) - len(self.lengths)
        tensors = iter(inputs[:count])
        lengths = {symbol: vector.shape[0] for symbol, vector in zip(self.lengths, inputs[count:], strict=True)}

        def given(leaf: object, traced: object) -> object:
            if isinstance(traced, Symbolic):
                return evaluated(traced.node.expr, lengths)
            return next(tensors) if isinstance(leaf, Value) else leaf

        args = tree_unflatten(list(map(given, self.leaves, self.traced)), self.layout)
        positional = len(args) - len(self.keywords)
        return self.target(*args[:positional], **dict(zip(self.keywords, args[positional:], strict=True)))


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _sample(size: Any) -> int:
    if not _is_free(size):
        return int(size)
    expr, known = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expr.xreplace({symbol: known.get(symbol, _UNKNOWN_SIZE) for symbol in expr.free_symbols}))


def _assumption(shapes: list[tuple[Any, ...]], program: torch.export.ExportedProgram) -> sympy.Basic | None:
    """Something that `program` assumes about sizes and the model's trace doesn't, in the latter's symbols."""
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    inputs = inputs[len(inputs) - len(shapes) :]
    pairs = [
        pair for tensor, shape in zip(inputs, shapes, strict=True) for pair in zip(tensor.shape, shape, strict=True)
    ]
    pairs = [(inner, outer) for inner, outer in pairs if _is_free(outer)]
    if not pairs:
        return None
    symbolic = [(inner, outer.node.expr) for inner, outer in pairs if isinstance(inner, torch.SymInt)]
    meanings = {first_expression(inner): outer for inner, outer in symbolic if first_expression(inner).is_Symbol}
    assumed = [guard.expr for guard in symbolic[0][0].node.shape_env.guards] if symbolic else []
    assumed = [each.xreplace(meanings) for each in assumed]
    for inner, outer in pairs:
        size = inner.node.expr.xreplace(meanings) if isinstance(inner, torch.SymInt) else inner
        assumed.append(sympy.Eq(outer.node.expr, size))
    model = pairs[0][1].node.shape_env
    unproved = (each for each in assumed if not is_known_true(model, each))
    # torch asks whether a size is 0 or 1 only to find a shortcut
    return next((each for each in unproved if not (isinstance(each, sympy.Ne) and each.rhs in (0, 1))), None)


def _exported(operator: _OneOperator) -> ir.Model:
    dtypes = [to_torch_dtype(value.dtype) for value in operator.values]  # type: ignore[arg-type]
    dtypes += [torch.float32] * len(operator.lengths)
    shapes = operator.shapes
    inputs = tuple(
        torch.zeros([*map(_sample, shape)], dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
    )
    free = tuple({axis: torch.export.Dim.AUTO for axis, size in enumerate(each) if _is_free(size)} for each in shapes)
    try:
        with ONE_TRACE_AT_A_TIME, no_special_sizes():
            program = torch.export.export(
                operator.eval(), inputs, dynamic_shapes=(free,) if free else None, strict=False
            )
            converted: Any = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    except Exception as error:
        raise ExportError(
            f"The model uses {operator.target}, which has no ONNX form ({brief(error.__cause__ or error)})."
        ) from error
    for each in (program, converted.exported_program):
        if (assumption := _assumption(shapes, each)) is not None:
            raise ExportError(
                f"The model uses {operator.target}, whose ONNX form holds only for some sizes ({assumption}). "
                "Write it with other operators, or try --format pt2."
            )
    return converted.model


def _use_stand_ins(graph: ir.Graph, available: kernels.Kernels) -> None:
    """Put casts around each node whose type has no kernel."""

    def cast(value: Value, dtype: ir.DataType) -> ir.Node:
        node = ir.node("Cast", [value], {"to": int(dtype)})
        node.outputs[0].dtype = dtype
        return node

    for node in list(ir.traversal.RecursiveGraphIterator(graph)):
        first = kernels.first_operand(node.op_type)
        data = node.inputs[first] if node.op_type in available else None
        dtype = data.dtype if data else None
        if dtype is None or (wide := kernels.computing_type(available, node.op_type, dtype)) == dtype:
            continue
        for index, value in enumerate(node.inputs):
            if index >= first and value and value.dtype == dtype:
                node.prepend(widening := cast(value, wide))
                node.replace_input_with(index, widening.outputs[0])
        if node.op_type not in kernels.FIXED_RESULT:
            result, narrowing = node.outputs[0], cast(node.outputs[0], dtype)
            node.append(narrowing)
            result.replace_all_uses_with(narrowing.outputs[0], replace_graph_outputs=True)
            narrowing.replace_input_with(0, result)
            result.dtype = wide


def _require_loadable(model: ir.Model, target: object) -> None:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    try:
        onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), settings, ["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(
            f"The model uses {target}, whose ONNX form onnxruntime can't load ({brief(error)}). "
            "Write it with other operators or in another type, or try --format pt2."
        ) from error


def _is_contiguous(x: torch.Tensor) -> bool:
    """At every size. torch takes an axis that may be empty to have a length of at least 1."""
    step: Any = 1
    for size, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if not any(map(statically_known_true, (size == 1, stride == step, stride == torch.sym_max(step, 1)))):
            return False
        step = step * size
    return True


def _require_plain_memory(node: torch.fx.Node, arguments: dict[str, object]) -> None:
    """`as_strided` counts in its input's memory, and its ONNX form in the input's elements, row by row."""
    if not operator_of(node).__name__.startswith("as_strided"):
        return
    x = node.all_input_nodes[0].meta["val"]
    starts_alike = arguments["storage_offset"] is None or statically_known_true(x.storage_offset() == 0)
    if not (starts_alike and _is_contiguous(x)):
        raise ExportError(
            f"The model uses {node.target} on a view that is transposed or cut, and a graph has no strides. "
            "Take a contiguous copy first, or try --format pt2."
        )


def splice(g: Emitter, node: torch.fx.Node, arguments: dict[str, object], size_of: SizeOf) -> list[Value]:
    """The operator's outputs. `arguments` are the node's own as values and sizes, in the schema's order."""
    _require_plain_memory(node, arguments)
    operator = _OneOperator(node, arguments)
    if "onnx_graph" not in node.meta:
        model = _exported(operator)
        _use_stand_ins(model.graph, g.kernels)
        _require_loadable(model, node.target)
        node.meta["onnx_graph"] = model.graph
    graph = node.meta["onnx_graph"].clone()
    outputs = list(graph.outputs)
    graph.outputs.clear()
    vectors = [g.op("ConstantOfShape", g.size(size_of(length))) for length in operator.lengths.values()]
    outer = dict(zip(graph.inputs, operator.values + vectors, strict=True))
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
