"""Keep a few of the scenarios that a check has passed, with eager's logits, for `exportkit verify` to replay.

A replay runs the graph as it ships. The check has shown that its logic is right, so what a replay on this CPU still
differs by is rounding: above all, of a quantized graph's activations to 8 bits. Another device rounds in its own way,
so each scenario's bound leaves room for a few times that. One in which rounding could hide any fault is left out.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from exportkit import progress
from exportkit.contract.manifest import Manifest
from exportkit.contract.recording import (
    Bounds,
    Expected,
    RecordedCall,
    RecordedEncoder,
    RecordedGraph,
    RecordedScenario,
    RecordedState,
    RecordedStep,
)
from exportkit.contract.report import ScenarioResult
from exportkit.contract.signature import DECODER, EMBED_TOKENS, INPUT_IDS, encoder_component
from exportkit.errors import ExportError
from exportkit.loading.sizes import Sizes
from exportkit.parity.compare import FORBIDDEN, TOLERANCE, watched
from exportkit.parity.recorded_calls import further_input, recorded_calls, short
from exportkit.parity.scenarios import AFTER_PADDING, CACHE_FULL, CACHE_JUNK, CACHE_WRAP, Scenario, Step
from exportkit.parity.sessions import for_checking
from exportkit.runtime.replay import Graphs, replay
from exportkit.runtime.runner import Output, Tensor
from exportkit.runtime.verify import open_steps
from exportkit.system.lockstep import in_lockstep
from exportkit.tasks.part import Encoder

_SCENARIOS = (
    *("decode", "long-prompt", "left-pad-row0", "right-pad-row1", "second-turn", "second-turn-padded"),
    "sliding-window-prompt",
)
_MOST_STEPS = 4
_MOST_TOKENS = 160  # of one scenario, which a browser's slowest path has to run
_SAMPLED_TOKENS = 12  # of one row in one step. A kernel's fault may move some tokens ten times as far as others
_LIKELIEST, _SPREAD = 4, 8  # logits of a token: the largest, and others from all over the vocabulary
_ON_GPU = {
    "fp32": 1e-2,  # CUDA multiplies in TF32, with 10 bits, and WGSL's sine and cosine may be off by 2**-11
    "fp16": 5e-2,  # WebGPU sums its products in fp16 too
}
_ROOM = 3  # times this CPU's rounding
_MOST_ROUNDING = 0.15

_Replayed = TypeVar("_Replayed", RecordedScenario, RecordedCall)


def _ids(logits: Tensor) -> list[int]:
    likeliest = logits.topk(min(_LIKELIEST, len(logits))).indices
    spread = torch.linspace(0, len(logits) - 1, _SPREAD).long()
    return [index for index in dict.fromkeys([*likeliest.tolist(), *spread.tolist()]) if logits[index] > FORBIDDEN]


def _samples(step: Step, logits: Tensor, last_only: bool) -> Iterator[Expected]:
    """Tokens from each row's first to its last. `logits` holds a row for each watched token."""
    places = watched(step.feed).nonzero().tolist()
    for row in range(len(step.feed.mask)):
        own = [index for index, place in enumerate(places) if place[0] == row]
        spread = torch.linspace(own[0], own[-1], _SAMPLED_TOKENS).round().long().unique().tolist()
        for index in own[-1:] if last_only else spread:
            ids = _ids(logits[index])
            token = 0 if last_only else places[index][1]
            yield Expected(row, token, ids, [short(each) for each in logits[index, ids].tolist()])


def _recorded(step: Step, output: Output, last_only: bool) -> RecordedStep:
    feed, scale = step.feed, float(output.logits[output.logits > FORBIDDEN].abs().max())
    expected = list(_samples(step, output.logits, last_only))
    return RecordedStep(
        step.name, feed.tokens.tolist(), feed.mask.tolist(), feed.positions.tolist(), short(scale) or 1.0, expected
    )


def _with_room(recorded: Sequence[_Replayed], errors: Mapping[str, float]) -> list[_Replayed]:
    """Those that have an error on this CPU, each with its bound."""
    kept = [each for each in recorded if each.name in errors]
    usual = statistics.median_high([errors[each.name] for each in kept] or [0.0])  # one that does better was lucky
    return [replace(each, tolerance=float(f"{_ROOM * max(errors[each.name], usual):.2g}")) for each in kept]


