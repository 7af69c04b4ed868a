"""One call of a loaded export, as steps of its graph."""

from __future__ import annotations

import itertools

import torch

from exportkit.manifest import Manifest
from exportkit.runtime.cache import ExportedCache
from exportkit.runtime.runner import Feed, Runner, Tensor
from exportkit.spec import ROPE_SWITCH

CHUNK = 512  # tokens of a long prompt in one step


def _cuts(runner: Runner, manifest: Manifest, feed: Feed, keep: int, chunk: int) -> list[int]:
    length = feed.tokens.shape[1]
    whole = feed.passes(manifest.spec.thresholds.get(ROPE_SWITCH))  # frequencies follow a call's last token
    whole = whole or not manifest.spec.splits_calls
    cuts = {0, length, *(() if whole else range(0, length, chunk))}
    if runner.last_only:  # such a graph gives several tokens' logits only one at a time
        cuts |= set(range(max(length - keep + 1, 1), length))
    return sorted(cuts)


def run_in_chunks(
    runner: Runner, manifest: Manifest, feed: Feed, cache: ExportedCache, shared: bool, keep: int, chunk: int = CHUNK
) -> tuple[Tensor, Tensor | None]:
    """The logits of the last `keep` tokens, or of all if that is 0, and the hidden state where the graph has it."""
    total = feed.mask.shape[1]
    if feed.tokens.shape[1] == 1:
        output = cache.advance(runner, feed, shared, total)
        return output.logits, output.hidden
    logits: list[Tensor] = []
    hidden: list[Tensor] = []
    for start, end in itertools.pairwise(_cuts(runner, manifest, feed, keep, chunk)):
        part = feed.part(start, end)
        output = cache.advance(runner, part, shared, total)
        if runner.last_only and logits and keep <= 1:
            logits = [torch.where(part.kept.any(1)[:, None, None], output.logits, logits[0])]
        else:
            logits.append(output.logits[:, -keep:].clone() if 0 < keep < end - start else output.logits)
        hidden += [] if output.hidden is None else [output.hidden]
    joined = logits[0] if len(logits) == 1 else torch.cat(logits, dim=1)
    return joined[:, -keep:], torch.cat(hidden, dim=1) if hidden else None
