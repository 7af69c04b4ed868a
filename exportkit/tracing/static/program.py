"""Give a traced decoder the inputs, the outputs and the limit of a static cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.fx.node import map_arg

from exportkit.compat.torch import tree_flatten, tree_leaves
from exportkit.compat.tracer import ASSERT_VALUE, Symbolic, faking
from exportkit.contract.axes import Capacity
from exportkit.contract.guards import ROOM_IN_CACHE, Guard
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import ATTENTION_MASK, PAST_LENGTH, POSITION_IDS, Signature, decoder_signature
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import ExportError, InputError, brief
from exportkit.tracing.bounds import require_room
from exportkit.tracing.mutation import functional
from exportkit.tracing.sizes import B, S, Sizes, T
from exportkit.tracing.solver import Inexpressible, Solver
from exportkit.tracing.static.padding import NoStaticForm, Padding, aten, follows_tokens
from exportkit.tracing.static.rules import name_of, require, rewritten

if TYPE_CHECKING:
    from exportkit.tracing.program import Trace

_ON_SIZES = ("assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
_WITHOUT_RESULT = (*_ON_SIZES, "assert_async", "mark")


def _remaining_guards(spec: DecoderSpec, length: int) -> tuple[Guard, ...]:
    """The graph knows no total length but as data. So a guard on it has to hold wherever a call fits."""
    solver, remaining = Solver(), []
    for guard in spec.guards:
        if str(T) not in str(guard.condition):
            remaining.append(guard)
            continue
        try:
            holds = solver.proves(solver.read(guard.condition), solver.total <= length)
        except Inexpressible:
            holds = False
        if not holds:
            raise InputError(
                f"The model branches at {guard.place}, and its trace holds only where {guard.text}. "
                f"A static cache of {length} tokens goes beyond that. Lower --max-length, or drop --cache static."
            )
    return tuple(remaining)


def _static_spec(spec: DecoderSpec, length: int) -> DecoderSpec:
    require_room(spec, length)
    slots = tuple(replace(slot, capacity=length) if slot in spec.growing else slot for slot in spec.slots)
    return replace(spec, slots=slots, guards=_remaining_guards(spec, length), max_length=length, is_static=True)


def _add_past_length(program: ExportedProgram, last: Node) -> Node:
    with program.graph.inserting_after(last):
        node = program.graph.placeholder(PAST_LENGTH)
    with faking(last.meta["val"]):
        node.meta["val"] = torch.empty(1, dtype=torch.int64)
    program.graph_signature.input_specs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None))
    return node


def _resize_inputs(inputs: Mapping[str, Node], signature: Signature, capacity: Any) -> None:
    for port in signature.inputs:
        if any(isinstance(axis, Capacity) for axis in port.axes):
            traced = inputs[port.name].meta["val"]
            sizes = zip(port.axes, traced.shape, strict=True)
            with faking(traced):
                shape = [capacity if isinstance(axis, Capacity) else size for axis, size in sizes]
                inputs[port.name].meta["val"] = torch.empty(shape, dtype=traced.dtype)


def _declare_call(program: ExportedProgram, signature: Signature) -> None:
    """The example inputs, and the arguments that a call is held to."""
    (given, _), examples = program.example_inputs, []
    for port, tensor in zip(signature.inputs, given, strict=False):
        shape = [
            int(axis) if isinstance(axis, Capacity) else size
            for axis, size in zip(port.axes, tensor.shape, strict=True)
        ]
        examples.append(tensor if list(tensor.shape) == shape else tensor.new_full(shape, not port.slot))
    examples.append(torch.zeros(1, dtype=torch.int64))
    call = program.module_call_graph[0].signature
    assert call is not None
    call.in_spec = tree_flatten((tuple(examples), {}))[1]
    call.forward_arg_names = call.forward_arg_names and [*call.forward_arg_names, PAST_LENGTH]
    program.example_inputs = (tuple(examples), {})


def _drop_ranges(program: ExportedProgram, sizes: Sizes) -> None:
    """Of the sizes that followed the tokens, which no tensor has any more."""
    for size in [size for size in program.range_constraints if follows_tokens(sizes.rewrite(size))]:
        del program.range_constraints[size]


def _drop_unused(graph: torch.fx.Graph) -> None:
    """In a functional program, an in-place operator too acts only through its result."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and name_of(node) not in _WITHOUT_RESULT:
            graph.erase_node(node)


