"""Time an export's `generate` and the eager model's, in turns."""

from __future__ import annotations

import copy
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers

from exportkit import progress
from exportkit.contract.manifest import Manifest
from exportkit.contract.options import as_path
from exportkit.errors import InputError
from exportkit.loading.source import open_source
from exportkit.runtime.model import ExportedModel
from exportkit.system.threads import torch_threads

_QUESTION = 8  # tokens after the reused part of a prompt
_PLAIN = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "eos_token_id": None, "stop_strings": None}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    rounds: int
    threads: int | None = None


class Speed(NamedTuple):
    first: float  # seconds to the first token
    rate: float  # tokens a second after it


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    exported: Speed
    eager: Speed
    reused: float | None  # seconds to the first token, with all but the prompt's end already cached


class _Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[1]  # the prompt itself


def timed(
    model: transformers.GenerationMixin, ids: torch.Tensor, new_tokens: int, prefix: transformers.Cache | None = None
) -> Speed:
    """One greedy `generate`. Copying the `prefix` cache counts towards the first token."""
    clock = _Clock()
    cache = {} if prefix is None else {"past_key_values": copy.deepcopy(prefix)}
    model.generate(
        ids, attention_mask=torch.ones_like(ids), streamer=clock, max_new_tokens=new_tokens, **_PLAIN, **cache
    )
    start, first, last = clock.times[0], clock.times[1], clock.times[-1]
    return Speed(first - start, (len(clock.times) - 2) / max(last - first, 1e-9))


def eager_beside(folder: str, model: str | None, trust_remote_code: bool) -> transformers.PreTrainedModel:
    """The model that was exported, with the attention that transformers would pick for speed."""
    origin = Manifest.read(as_path(folder)).origin
    if model is None and origin.source is None:
        raise InputError(f"{folder} does not say which model it came from. Name it with --model.")
    how: dict[str, Any] = {} if model else origin.arguments
    eager = open_source(model or str(origin.source), trust_remote_code=trust_remote_code, **how).merged()
    with suppress(ValueError, AttributeError):
        eager.set_attn_implementation("sdpa")
    return eager


def compare(exported: ExportedModel, eager: transformers.PreTrainedModel, work: Workload) -> Comparison:
    if (limit := exported._manifest.spec.limit) and work.prompt_tokens + work.new_tokens > limit:
        raise InputError(f"This model can represent {limit} tokens. Lower --prompt-tokens or --new-tokens.")
    count = min(eager.get_input_embeddings().weight.shape[0], 1000)
    ids = torch.randint(count, (1, work.prompt_tokens), generator=torch.Generator().manual_seed(0))
    prefix = exported(ids[:, :-_QUESTION]).cache if work.prompt_tokens > _QUESTION else None
    ours, theirs, reused = [], [], []
    for turn in range(work.rounds + 1):
        progress.step(f"Round {turn} of {work.rounds}" if turn else "Warming up")
        new_tokens = work.new_tokens if turn else 2
        ours.append(timed(exported, ids, new_tokens))
        reused += [] if prefix is None else [timed(exported, ids, 1, prefix).first]
        with torch_threads(work.threads):
            theirs.append(timed(eager, ids, new_tokens))
    medians = [Speed(*map(statistics.median, zip(*turns[1:], strict=True))) for turns in (ours, theirs)]
    return Comparison(work, medians[0], medians[1], statistics.median(reused[1:]) if reused else None)
