"""Give a verdict on an exported folder from its recorded steps alone. Only a .pt2 program needs torch for it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnxruntime import InferenceSession

from exportkit.contract.manifest import Manifest
from exportkit.contract.recording import RECORDING, RecordedGraph, read_recording
from exportkit.contract.report import Report
from exportkit.contract.signature import DECODER, INPUT_IDS, INPUTS_EMBEDS, encoder_component
from exportkit.errors import InputError, ParityError
from exportkit.runtime.device import DeviceSession, Held
from exportkit.runtime.graph_file import GraphEdit, exact_activations
from exportkit.runtime.providers import nodes_on_cpu
from exportkit.runtime.replay import Graphs, RunStep, replay, replay_overflow
from exportkit.runtime.session import SessionSettings, open_session, open_sessions, require_onnxruntime

_NO_RECORDING = (
    f"has no recorded steps for this graph in {RECORDING}: it was exported with --no-check, or by an older exportkit, "
    "or its summary says why"
)


class Sessions(NamedTuple):
    """Those of its graphs that a folder has."""

    decoder: InferenceSession | None
    embedder: InferenceSession | None
    encoder: InferenceSession | None = None

    @classmethod
    def open(cls, folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit) -> Sessions:
        require_onnxruntime(manifest.graph.min_onnxruntime)
        spec, generates = manifest.spec.encoder, manifest.options.generates
        encoder = open_session(folder / manifest.file(encoder_component(spec)), settings, *edits) if spec else None
        decoder, embedder = open_sessions(folder, manifest, settings, *edits) if generates else (None, None)
        return cls(decoder, embedder, encoder)

    def graphs(self, manifest: Manifest) -> Graphs:
        decoder = _onnx_steps(manifest, self.decoder, self.embedder) if self.decoder else None
        return Graphs(decoder, DeviceSession(self.encoder, ()).run if self.encoder else None)

    def fallbacks(self, settings: SessionSettings) -> dict[str, list[str]]:
        nodes: dict[str, list[str]] = {}
        for session in filter(None, (self.decoder, self.encoder)):
            for kind, names in nodes_on_cpu(session, settings.names).items():
                nodes.setdefault(kind, []).extend(names)
        return nodes


def _onnx_steps(manifest: Manifest, decoder: InferenceSession, embedder: InferenceSession | None) -> RunStep:
    device = DeviceSession(decoder, {slot.present for slot in manifest.spec.slots})
    names = manifest.components[DECODER].input_names

    def run(given: Mapping[str, Held]) -> Mapping[str, Held]:
        inputs = dict(given)
        if embedder:
            (inputs[INPUTS_EMBEDS],) = embedder.run(None, {INPUT_IDS: inputs[INPUT_IDS]})
        return device.run({name: inputs[name] for name in names})

    return run


def _pt2_steps(folder: Path, manifest: Manifest, settings: SessionSettings) -> RunStep:
    import torch

    from exportkit.runtime.flat import open_programs
    from exportkit.system.modes import plain_torch

    (decoder, lookup), signature = open_programs(folder, manifest, settings), manifest.components[DECODER]

    @plain_torch()
    @torch.no_grad()
    def run(given: Mapping[str, Held]) -> Mapping[str, Held]:
        inputs = {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in given.items()}
        if lookup:
            inputs[INPUTS_EMBEDS] = lookup(inputs[INPUT_IDS])
        results = decoder(*(inputs[name] for name in signature.input_names))
        return {name: tensor.numpy() for name, tensor in zip(signature.output_names, results, strict=True)}

    return run


def open_steps(folder: Path, manifest: Manifest, settings: SessionSettings) -> tuple[Graphs, dict[str, list[str]]]:
    """A way to run the graphs as they ship, and the nodes that fall back to the CPU."""
    if manifest.options.format == "pt2":
        return Graphs(_pt2_steps(folder, manifest, settings)), {}
    sessions = Sessions.open(folder, manifest, settings)
    return sessions.graphs(manifest), sessions.fallbacks(settings)


def _recorded(folder: Path, manifest: Manifest) -> RecordedGraph | None:
    graph = read_recording(folder, manifest.file(DECODER))
    has = graph and (bool(graph.scenarios), bool(graph.encoder))
    if has and has != (manifest.options.generates, bool(manifest.spec.encoder)):
        raise InputError(f"{folder / RECORDING} is that of another export. Copy the folder again, or export again.")
    return graph


def _replayed(folder: Path, manifest: Manifest, graph: RecordedGraph, run: Graphs, settings: SessionSettings) -> Report:
    bound = graph.tolerance.cpu if settings.is_cpu else graph.tolerance.gpu
    report = Report(str(folder), "its recorded steps", bound, bound, replay(run, graph, bound))
    if graph.max_length and run.decoder:
        report.scenarios.append(replay_overflow(run.decoder, graph, graph.max_length))
    report.providers, report.variant = settings.names, manifest.options.variant
    if (widest := max([each.tolerance for each in graph.scenarios] + [each.tolerance for each in graph.calls])) > bound:
        report.notes.append(f"The graph's own rounding gives some scenarios a wider bound, up to {widest}.")
        if manifest.options.quantize and report.passed and not settings.is_cpu:  # a kernel's fault can hide in those
            exact = Sessions.open(folder, manifest, settings, exact_activations).graphs(manifest)
            results = replay(exact, graph, bound, widened=False)
            report.scenarios += [replace(each, name=f"{each.name}-exact") for each in results]
            report.notes.append("Those that end in -exact round no activations, and keep the tolerance.")
    return report


def verify_folder(folder: Path, manifest: Manifest, settings: SessionSettings) -> Report:
    graph = _recorded(folder, manifest)
    if graph is None:
        raise InputError(f"{folder} {_NO_RECORDING}. Export it again, or run `exportkit check --provider`.")
    run, fallbacks = open_steps(folder, manifest, settings)
    report = _replayed(folder, manifest, graph, run, settings)
    report.fallbacks = fallbacks
    if graph.scenarios:
        report.notes.append("Only some logits are compared, after each token's mean difference is taken off.")
    if graph.encoder:
        apart = ", and the decoder runs apart from it" if graph.scenarios else ""
        report.notes.append(f"Only some of the results of {Path(graph.encoder.file).name} are compared{apart}.")
    if manifest.options.dtype != "fp32" or (manifest.options.quantize and settings.is_cpu):
        report.notes.append(
            "This graph's own rounding can hide a small fault. `exportkit check --provider` is stricter, and so is the "
            "replay of an fp32 export."
        )
    return report


def require_verified(
    folder: Path,
    manifest: Manifest,
    settings: SessionSettings,
    decoder: InferenceSession | None,
    embedder: InferenceSession | None,
    encoder: InferenceSession | None = None,
) -> None:
    """For `load`, on the sessions that it has opened."""
    where, graph = " and ".join(settings.names), _recorded(folder, manifest)
    if graph is None:
        warnings.warn(f"Nothing shows that the graph is right on {where}. {folder} {_NO_RECORDING}.", stacklevel=4)
        return
    report = _replayed(folder, manifest, graph, Sessions(decoder, embedder, encoder).graphs(manifest), settings)
    if not report.passed:
        first = report.failures[0]
        raise ParityError(
            f"On {where}, {folder} does not give its recorded results. {first.name}: {first.explanation}. "
            "Use another provider or --target, or load it at your own risk with --no-verify (verify=False).",
            report,
        )
