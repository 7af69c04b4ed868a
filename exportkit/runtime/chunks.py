"""One call of a loaded export, as steps of its graph."""

from __future__ import annotations

import itertools

import torch

from exportkit.contract.manifest import Manifest
from exportkit.contract.spec import ROPE_SWITCH, DecoderSpec
from exportkit.errors import InputError
from exportkit.runtime.cache import ExportedCache
from exportkit.runtime.chunk_size import CHUNK, chunk_for_last_logits
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.runner import Feed, Runner, Tensor


def _why_whole(spec: DecoderSpec, feed: Feed, reached: int | None = None) -> str | None:
    """Why pieces of a call would not give what the call gives. Each piece has a position of at least `reached`."""
    if not spec.splits_calls:
        return "this model's code depends on the size of a call"
    if any(
        feed.by_token[port.name].ne(port.fill or 0).any() for port in spec.token_types if port.name in feed.by_token
    ):
        return "a picture's tokens may attend to later ones"
    switch = spec.thresholds.get(ROPE_SWITCH)
    if switch is None or not feed.passes(switch) or reached == int(feed.positions.max()):
        return None
    if spec.refill_at and reached is not None and reached >= switch:  # LongRoPE has one set of long frequencies
        return None
    return f"past {switch} tokens, this model's RoPE frequencies follow the last position of a call"


def _why_padding_keeps_whole(spec: DecoderSpec, feed: Feed) -> str | None:
    if spec.sees_later_padding and (feed.mask[:, :-1].bool() & ~feed.mask[:, 1:].bool()).any():
        return "this model's result for a token depends on the padding after it"
    return None


def _cuts(runner: Runner, manifest: Manifest, feed: Feed, keep: int, chunk: int) -> list[int]:
    spec, (batch, length) = manifest.spec, feed.positions.shape
    if keep:
        chunk = chunk_for_last_logits(manifest, batch, chunk)
    by_padding = _why_padding_keeps_whole(spec, feed)
    # After an encoder a prompt is short, and its experts may have room for only so many of a call's tokens.
    cuts = {0, length, *(() if spec.read_only or by_padding or _why_whole(spec, feed) else range(0, length, chunk))}
    if runner.last_only and keep > 1:  # such a graph gives several tokens' logits only one at a time
        first = max(length - keep + 1, 1)
        if reason := by_padding or _why_whole(spec, feed, int(feed.positions[:, first - 1 :].amax(0).min())):
            raise InputError(
                f"A graph with --logits last gives several tokens' logits only one step at a time, and {reason}. "
                "Ask for the last token's alone, or export with --logits all."
            )
        cuts |= set(range(first, length))
    if isinstance(runner, OnnxRunner) and runner.needs_rows_apart(feed):
        if reason := _why_whole(spec, feed, int(feed.positions.amax(1).min())):
            raise InputError(
                f"A {manifest.options.target} graph takes several tokens onto a cache only one row at a time, "
                f"and {reason}. Pass the whole sequence without a cache, or export with another --target."
            )
    return sorted(cuts)


def run_in_chunks(
    runner: Runner, manifest: Manifest, feed: Feed, cache: ExportedCache, shared: bool, keep: int, chunk: int = CHUNK
) -> tuple[Tensor, Tensor | None]:
    """The logits of the last `keep` tokens, or of all if that is 0, and the hidden state where the graph has it."""
    length, total = feed.tokens.shape[1], feed.mask.shape[1]
    if length == 1:
        output = cache.advance(runner, feed, shared, total)
        return output.logits, output.hidden
    logits: list[Tensor] = []
    hidden: list[Tensor] = []
    for start, end in itertools.pairwise(_cuts(runner, manifest, feed, keep, chunk)):
        part = feed.part(start, end)
        output = cache.advance(runner, part, shared, total)
        wanted = end - max(start, length - keep if keep else 0)  # how many of this step's tokens
        if runner.last_only and logits and keep <= 1:
            logits = [torch.where(part.kept.any(1)[:, None, None], output.logits, logits[0])]
        elif runner.last_only or wanted == end - start:
            logits.append(output.logits)
        elif wanted > 0:
            logits.append(output.logits[:, -wanted:].clone())
        hidden += [] if output.hidden is None else [output.hidden]
        del output  # or its logits would last through the next step
    joined = logits[0] if len(logits) == 1 else torch.cat(logits, dim=1)
    return joined[:, -keep:], torch.cat(hidden, dim=1) if hidden else None