def _replayed(graphs: Graphs, graph: RecordedGraph, together: bool) -> list[ScenarioResult]:
    """A graph that runs a stretch at a time is opened anew for each step, and scenarios can share that."""
    if not together:
        return replay(graphs, graph, _MOST_ROUNDING)
    parts = [replace(graph, scenarios=[each], encoder=None) for each in graph.scenarios]
    parts.append(replace(graph, scenarios=[]))
    results = in_lockstep([partial(replay, graphs, part, _MOST_ROUNDING) for part in parts])
    return [result for each in results for result in each]


class Recorder:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._scenarios: list[RecordedScenario] = []
        self._calls: list[RecordedCall] = []
        self._too_long: list[str] = []  # scenarios of a bounded cache

    def offer_encoder(self, encoder: Encoder) -> None:
        """Of the eager model that the graph is compared with."""
        self._calls = recorded_calls(encoder, self._manifest.spec)

    def offer(self, scenario: Scenario, outputs: Sequence[Output]) -> None:
        """A scenario that has passed, with eager's slimmed outputs."""
        is_short = scenario.name in _SCENARIOS and scenario.steps[-1].feed.mask.numel() <= _MOST_TOKENS
        is_of_bounds = scenario.name in (CACHE_FULL, CACHE_JUNK) or scenario.name.startswith(CACHE_WRAP)
        if scenario.name.endswith(AFTER_PADDING):
            is_of_bounds = True
        elif scenario.tiled or not (is_short or is_of_bounds):
            self._too_long += [scenario.name] if is_of_bounds else []
            return
        options, steps = self._manifest.options, scenario.steps if is_of_bounds else scenario.steps[:_MOST_STEPS]
        steps = tuple(itertools.takewhile(lambda step: step.order is None, steps))  # a replay reorders no rows
        if options.runs_on.appends_by_row and any(step.feed.past and min(step.feed.kept.shape) > 1 for step in steps):
            return
        pairs = zip(steps, outputs, strict=False)
        recorded = [_recorded(step, output, options.logits == "last") for step, output in pairs]
        self._scenarios.append(RecordedScenario(scenario.name, recorded, junk=scenario.junk or None))

    def _graph(self) -> RecordedGraph:
        manifest, options, spec = self._manifest, self._manifest.options, self._manifest.spec
        states = [
            RecordedState(
                slot.past, slot.present, slot.dtype, list(slot.layout.sized(1, 0)[1:]), bool(slot.capacity) or None
            )
            for slot in spec.slots
        ]
        bounds = Bounds(TOLERANCE[options.dtype].limit, _ON_GPU[options.dtype])
        graph = RecordedGraph(manifest.file(DECODER), options.variant or "fp32", bounds, states, self._scenarios)
        if spec.encoder is None:
            return replace(graph, max_length=options.max_length)
        return replace(
            graph,
            encoder=RecordedEncoder(manifest.file(encoder_component(spec.encoder)), self._calls),
            lookup=manifest.file(EMBED_TOKENS) if options.inputs_embeds else None,
            further_inputs=[further_input(port) for port in spec.extra_inputs if port.name != INPUT_IDS] or None,
            position_axes=spec.position_axes or None,
        )

    def finished(self, folder: Path, sizes: Sizes, notes: list[str]) -> RecordedGraph | None:
        """Replay the steps on the CPU, to find their bounds. `notes` learns of those that are left out."""
        manifest, options, graph = self._manifest, self._manifest.options, self._graph()
        with progress.long_step("Recording steps for `verify`", _MOST_STEPS):
            results = _replayed(open_steps(folder, manifest, for_checking(sizes))[0], graph, sizes.is_large)
        for result in results:
            if result.status == "failed" and (result.reason or not options.quantize):
                raise ExportError(
                    f"The graph passed the check, but not the replay of {result.name} ({result.explanation}). "
                    "This is a fault in exportkit: please report it, and try --target portable meanwhile."
                )
        errors = {result.name: result.error or 0.0 for result in results if result.status == "passed"}
        if noisy := [result.name for result in results if result.name not in errors]:
            notes.append(f"Not recorded for `verify`, as rounded activations could hide a fault: {', '.join(noisy)}.")
        if self._too_long:
            notes.append(f"Not recorded for `verify`, as they start from a tiled past: {', '.join(self._too_long)}.")
        scenarios = _with_room(self._scenarios, errors)
        encoder = graph.encoder and replace(graph.encoder, calls=_with_room(self._calls, errors))
        if (options.generates and not scenarios) or (encoder and not encoder.calls):  # half a replay would mislead
            return None
        return replace(graph, scenarios=scenarios, encoder=encoder)
