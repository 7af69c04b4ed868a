"""recorded_steps.json: a few steps with eager's results, which any language can replay with no source model."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from exportkit.errors import InputError, brief

RECORDING = "recorded_steps.json"
RECORDING_VERSION = 1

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


@dataclass(frozen=True)
class RecordedState:
    past: str
    present: str
    dtype: str
    empty_shape: list[int]  # after the batch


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
    scenarios: list[RecordedScenario]


@dataclass(frozen=True)
class Recording:
    format_version: int
    graphs: list[RecordedGraph]

    def write(self, folder: Path) -> None:
        (folder / RECORDING).write_bytes(TypeAdapter(Recording).dump_json(self) + b"\n")


def read_recording(folder: Path, file: str) -> RecordedGraph | None:
    """The steps for one graph. None if the export was not checked, or is older than recordings."""
    path = folder / RECORDING
    if not path.is_file():
        return None
    try:
        recording = TypeAdapter(Recording).validate_python(json.loads(path.read_bytes()))
        graph = next((each for each in recording.graphs if each.file == file), None)
        if recording.format_version != RECORDING_VERSION or (graph and not _compares_something(graph)):
            raise ValueError("it is not as exportkit writes it")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({brief(error)}). Copy the folder again, or export again.") from error
    return graph


def _compares_something(graph: RecordedGraph) -> bool:
    """At every step, and with bounds that a wrong result can exceed."""
    steps = [step for scenario in graph.scenarios for step in scenario.steps]
    samples = [each for step in steps for each in step.expected]
    return (
        bool(graph.scenarios)
        and all(scenario.steps for scenario in graph.scenarios)
        and all(step.expected and 0 < step.scale < float("inf") for step in steps)
        and all(1 < len(each.ids) == len(each.logits) for each in samples)
        and all(0 < bound < 1 for bound in (graph.tolerance.cpu, graph.tolerance.gpu))
        and all(0 <= scenario.tolerance < 1 for scenario in graph.scenarios)
    )
