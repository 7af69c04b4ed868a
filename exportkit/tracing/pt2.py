"""Save programs that load with torch alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.node import Argument, map_arg

from exportkit.compat.tracer import ASSERT_SCALAR, drop_input_guards, size_range
from exportkit.contract.guards import fold
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import DECODER, EMBED_TOKENS, SIZE_SOURCES
from exportkit.tracing.program import Trace, export_program
from exportkit.tracing.sizes import SIZE_OPERATORS, B, S, Sizes, T

_PRIVATE_METADATA = ("stack_trace", "from_node", "source_fn_stack", "custom")


def _refuses_small_sizes(node: torch.fx.Node, sizes: Sizes) -> bool:
    if node.target is not ASSERT_SCALAR:
        return False
    condition = sympy.sympify(sizes.of(node.args[0].meta["val"] if isinstance(node.args[0], torch.fx.Node) else True))
    return any(condition.subs({B: 1, S: new, T: total}) == sympy.false for new, total in ((1, 1), (1, 2), (2, 3)))


def _assert_guards(trace: Trace) -> None:
    """Before anything else, the program evaluates each guard on its inputs' sizes."""
    graph, inputs = trace.program.graph, trace.inputs

    def call(function: Callable[..., object], *operands: Argument) -> torch.fx.Node:
        node = graph.call_function(function, operands)
        node.meta["val"] = function(*map_arg(operands, lambda each: each.meta["val"]))
        node.meta["nn_module_stack"] = {}
        return node

    def leaf(value: int | float | str) -> Argument:
        if not isinstance(value, str):
            return value
        name, axis = SIZE_SOURCES[value]
        return call(torch.ops.aten.sym_size.int, inputs[name], axis % inputs[name].meta["val"].ndim)

    operators = {name: partial(call, function) for name, function in SIZE_OPERATORS.items()}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for guard in trace.spec.guards:
            arguments = (fold(guard.condition, leaf, operators), f"The model needs {guard.text}.")
            graph.call_function(ASSERT_SCALAR, arguments).meta["nn_module_stack"] = {}


def _unbounded(program: ExportedProgram, keep_upper_bounds: bool = True) -> ExportedProgram:
    """Drop the source paths, and the bounds that the tracer has put on the sizes."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node, name in itertools.product(module.graph.nodes, _PRIVATE_METADATA):
                node.meta.pop(name, None)
            module.recompile()
    for size, bounds in list(program.range_constraints.items()):
        if size.is_Symbol:
            program.range_constraints[size] = size_range(0, bounds.upper if keep_upper_bounds else None)
        else:  # such as past + new. torch never enforces its range, and can't decompose a loaded program that has one
            del program.range_constraints[size]
    drop_input_guards(program)
    return program


def deployable(trace: Trace) -> ExportedProgram:
    """The program with our guards in place of the tracer's, which refuse sizes 0 and 1 as well."""
    sizes = trace.sizes()
    for module in trace.program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in [node for node in module.graph.nodes if _refuses_small_sizes(node, sizes)]:
                module.graph.erase_node(node)
    _assert_guards(trace)
    # The tracer's upper bounds follow from the guards only for a past of 2 or more.
    return _unbounded(trace.program, keep_upper_bounds=not trace.spec.guards)


def save_pt2(trace: Trace, embedding: torch.nn.Module | None, folder: Path) -> None:
    """Write the decoder and, for --inputs-embeds, the lookup from token ids."""
    programs = {DECODER: deployable(trace)}
    if embedding is not None:
        shapes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
        lookup = export_program(embedding, (torch.ones(2, 3, dtype=torch.long),), shapes, embedding)
        programs[EMBED_TOKENS] = _unbounded(lookup)
    for component, program in programs.items():
        with (folder / component.file(GraphOptions(format="pt2"))).open(
            "wb"
        ) as file:  # torch would write a path's name into the archive
            torch.export.save(program, file)
