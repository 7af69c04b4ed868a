"""Trace a classifier or an embedder, and find the sizes that its graph is right for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import sympy

from exportkit.contract.spec import DecoderSpec
from exportkit.tasks.part import Encoder
from exportkit.tracing.branches import Branch, establish_guards, longest_total
from exportkit.tracing.encoder import trace_encoder
from exportkit.tracing.program import Trace
from exportkit.tracing.sizes import B, S, T

_NO_TOKEN = -1


@contextmanager
def _taking_batches(encoder: Encoder) -> Iterator[None]:
    """The passes recognise no layer in a trace of one row. With padding that no text holds, a classifier takes more,
    and still reads the last token."""
    if not encoder.spec.takes_one_row:
        yield
        return
    config = encoder.module.whole.config.get_text_config()
    config.pad_token_id = _NO_TOKEN
    try:
        yield
    finally:
        config.pad_token_id = None


def trace_head(encoder: Encoder, spec: DecoderSpec) -> Trace:
    """The graph asserts its branches itself. Read as a decoder's without a past, they give the longest input."""
    with _taking_batches(encoder):
        trace = trace_encoder(encoder, spec)
    without_past = [replace(branch, condition=branch.condition.xreplace({S: T})) for branch in trace.asserted]
    guards = establish_guards(without_past, lambda _: [])
    trace.notes += [guard.note.replace(str(T), str(S)) for guard in guards]
    trace.spec = replace(trace.spec, max_length=longest_total(guards))
    if encoder.spec.takes_one_row:
        trace.asserted.append(Branch(sympy.Eq(B, 1), "", in_own_code=False))
    return trace
