"""Trace a classifier or an embedder."""

from __future__ import annotations

from exportkit.contract.spec import DecoderSpec
from exportkit.tasks.part import Encoder
from exportkit.tracing.encoder import trace_encoder
from exportkit.tracing.program import Trace


def trace_head(encoder: Encoder, spec: DecoderSpec) -> Trace:
    return trace_encoder(encoder, spec)
