"""Run torch.export on a graph without a state: an encoder, a classifier or an embedder.

As for a decoder, each branch on a size is proved for all sizes from 2 on, or the graph asserts it. Encoders also read
numbers from tensors, such as a picture's grid. Those become symbols. Where the code then branches on one, the trace
takes the side of all the examples, and the graph asserts it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import wraps
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from exportkit.contract.port import Port
from exportkit.contract.signature import Signature
from exportkit.contract.spec import DecoderSpec
from exportkit.patching.scan import as_one_operator
from exportkit.tasks.flat import named_axes, tie_named_axes
from exportkit.tasks.part import Encoder, Tensor, Tensors
from exportkit.tracing.branches import Branch, BranchLog, one_sided, unproved
from exportkit.tracing.examples import Examples
from exportkit.tracing.failure import explained, refuse_fixed_sizes
from exportkit.tracing.program import Trace, export_program
from exportkit.tracing.sizes import Sizes, symbol
from exportkit.tracing.values import Varies


def _sizes(ports: tuple[Port, ...], example: Tensors) -> dict[str, int]:
    return {name: example[port.name].shape[axis] for port in ports for axis, name in named_axes(port).items()}


def _as_inputs(ports: tuple[Port, ...], example: Tensors) -> tuple[Tensor, ...]:
    return tuple(example[port.name].to(getattr(torch, port.dtype)).contiguous() for port in ports)


def _example(encoder: Encoder) -> tuple[Tensor, ...]:
    """The smallest one without a size of 1, which the tracer would fix."""
    ports = encoder.spec.inputs
    usable = [each for each in encoder.examples if 1 not in _sizes(ports, each).values()] or encoder.examples
    return _as_inputs(ports, min(usable, key=lambda each: sum(tensor.numel() for tensor in each.values())))


def _never_settled(*_: object) -> tuple[bool, bool]:
    raise Varies


def _require_taken(encoder: Encoder, branch: Branch) -> None:
    """A graph that raised on one of the processor's ordinary inputs would be of no use."""
    for example in encoder.examples:
        sizes = {symbol(name): sympy.Integer(size) for name, size in _sizes(encoder.spec.inputs, example).items()}
        if branch.condition.xreplace(sizes) == sympy.false and unproved([branch]):
            raise one_sided(str(branch.condition), branch.place)


def _traced(encoder: Encoder, spec: DecoderSpec) -> Trace:
    module, ports, log = encoder.module, encoder.spec.inputs, BranchLog()
    forward, examples = module.forward, [_as_inputs(ports, each) for each in encoder.examples]

    def observed(*inputs: Tensor) -> tuple[Tensor, ...]:
        symbols: list[Any] = [size for each in inputs for size in each.shape if isinstance(size, torch.SymInt)]
        if symbols:
            refuse_fixed_sizes(symbols)
            Examples(inputs, examples).answer_for(symbols[0].node.shape_env)
            log.listen(symbols[0].node.shape_env, _never_settled)
        tie_named_axes(named := dict(zip(ports, inputs, strict=True)))
        sizes = Sizes(named)  # a branch is refused when it is met, as the rest of a trace can take minutes
        log.on_branch = lambda branch: _require_taken(encoder, branch.in_terms_of(sizes))
        try:
            return forward(*inputs)
        except GuardOnDataDependentSymNode as error:  # torch would print the graph so far
            raise explained(error, module.whole) from error

    shapes = tuple(dict.fromkeys(named_axes(port), torch.export.Dim.AUTO) for port in ports)
    module.forward = wraps(forward)(observed)  # type: ignore[method-assign]
    token = as_one_operator.set(True)
    try:
        program = export_program(module, _example(encoder), (shapes,), module.whole)
    finally:
        as_one_operator.reset(token)
        del module.forward
    trace = Trace(program, spec, Signature(ports, encoder.spec.outputs), is_encoder=True)
    known = {symbol(name) for port in ports for name in named_axes(port).values()}
    trace.asserted = unproved(log.branches(trace.sizes(), known))
    return trace


def trace_encoder(encoder: Encoder, spec: DecoderSpec) -> Trace:
    """`spec` is that of the decoder after it, or one without states."""
    spec = replace(spec, slots=(), guards=(), extra_inputs=(), encoder=encoder.spec)
    trace = _traced(encoder, spec)
    for branch in trace.asserted:  # again, since the model's code may have caught the first refusal
        _require_taken(encoder, branch)
    return trace
