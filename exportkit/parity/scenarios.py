"""What the check feeds a model: seeded steps that any runner can play."""

from __future__ import annotations

import fnmatch
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from exportkit.contract.options import CheckOptions
from exportkit.contract.spec import COMPRESSION, SCAN_CHUNK, DecoderSpec
from exportkit.contract.state import Window
from exportkit.errors import InputError
from exportkit.parity.reach import QUICK_REACH, longest, out_of_reach
from exportkit.runtime.runner import Feed, Tensor

SKIPPED = "skipped on request"
CACHE_WRAP, CACHE_FULL, CACHE_JUNK = "cache-wrap", "cache-full", "cache-junk"
AFTER_PADDING = "-after-padding"

_FAR = 2048  # tokens, which every model is taken to
_FAR_PADDED = 640  # in each of two rows
_NEAR = 80  # the short scenarios come about this far
_APPEND = 4  # new tokens at once, onto a tiled past
_SMALL_CHUNK = 3
_BOUNDED_REACH = 1536  # the longest prefill up to the end of a bounded cache. Only a real one can be recorded
_LONGEST_RECORDED = 2**15  # columns of a mask
_CHUNKED = ("left-pad-row1", "right-pad-row1", "second-turn-padded")

# A step is each row's mask over its new tokens, or the order into which the rows are put before the next one.
Plan = Sequence[Sequence[str] | tuple[int, ...]]


def _decode(count: int, batch: int = 1) -> list[list[str]]:
    return [["1"] * batch] * count


_PLANS: dict[str, Plan] = {
    "empty-past": [["111111"]],
    "one-token": _decode(3),
    "decode": [["11111"], *_decode(20)],
    "long-prompt": [["1" * 70], *_decode(1)],
    # From 32 new tokens on, WebGPU takes another attention kernel.
    "left-pad-row0": [["0" * 24 + "1" * 12, "1" * 36], *_decode(2, 2)],
    "left-pad-row1": [["1111111", "0000111"], *_decode(2, 2)],
    "right-pad-row0": [["1110000", "1111111"], *_decode(2, 2)],
    "right-pad-row1": [["1111111", "1110000"], *_decode(2, 2)],
    "second-turn": [["11111"], *_decode(2), ["111"]],
    "second-turn-batch": [["11111"] * 2, *_decode(1, 2), ["111"] * 2],
    "second-turn-padded": [["00111", "11111"], *_decode(1, 2), ["1111", "0011"]],
    "reorder": [["1111"] * 3, (2, 0, 0), *_decode(1, 3)],
}


@dataclass(frozen=True)
class Step:
    name: str
    feed: Feed
    order: Tensor | None = None  # of the cache's rows, before this step


@dataclass(frozen=True)
class Scenario:
    name: str
    steps: tuple[Step, ...]
    why_not_run: str = ""  # why it can't be run
    tiled: Step | None = None  # a prefill before the steps that nobody runs: both sides get a tiled cache in its place
    amplify: bool = True  # the values of that cache
    chunk: int | None = None  # tokens in a step of our own graphs, in place of the many that `load` takes
    junk: bool = False  # fills the unused slots of a bounded cache
    overflows: bool = False  # the steps fill a static cache, and the graph must refuse one more token


def _steps(plan: Plan, spec: DecoderSpec, seed: int) -> Iterator[Step]:
    generator = torch.Generator().manual_seed(seed)
    mask, order, index = torch.zeros(len(plan[0]), 0, dtype=torch.long), None, 0
    for rows in plan:
        if isinstance(rows, tuple):
            order = torch.tensor(rows)
            mask = mask[order]
            continue
        new = torch.tensor([[int(digit) for digit in row] for row in rows])
        ids = torch.randint(min(spec.token_count, spec.vocab_size), new.shape, generator=generator)
        kind = "prefill" if index == 0 else "decode" if new.shape[1] == 1 else "append"
        mask = torch.cat([mask, new], dim=1)
        yield Step(f"step {index} ({kind})", Feed.of(ids, mask), order)
        order, index = None, index + 1