def _replacement(p: Padding, node: Node) -> Any:
    """What takes the node's place: itself, another node or a number. None if nothing does."""
    has_count = any(map(p.is_count, node.all_input_nodes))
    if isinstance(node.meta.get("val"), Symbolic | int | float):
        return p.size(p.expression(node)) if has_count and not p.is_count(node) else node
    if name_of(node) in _ON_SIZES and has_count:  # the guards have that condition
        require(p.expression(node.args[0]).free_symbols <= {B, S, T}, "compares data with the number of tokens")
        return None
    is_padded = any(p.padded_axes(each) for each in (node, *node.all_input_nodes))
    if has_count or is_padded:
        return rewritten(p, node)
    # A length such as min(S, T) has to be worked out anew, as the symbols in it are about to mean something else.
    tensors = (each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
    if any(follows_tokens(p.sizes.of(size)) for tensor in tensors for size in tensor.shape):
        require(all("val" in each.meta for each in node.all_input_nodes), "has a size that follows the tokens")
        return p.call(node.target, *node.args, **node.kwargs)
    return node


def _refusal(node: Node, problem: str) -> ExportError:
    modules = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    where = (modules or [""])[-1].removeprefix("model.") or "the model"
    return ExportError(
        f"--cache static has no form for this model: in {where}, {name_of(node)} {problem}. "
        "Export it with --cache dynamic."
    )


def _replace(node: Node, new: Any) -> None:
    """By a node or a number."""
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: new if each is node else each)
    node.graph.erase_node(node)


def _pad(program: ExportedProgram, p: Padding, nodes: list[Node]) -> None:
    for node in nodes:
        try:
            p.shapes[node] = p.traced_shape(node)
            with p.graph.inserting_before(node):
                new = _replacement(p, node)
        except NoStaticForm as error:
            raise _refusal(node, str(error)) from error
        except (RuntimeError, Inexpressible) as error:
            raise _refusal(node, f"fails on buffers of a fixed length ({brief(error)})") from error
        if new is node:
            continue
        if isinstance(new, Node):
            p.shapes[new] = p.shapes[node]
            for output in program.graph_signature.output_specs:
                output.arg.name = new.name if output.arg.name == node.name else output.arg.name
        _replace(node, new)


def _assert_room(p: Padding, first: Node) -> None:
    with p.graph.inserting_before(first):
        fits = p.call(aten.le.Scalar, p.past, p.size(p.length - S))
        fits = p.call(aten.logical_and.default, fits, p.call(aten.ge.Scalar, p.past, 0))
        p.call(ASSERT_VALUE, fits, f"The model needs {ROOM_IN_CACHE}, which holds {p.length} tokens.")


def make_static(trace: Trace, options: GraphOptions, length: int) -> None:
    """For ONNX the buffers' length stays a symbol, the one that stood for all tokens, which the passes look for."""
    program = trace.program = functional(trace.program)
    _drop_unused(program.graph)
    nodes, inputs, sizes = list(program.graph.nodes), trace.inputs, trace.sizes()
    spec = _static_spec(trace.spec, length)
    own = {slot.key for slot in trace.signature.slots}
    shaped = replace(options, inputs_embeds=trace.signature.inputs[0].dtype != "int64")
    signature = decoder_signature(replace(spec, slots=tuple(slot for slot in spec.slots if slot.key in own)), shaped)
    shapes = {node: tuple(map(sizes.of, node.meta["val"].shape)) for node in inputs.values()}
    growing = (size for node in reversed(inputs.values()) for size in node.meta["val"].shape)
    capacity = next(size for size in growing if follows_tokens(sizes.of(size))) if options.format == "onnx" else length
    _resize_inputs(inputs, signature, capacity)
    past = _add_past_length(program, inputs[trace.signature.input_names[-1]])
    p = Padding(program.graph, sizes, length, inputs[ATTENTION_MASK], inputs[POSITION_IDS], past)
    p.shapes |= {node: shapes.get(node) or p.traced_shape(node) for node in nodes if node.op != "call_function"}
    if options.format == "pt2":
        _assert_room(p, next(node for node in nodes if node.op != "placeholder"))
    _pad(program, p, [node for node in nodes if node.op == "call_function"])
    _drop_unused(program.graph)
    program.graph_module.recompile()
    _declare_call(program, signature)
    _drop_ranges(program, sizes)
    trace.spec, trace.signature = spec, signature
