"""recorded_steps.json: a few steps with eager's results, which any language can replay with no source model."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from exportkit.errors import InputError, brief

RECORDING = "recorded_steps.json"
RECORDING_VERSION, VERSION_WITH_ENCODER = 1, 2  # a reader of the first would pass a graph whose encoder is wrong

Rows = list[list[int]]


@dataclass(frozen=True)
class Expected:
    """Some of eager's logits: logits[row, token, ids] is `logits`."""

    row: int
    token: int
    ids: list[int]
    logits: list[float]


@dataclass(frozen=True)
class RecordedStep:
    name: str
    input_ids: Rows
    attention_mask: Rows
    position_ids: Rows
    scale: float  # the largest magnitude among all of eager's logits, of which an error is a share
    expected: list[Expected]


@dataclass(frozen=True)
class RecordedScenario:
    """It starts from the empty state, and each step gets the states that the one before it returned."""

    name: str
    steps: list[RecordedStep]
    tolerance: float = 0.0  # takes the place of the graph's bound if it is wider: room for its own rounding
    junk: bool | None = None  # it starts with NaN, and not with zeros, in the states that are bounded


@dataclass(frozen=True)
class RecordedState:
    past: str
    present: str
    dtype: str
    empty_shape: list[int]  # after the batch
    bounded: bool | None = None  # a buffer of a fixed size, whose unused slots are never read


@dataclass(frozen=True)
class RecordedInput:
    """Its values are in row-major order. Without `runs`, value number i is sin(i) / 4."""

    name: str
    dtype: str
    shape: list[int]
    runs: list[tuple[int, int]] | None = None  # each a value and how often it stands. After the last, they start again


@dataclass(frozen=True)
class ExpectedOutput:
    """Some of eager's values: the flattened output has `values` at `indices`."""

    name: str
    shape: list[int]
    scale: float  # the largest magnitude among all of them, of which an error is a share
    indices: list[int]
    values: list[float]


@dataclass(frozen=True)
class RecordedCall:
    name: str
    inputs: list[RecordedInput]
    expected: list[ExpectedOutput]
    tolerance: float = 0.0  # as a scenario's


@dataclass(frozen=True)
class RecordedEncoder:
    """A graph without a state: the encoder before a decoder, or all of a classifier or an embedder."""

    file: str
    calls: list[RecordedCall]


@dataclass(frozen=True)
class Bounds:
    """On the error. A GPU's arithmetic is allowed to be less exact."""

    cpu: float
    gpu: float


@dataclass(frozen=True)
class RecordedGraph:
    file: str
    dtype: str  # by which transformers.js asks for it
    tolerance: Bounds
    states: list[RecordedState]
    scenarios: list[RecordedScenario]  # none if there is no decoder
    encoder: RecordedEncoder | None = None
    max_length: int | None = None  # of a static cache: zeros make each mask as long, and past_length is an input too
    # The rest is for a decoder after an encoder, whose scenarios run it alone.
    lookup: str | None = None  # the graph that makes its inputs_embeds of input_ids
    further_inputs: list[RecordedInput] | None = None  # of one row, and all are alike. A size of -1 is the new tokens'
    position_axes: int | None = None  # position_ids stands so many times, on a first axis

    @property
    def calls(self) -> list[RecordedCall]:
        return self.encoder.calls if self.encoder else []


@dataclass(frozen=True)
class Recording:
    format_version: int
    graphs: list[RecordedGraph]

    @classmethod
    def of(cls, graphs: list[RecordedGraph]) -> Recording:
        return cls(VERSION_WITH_ENCODER if any(each.encoder for each in graphs) else RECORDING_VERSION, graphs)

    def write(self, folder: Path) -> None:
        (folder / RECORDING).write_bytes(TypeAdapter(Recording).dump_json(self, exclude_none=True) + b"\n")


def read_recording(folder: Path, file: str) -> RecordedGraph | None:
    """The steps for one graph. None if the export was not checked, or is older than recordings."""
    path = folder / RECORDING
    if not path.is_file():
        return None
    try:
        recording = TypeAdapter(Recording).validate_python(json.loads(path.read_bytes()))
        graph = next((each for each in recording.graphs if each.file == file), None)
        if recording.format_version != Recording.of(recording.graphs).format_version or (
            graph and not _compares_something(graph)
        ):
            raise ValueError("it is not as exportkit writes it")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({brief(error)}). Copy the folder again, or export again.") from error
    return graph


def _call_compares_something(call: RecordedCall) -> bool:
    return (
        bool(call.expected)
        and 0 <= call.tolerance < 1
        and all(0 < each.scale < math.inf and 0 < len(each.indices) == len(each.values) for each in call.expected)
    )


def _compares_something(graph: RecordedGraph) -> bool:
    """At every step, and with bounds that a wrong result can exceed."""
    steps = [step for scenario in graph.scenarios for step in scenario.steps]
    samples = [each for step in steps for each in step.expected]
    return (
        (bool(graph.scenarios) or (graph.encoder is not None and graph.encoder.file == graph.file))
        and (graph.encoder is None or (bool(graph.calls) and all(map(_call_compares_something, graph.calls))))
        and all(scenario.steps for scenario in graph.scenarios)
        and all(step.expected and 0 < step.scale < float("inf") for step in steps)
        and all(1 < len(each.ids) == len(each.logits) for each in samples)
        and all(0 < bound < 1 for bound in (graph.tolerance.cpu, graph.tolerance.gpu))
        and all(0 <= scenario.tolerance < 1 for scenario in graph.scenarios)
    )