def _from_prompt(ids: Tensor) -> Iterator[Step]:
    """All but the last two tokens at once, then those one by one."""
    prompt = Feed.of(ids, torch.ones_like(ids))
    ends = range(max(ids.shape[1] - 2, 1), ids.shape[1] + 1)
    for index, end in enumerate(ends):
        yield Step(f"step {index} ({'decode' if index else 'prefill'})", prompt.part(end - 1 if index else 0, end))


def _refusal(spec: DecoderSpec, feeds: Sequence[Feed]) -> str:
    """Why the graph does not take one of these calls."""
    for feed in feeds:
        (batch, total), new = feed.mask.shape, feed.tokens.shape[1]
        if spec.limit and total > spec.limit:
            return f"the {'static cache' if spec.is_static else 'model'} holds only {spec.limit} tokens"
        if spec.counts_tokens and not feed.mask.all():
            return "this decoder takes no mask, and `load` refuses padding in its prompt"
        if reason := spec.refusal(batch, new, total):
            return f"the graph does not take its sizes. {reason}"
    return ""


@dataclass(frozen=True)
class _Planner:
    spec: DecoderSpec
    options: CheckOptions
    draw: int

    def made(self, name: str, plan: Plan, tiled: bool = False) -> Scenario:
        steps = tuple(_steps(plan, self.spec, zlib.crc32(f"{name} {self.options.seed} {self.draw}".encode())))
        played = steps[1:] if tiled else steps
        why_not_run = _refusal(self.spec, [step.feed for step in played])
        # Another draw follows one that amplified rounding, and large values may have been the cause.
        return Scenario(name, played, why_not_run, steps[0] if tiled else None, amplify=not self.draw)

    def short(self) -> Iterator[Scenario]:
        for name, plan in _PLANS.items():
            scenario = self.made(name, plan)
            parts = (
                step.feed.part(start, start + _SMALL_CHUNK)
                for step in scenario.steps
                for start in range(0, step.feed.tokens.shape[1], _SMALL_CHUNK)
            )
            is_chunked = name in _CHUNKED and not _refusal(self.spec, list(parts))
            yield replace(scenario, chunk=_SMALL_CHUNK) if is_chunked else scenario

    def distant(self, name: str, batch: int, length: int, plan: Callable[[bool], Plan]) -> Iterator[Scenario]:
        """With a tiled past. --thorough gives the name to a real prefill, and keeps the tiled one, which is sharper."""
        names = {name: False, f"{name}-tiled": True} if self.options.thorough else {name: True}
        for each, tiled in names.items():
            why_not_run = out_of_reach(self.spec, batch, length, tiled)
            yield Scenario(each, (), why_not_run) if why_not_run else self.made(each, plan(tiled), tiled)

    def crossings(self, name: str, size: int) -> Iterator[Scenario]:
        """Decoding across a threshold, and one call that crosses it."""
        room = longest(self.spec, 1, 1, size + 80) - size
        if room < _APPEND:
            return  # no sequence can cross it

        def decoding(tiled: bool) -> Plan:
            if tiled:
                return [["1" * (size - 1)], *_decode(2), ["1" * min(_APPEND, room - 1)]]
            return [["1" * max(size - 2, 1)], *_decode(4), ["1" * min(size + 2, 70, room - 3)], *_decode(1)]

        def at_once(tiled: bool) -> Plan:
            return [["1" * (size - 2)], ["1" * 5]] if tiled else [["1" * (size + 3)], *_decode(1)]

        by_past = name != SCAN_CHUNK  # which counts the tokens of one call, so no past leads up to it
        for each, plan in ((name, decoding), (f"{name}-prompt", at_once)):
            if size <= QUICK_REACH:
                real = self.made(each, plan(False))
                yield self.made(each, plan(True), tiled=True) if real.why_not_run and size > _NEAR and by_past else real
            elif by_past:
                yield from self.distant(each, 1, size, plan)
            else:
                why_not_run = (
                    "" if self.options.thorough else f"it needs a prefill of {size:,} tokens; --thorough runs it"
                )
                why_not_run = out_of_reach(self.spec, 1, size, tiled=False) or why_not_run
                yield Scenario(each, (), why_not_run) if why_not_run else self.made(each, plan(False))

    def uneven_groups(self, name: str, size: int) -> Scenario:
        """Rows that complete their groups in different steps, with padding inside a group."""
        prompts = ["00" + "1" * (2 * size - 2), "1" * (2 * size - 1) + "0"]
        return self.made(
            f"{name}-padded", [prompts, *_decode(2, 2), ["1" * (size + 1), "0" + "1" * size], *_decode(1, 2)]
        )

    def _up_to(self, name: str, batch: int, length: int, plan: Plan) -> Iterator[Scenario]:
        """`plan` starts with a prefill of about `length` tokens, which is a real one where that is cheap."""
        if batch * length <= _BOUNDED_REACH and not out_of_reach(self.spec, batch, length, tiled=False):
            real = self.made(name, plan)
            yield self.made(name, plan, tiled=True) if real.why_not_run and length > _NEAR else real
        else:
            yield from self.distant(name, batch, length, lambda _: plan)

    def _after_padding(self, name: str, length: int) -> Iterator[Scenario]:
        """Decoding up to a length that no prefill reaches. The past is padding, so a replay can start from zeros."""
        if _BOUNDED_REACH < length <= _LONGEST_RECORDED and self.spec.is_plain:
            why_not_run = out_of_reach(self.spec, 1, length, tiled=True)
            name, plan = f"{name}{AFTER_PADDING}", [["0" * (length - _APPEND - 2)], ["1" * _APPEND], *_decode(2)]
            yield Scenario(name, (), why_not_run) if why_not_run else self.made(name, plan, tiled=True)

    def wrapping(self, name: str, layout: Window) -> Iterator[Scenario]:
        """A window's buffer overflows: by one token, within a call, and in rows of which one is padded."""
        full, stride = layout.capacity, layout.stride
        again = stride + 2  # tokens that take it past its next overflow
        yield from self._up_to(name, 1, full, [["1" * (full - 1)], *_decode(3), ["1" * again], *_decode(1)])
        yield from self._after_padding(name, full + 2)
        prompts = [("1" * (full // 2)).rjust(full - 1, "0"), "1" * (full - 1)]
        padded: Plan = [prompts, ["111", "011"], (1, 0), *_decode(2, 2)]
        yield from self._up_to(f"{name}-padded", 2, full, padded)
        if 2 * full <= QUICK_REACH or self.options.thorough:  # a call that is longer than the buffer, onto a past
            why_not_run = out_of_reach(self.spec, 1, 2 * full, tiled=False)
            longer = [["111"], ["1" * (full + again)], *_decode(1)]
            yield Scenario(f"{name}-prompt", (), why_not_run) if why_not_run else self.made(f"{name}-prompt", longer)

    def bounded(self) -> Iterator[Scenario]:
        """What only a bounded cache can get wrong."""
        spec = self.spec
        windows = {slot.window: slot.layout for slot in spec.slots if isinstance(slot.layout, Window)}
        for size, layout in windows.items():
            yield from self.wrapping(f"{CACHE_WRAP}-{size}" if len(windows) > 1 else CACHE_WRAP, layout)
        if spec.is_static and (full := spec.max_length):
            decoding = [["1" * (full - 2)], *_decode(2)]
            yield from (replace(each, overflows=True) for each in self._up_to(CACHE_FULL, 1, full, decoding))
            yield from self._after_padding(CACHE_FULL, full)
            name, appending = f"{CACHE_FULL}-append", [["1" * (full - _APPEND)], ["1" * _APPEND]]
            yield from (
                self.distant(name, 1, full, lambda _: appending) if full > _NEAR else [self.made(name, appending)]
            )
        if spec.bounded:
            yield replace(self.made(CACHE_JUNK, [["0111", "1111"], *_decode(4, 2)]), junk=True)

    def far(self, most: int) -> Iterator[Scenario]:
        """Masks and hooks can change at lengths that no config names."""
        total = longest(self.spec, 1, _APPEND, most)
        if total > _NEAR:
            alone = [["1" * (total - _APPEND - 1)], *_decode(1), ["1" * _APPEND]]
            yield from self.distant("far", 1, total, lambda _: alone)
        total = longest(self.spec, 2, 1, min(most, _FAR_PADDED))
        if total > _NEAR:
            padded = [[("1" * (total // 2)).rjust(total - 1, "0"), "1" * (total - 1)], *_decode(1, 2)]
            yield from self.distant("left-pad-far", 2, total, lambda _: padded)

    def far_prompt(self, most: int) -> Iterator[Scenario]:
        """A model's own code may take another path for a prompt than onto a past, and a tiled past never takes it."""
        lengths = range(min(most, self.spec.limit or most), _NEAR, -1)
        if length := next((each for each in lengths if not self.spec.refusal(1, each, each)), None):
            why_not_run = out_of_reach(self.spec, 1, length, tiled=False)
            yield Scenario("far-prompt", (), why_not_run) if why_not_run else self.made("far-prompt", [["1" * length]])


def scenarios_for(
    spec: DecoderSpec,
    options: CheckOptions,
    prompts: Sequence[Tensor] = (),
    draw: int = 0,
    foreign: bool = False,
    has_own_code: bool = False,
    others: Sequence[str] = (),
) -> list[Scenario]:
    """A `foreign` graph's tables may end at the positions that the config states, so `far` stays within them.

    `others` name the scenarios that are played elsewhere, and which the options may choose too.
    """
    planner = _Planner(spec, options, draw)
    scenarios = list(planner.short())
    for name, size in spec.thresholds.items():
        scenarios += planner.crossings(name, size)
        if name.startswith(COMPRESSION) and size <= QUICK_REACH:
            scenarios.append(planner.uneven_groups(name, size))
    scenarios += planner.bounded()
    farthest = min(_FAR, spec.context_length or _FAR) if foreign else _FAR
    scenarios += planner.far(farthest)
    if has_own_code:
        scenarios += planner.far_prompt(min(farthest, QUICK_REACH))
    for number, ids in enumerate(prompts, 1):
        steps = tuple(_from_prompt(ids))
        scenarios.append(Scenario(f"prompt-{number}", steps, _refusal(spec, [step.feed for step in steps])))
    wanted = chosen([*(each.name for each in scenarios), *others], options)
    return [
        each if wanted[each.name] else Scenario(each.name, (), SKIPPED) for each in scenarios if each.name in wanted
    ]


def selected(names: Sequence[str], options: CheckOptions) -> dict[str, bool]:
    """The names that a report lists, and whether each is to be run."""
    only = {name for pattern in options.only or ("*",) for name in fnmatch.filter(names, pattern)}
    skipped = {name for pattern in options.skip for name in fnmatch.filter(names, pattern)}
    return {name: name not in skipped for name in names if name in only}


def chosen(names: Sequence[str], options: CheckOptions) -> dict[str, bool]:
    """The same, for all of a model's scenarios, among which each pattern must match one."""
    for pattern in (*options.only, *options.skip):
        if not fnmatch.filter(names, pattern):
            raise InputError(f"No scenario matches {pattern!r}. This model has: {', '.join(names)}.")
    if not any((wanted := selected(names, options)).values()):
        raise InputError("--scenario and --skip leave no scenario to run. Loosen one of them.")
    return wanted
