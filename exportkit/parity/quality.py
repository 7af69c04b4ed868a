"""KL divergence and top-1 agreement with the eager model, on real text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from exportkit import progress
from exportkit.contract.report import Quality
from exportkit.contract.spec import DecoderSpec
from exportkit.parity.eager import EagerRunner
from exportkit.runtime.runner import Feed, Runner, Tensor

ANSWER = 16  # greedy tokens after a prompt
_AT_ONCE = 16  # tokens


@dataclass(frozen=True)
class Expected:
    """Eager's predictions over a text and its own greedy answer to it."""

    text: str
    ids: Tensor  # [1, prompt + answer]
    logits: Tensor  # [prompt + answer - 1, vocab], or [prompt, vocab] with no answer
    prompt: int


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]  # a long text's logits are too large to copy


def _logits(runner: Runner, ids: Tensor, at_once: int) -> Tensor:
    """[length, vocab], with the tokens after the first `at_once` fed one by one."""
    feed, past, start, logits = Feed.of(ids, torch.ones_like(ids)), None, 0, []
    for end in range(1 if runner.last_only else at_once, ids.shape[1] + 1):
        output = runner.run(feed.part(start, end), past)
        logits.append(output.logits[0].float())
        past, start = output.memory, end
    return _joined(logits)


def refusal(spec: DecoderSpec, prompt: int, answer: int, last_only: bool) -> str | None:
    """Why the graph would raise on one of the calls that score a text of these lengths, if it would."""
    first = 1 if last_only else prompt
    calls = [(first, first), *((1, total) for total in range(first + 1, prompt + answer))]
    return next(filter(None, (spec.refusal(1, new, total) for new, total in calls)), None)


def expect(eager: EagerRunner, text: str, ids: Tensor, answer: int) -> Expected:
    prompt, past, logits = ids.shape[1], None, []
    eager.restart()
    for turn in range(max(answer, 1)):
        output = eager.run(Feed.of(ids[:, -1:] if turn else ids, torch.ones_like(ids)), past)
        logits.append(output.logits[0])
        ids, past = torch.cat([ids, output.logits[:, -1:].argmax(-1)], dim=1), output.memory
    return Expected(text, ids[:, :-1], _joined(logits), prompt)


def _divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    p, q = ours.log_softmax(-1), theirs.log_softmax(-1)
    return torch.where(p.exp() > 0, p.exp() * (p - q), 0).sum(-1)


def _mean(kl: Tensor) -> float:
    return max(float(kl.mean()), 0.0)


def agreement(
    text: str, ours: Tensor, theirs: Tensor, answer_from: int | None = None, kinds: Sequence[str] = ()
) -> Quality:
    """Of eager's logits and a graph's. From `answer_from` on, they are over eager's greedy answer.

    `kinds` name the text's equal parts.
    """
    kl = torch.cat(list(map(_divergence, ours.split(_AT_ONCE), theirs.split(_AT_ONCE))))
    by_kind = dict(zip(kinds, map(_mean, kl.tensor_split(len(kinds) or 1)), strict=False))
    agrees = ours.argmax(-1) == theirs.argmax(-1)
    changed = [] if answer_from is None else (~agrees[answer_from:]).nonzero()[:, 0].tolist()
    return Quality(text, len(ours), _mean(kl), float(agrees.float().mean()), next(iter(changed), None), by_kind)


def score(runner: Runner, expected: Expected, kinds: Sequence[str] = ()) -> Quality:
    theirs, ours = _logits(runner, expected.ids, expected.prompt), expected.logits
    return agreement(expected.text, ours, theirs, expected.prompt - 1 if len(ours) > expected.prompt else None, kinds)


def measure(
    open_eager: Callable[[], EagerRunner],
    open_graph: Callable[[], Runner],
    texts: list[tuple[str, Tensor, int]],
    message: str,
    kinds: Sequence[str] = (),
) -> list[Quality]:
    """`texts` are each a label, token ids, and how many greedy tokens to add."""
    eager = open_eager()
    tasks = [partial(expect, text=text, ids=ids, answer=answer) for text, ids, answer in texts]
    expected = eager.play(f"{message}: the eager model", tasks, [max(answer, 1) for _, _, answer in texts])
    eager.close()
    graph = open_graph()
    calls = (each.ids.shape[1] - (0 if graph.last_only else each.prompt - 1) for each in expected)
    with progress.long_step(f"{message}: the graph", sum(calls)):
        return [score(graph, each, kinds) for each in expected]
