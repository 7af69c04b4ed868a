"""From a source to an unchecked folder: probe, trace, lower, write."""

from __future__ import annotations

from pathlib import Path

from exportkit import compat, progress
from exportkit.cache.probe import Probe, probe
from exportkit.loading.source import Source
from exportkit.lowering.graph import Graph
from exportkit.lowering.pipeline import STORAGE, STRUCTURE, run_passes
from exportkit.lowering.translate import translate
from exportkit.manifest import FORMAT_VERSION, Digest, GraphFacts, Manifest
from exportkit.options import GraphOptions
from exportkit.resources import require_disk
from exportkit.spec import DecoderSpec
from exportkit.tracing.program import trace_for_onnx, trace_in_full
from exportkit.tracing.pt2 import save_pt2
from exportkit.writing.configs import write_configs, write_genai_config, write_tokenizer
from exportkit.writing.onnx_files import write_onnx

_BYTES_PER_PARAMETER = {"fp32": 4, "fp16": 2, "int8": 2.4, "int4": 2.8}  # quantizing needs scratch space too
_OTHER_FILES = 2**20


def _lowered(source: Source, options: GraphOptions) -> tuple[Graph, Probe]:
    progress.step("Probing the model")
    skeleton = source.skeleton()
    found = probe(skeleton.model)
    progress.step("Tracing")
    trace = trace_for_onnx(skeleton.model, found, options)
    progress.step("Lowering to ONNX")
    graph = translate(trace, skeleton, options)
    run_passes(graph, STRUCTURE[options.target])
    return graph, found


def _build_onnx(source: Source, options: GraphOptions, folder: Path, squeeze: int) -> tuple[DecoderSpec, GraphFacts]:
    graph, _ = _lowered(source, options)
    run_passes(graph, STORAGE)
    progress.step("Writing the weights")
    write_onnx(graph, folder)
    return graph.spec, graph.facts


def _build_pt2(source: Source, options: GraphOptions, folder: Path) -> tuple[DecoderSpec, GraphFacts]:
    progress.step("Tracing")
    model = source.whole()
    trace = trace_in_full(model, probe(model), options)
    progress.step("Writing the program")
    save_pt2(trace, model.get_input_embeddings() if options.inputs_embeds else None, folder)
    return trace.spec, GraphFacts()


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def build(source: Source, options: GraphOptions, folder: Path) -> Manifest:
    """Fill an empty folder."""
    size = source.parameter_count * _BYTES_PER_PARAMETER[options.quantize or options.dtype]
    require_disk(folder, int(size) + _OTHER_FILES)
    write_tokenizer(source, folder)
    write_configs(source, options, folder)
    others = _files(folder)
    spec, facts = (
        _build_pt2(source, options, folder) if options.format == "pt2" else _build_onnx(source, options, folder, 0)
    )
    facts.notes[:0] = source.notes
    digests = {name: Digest.of(folder / name) for name in _files(folder) if name not in others}
    write_genai_config(source, options, spec, facts, folder)
    others = [name for name in _files(folder) if name not in digests]
    manifest = Manifest(FORMAT_VERSION, source.origin, options, spec, facts, compat.versions(), digests, others)
    manifest.write(folder)
    return manifest
