"""Trace a classifier or an embedder, and find the sizes that its graph is right for."""

from __future__ import annotations

from dataclasses import replace

from exportkit.contract.spec import DecoderSpec
from exportkit.tasks.part import Encoder
from exportkit.tracing.branches import establish_guards, longest_total
from exportkit.tracing.encoder import trace_encoder
from exportkit.tracing.program import Trace
from exportkit.tracing.sizes import S, T


def trace_head(encoder: Encoder, spec: DecoderSpec) -> Trace:
    """The graph asserts its branches itself. Read as a decoder's without a past, they give the longest input."""
    trace = trace_encoder(encoder, spec)
    without_past = [replace(branch, condition=branch.condition.xreplace({S: T})) for branch in trace.asserted]
    guards = establish_guards(without_past, lambda _: [])
    trace.notes += [guard.note.replace(str(T), str(S)) for guard in guards]
    trace.spec = replace(trace.spec, max_length=longest_total(guards))
    return trace
