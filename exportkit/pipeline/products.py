"""What each stage of an export makes. Any of them can be run, which is how blame tries a stage alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import transformers

from exportkit import progress
from exportkit.compat.transformers import versions
from exportkit.contract.manifest import FORMAT_VERSION, GraphFacts, Manifest
from exportkit.contract.options import GraphOptions
from exportkit.contract.spec import DecoderSpec
from exportkit.loading.fingerprints import fingerprints, read_in_part
from exportkit.loading.source import Source
from exportkit.loading.weights import Skeleton, Storage, Weight
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.order import run_passes, storage_passes
from exportkit.lowering.rules import Pass
from exportkit.parity.sessions import for_checking
from exportkit.precision.carrier import Carrier, dequantizing_all
from exportkit.precision.nbits import store_in_blocks
from exportkit.precision.products import respell_products
from exportkit.runtime.flat import FlatRunner
from exportkit.runtime.folder import open_folder
from exportkit.runtime.runner import Runner
from exportkit.tasks.flat import FlatDecoder
from exportkit.tasks.part import Encoder
from exportkit.tasks.probe import Probe
from exportkit.tracing.program import Trace
from exportkit.tracing.pt2 import deployable, save_pt2
from exportkit.writing.onnx_files import write_onnx


@dataclass(frozen=True)
class Job:
    """One export, into a folder that starts empty."""

    source: Source
    options: GraphOptions
    folder: Path

    def manifest(self, spec: DecoderSpec, facts: GraphFacts) -> Manifest:
        """Without its lists of files and weights."""
        return Manifest(FORMAT_VERSION, self.source.origin, self.options, spec, facts, versions(), {}, [])


def _embedding(job: Job, skeleton: Skeleton) -> torch.nn.Module | None:
    model: transformers.PreTrainedModel = skeleton.model
    return model.get_input_embeddings() if job.options.inputs_embeds else None


@dataclass(frozen=True)
class Probed:
    skeleton: Skeleton
    probe: Probe
    encoder: Encoder | None = None

    def runner(self, job: Job) -> Runner:
        """The model under the patches. The skeleton must hold its weights."""
        module = FlatDecoder._shaped(self.skeleton.model, job.options, self.probe)
        return FlatRunner(module, self.probe.spec, job.options, _embedding(job, self.skeleton))


@dataclass(frozen=True)
class Traced:
    """Only a trace for the pt2 format can be run or written."""

    skeleton: Skeleton
    trace: Trace
    encoder: Trace | None = None  # before the decoder

    def runner(self, job: Job) -> Runner:
        return FlatRunner(deployable(self.trace).module(), self.trace.spec, job.options, _embedding(job, self.skeleton))

    def write(self, job: Job) -> Manifest:
        progress.step("Writing the program")
        save_pt2(self.trace, _embedding(job, self.skeleton), job.folder)
        manifest = job.manifest(self.trace.spec, GraphFacts(notes=list(self.trace.notes)))
        if job.source.quantized:
            manifest.graph.notes.append(dequantizing_all(job.options, "a .pt2 program has no kernel for them"))
        manifest.weights = fingerprints(self.skeleton, read_in_part(self.skeleton))
        return manifest


@dataclass
class Lowered:
    """An ONNX graph. Its weights' storage is open until `store`."""

    traced: Traced
    graph: Graph
    used: set[Weight]  # those that the model's own operators read
    encoder: Graph | None = None  # before the decoder
    is_stored: bool = False

    @property
    def graphs(self) -> list[Graph]:
        return [self.graph, self.encoder] if self.encoder else [self.graph]

    def respell(self) -> None:
        """So that every plain product with a weight can get another storage."""
        for graph in self.graphs:
            run_passes(graph, [respell_products])

    def carry(self, job: Job) -> list[Pass]:
        """The passes that keep a quantized checkpoint's codes, in fp16 products where the storage so far is fp16."""
        if not job.source.quantized:
            return []
        self.respell()
        in_half = {weight for weight, storage in self.graph.storage.items() if storage is Storage.FP16}
        carrier = Carrier(self.graphs, self.traced.skeleton, job.source)
        carrier.apply_to(self.graphs)
        return [partial(store_in_blocks, calibration=None, in_half=in_half, carried=carrier.carried)]

    def store(self, job: Job, precision: Sequence[Pass] | None = None) -> None:
        """Write the graph's files, unless that is done. Without the passes of a `precision`, nothing is rounded."""
        if not self.is_stored:
            precision = self.carry(job) if precision is None else precision
            for graph in self.graphs:
                run_passes(graph, storage_passes(precision))
            write_onnx(self.graphs, job.folder)
            if self.encoder:
                self.graph.spec = replace(self.graph.spec, encoder=self.encoder.spec.encoder)
                self.graph.facts.include(self.encoder.facts)
            if any(each.bits == 2 for each in self.graph.facts.quantized.values()):
                self.graph.facts.min_onnxruntime = job.options.runs_on.newest_need
            self.is_stored = True

    def runner(self, job: Job) -> Runner:
        self.store(job)
        manifest = job.manifest(self.graph.spec, self.graph.facts)
        return open_folder(job.folder, manifest, for_checking(job.source.sizes))

    def write(self, job: Job) -> Manifest:
        """With the fingerprints of the weights whose change the scenarios could miss."""
        self.store(job)
        manifest, skeleton = job.manifest(self.graph.spec, self.graph.facts), self.traced.skeleton
        manifest.graph.own_text = job.options.rounds_weights and job.source.own_text is not None
        if job.options.rounds_weights or manifest.graph.quantized:
            manifest.weights = fingerprints(skeleton, self.used)
        else:
            manifest.weights = fingerprints(skeleton, self.used & read_in_part(skeleton))
        return manifest


Product = Probed | Traced | Lowered
