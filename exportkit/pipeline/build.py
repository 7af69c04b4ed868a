"""From a source to an unchecked folder: probe, trace, lower, write."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from exportkit import progress
from exportkit.compat.transformers import versions
from exportkit.contract.manifest import FORMAT_VERSION, Digest, Fingerprint, GraphFacts, Manifest
from exportkit.contract.options import GraphOptions
from exportkit.contract.report import Report
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import ParityError, some
from exportkit.loading.fingerprints import fingerprints, read_in_part
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import load_tokenizer
from exportkit.loading.weights import Skeleton
from exportkit.lowering.emitter import Value
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.attention_inputs import feed_attention_packed
from exportkit.lowering.passes.order import STRUCTURE, Pass, run_passes
from exportkit.lowering.passes.packing import pack_projections
from exportkit.lowering.passes.storage import store_weights
from exportkit.lowering.translate import translate
from exportkit.parity.compare import TOLERANCE
from exportkit.parity.quality import Expected, score
from exportkit.parity.sessions import for_checking
from exportkit.precision import half
from exportkit.precision.allocation import FULL, Allocation
from exportkit.precision.calibrate import Calibration
from exportkit.precision.nbits import store_in_blocks
from exportkit.precision.products import respell_products
from exportkit.precision.streaming import Streaming, Tensor
from exportkit.precision.tables import compressible, incompressible, weights_of
from exportkit.runtime.folder import open_folder
from exportkit.system.resources import require_disk
from exportkit.tasks import texts
from exportkit.tasks.probe import probe
from exportkit.tracing.program import trace_for_onnx, trace_in_full
from exportkit.tracing.pt2 import save_pt2
from exportkit.writing.configs import write_configs, write_genai_config, write_tokenizer
from exportkit.writing.onnx_files import write_onnx

_BYTES_PER_PARAMETER = {"fp32": 4, "fp16": 2, "int8": 1.2, "int4": 1.8}  # int4 needs scratch space too
_OTHER_FILES = 2**20
_MARGIN = 0.9  # each attempt at a KL budget aims this far below it
_UNSEEN = "calibration saw no product with it"


def _note_kept(graph: Graph, weights: list[Value], storage: str, reason: str) -> None:
    if weights:
        names = some(str(weight.name) for weight in weights)
        graph.facts.notes.append(f"Kept {storage}, because {reason}: {names}.")


def _note_incompressible(graph: Graph) -> None:
    _note_kept(graph, incompressible(graph), "in fp32", "the model uses it other than in a plain product or lookup")


class _OnnxBuilder:
    """Traces once. Each call of `lowered` gives a fresh graph, whose storage is still open."""

    def __init__(self, source: Source, options: GraphOptions, folder: Path) -> None:
        self._source, self._options, self._folder = source, options, folder
        progress.step("Probing the model")
        self._skeleton = source.skeleton()
        found = probe(self._skeleton.model)
        progress.step("Tracing")
        self._trace = trace_for_onnx(self._skeleton.model, found, options)
        self._used: list[Tensor] = []  # the model's weights that the graph reads

    def fingerprints(self) -> dict[str, Fingerprint]:
        """Of the weights whose change the scenarios could miss."""
        if not self._options.rounds_weights:
            used = {id(weight) for weight in self._used}
            return fingerprints(
                self._skeleton, (each for each in read_in_part(self._skeleton.model) if id(each) in used)
            )
        progress.step("Taking the weights' fingerprints")
        return fingerprints(self._skeleton, self._used)

    def build(self) -> Graph:
        graph = self._lowered()
        if not self._options.rounds_weights:
            return self._written(graph, ())
        tokenizer = load_tokenizer(self._folder, self._source.trust_remote_code)
        if self._options.quantize:
            with tempfile.TemporaryDirectory(dir=self._folder.parent) as scratch:
                return self._quantized(graph, tokenizer, Calibration(self._skeleton, Path(scratch)))
        progress.step("Measuring the range of the activations")
        ranges = half.measure_ranges(self._skeleton, texts.calibration(tokenizer, graph.spec))
        half.choose_half(graph, ranges)
        _note_incompressible(graph)
        unseen = [
            each for each in compressible(graph) if not each.meta["is_table"] and id(each.meta["tensor"]) not in ranges
        ]
        _note_kept(graph, unseen, "in fp32", _UNSEEN)
        return self._written(graph, [partial(half.halve, ranges=ranges)])

    def _lowered(self) -> Graph:
        progress.step("Lowering to ONNX")
        graph = translate(self._trace, self._skeleton, self._options)
        graph.tidy()
        self._used = [weight.meta["tensor"] for weight in weights_of(graph)]
        run_passes(graph, STRUCTURE[self._options.target])
        if self._options.rounds_weights:
            run_passes(graph, [respell_products])
        return graph

    def _written(self, graph: Graph, precision: Sequence[Pass]) -> Graph:
        run_passes(graph, (pack_projections, feed_attention_packed, *precision, store_weights))
        progress.step("Writing the weights")
        write_onnx(graph, self._folder)
        return graph

    def _allocation(self, graph: Graph, tokenizer: object, calibration: Calibration) -> Allocation:
        weights = {id(weight.meta["tensor"]): weight for weight in compressible(graph)}
        four = {key for key, weight in weights.items() if not weight.meta["is_table"]}
        four = four if self._options.quantize == "int4" else set()
        if four or self._options.max_kl:
            calibration.run(texts.calibration(tokenizer, graph.spec), set(weights), four)
        costs = calibration.costs
        sizes = {key: weight.meta["tensor"].numel() for key, weight in weights.items()}
        allocation = Allocation({key: min(costs.get(key, [8])) for key in weights}, sizes, costs)
        allocation.raise_most_sensitive()
        return allocation

    def _quantized(self, graph: Graph, tokenizer: object, calibration: Calibration) -> Graph:
        allocation, budget = self._allocation(graph, tokenizer, calibration), self._options.max_kl
        expected = None
        while True:
            for weight in compressible(graph):
                weight.meta["storage"] = allocation.bits[id(weight.meta["tensor"])]
            _note_incompressible(graph)
            if self._options.quantize == "int4" or budget:
                products = (each for each in compressible(graph) if not each.meta["is_table"])
                unseen = [each for each in products if id(each.meta["tensor"]) not in allocation.costs]
                _note_kept(graph, unseen, "in 8 bits", _UNSEEN)
            self._written(graph, [partial(store_in_blocks, calibration=calibration)])
            shares = [f"{allocation.share(bits):.0%} in {bits} bits" for bits in (4, 8, FULL) if allocation.share(bits)]
            graph.facts.notes.append(f"Of the matrices' weights: {', '.join(shares)}.")
            if budget is None:
                return graph
            if expected is None:
                label, ids = texts.held_out(tokenizer, graph.spec, self._options.logits == "last")
                logits = Streaming(self._skeleton).run(ids)["logits"][0]
                expected = Expected(label, ids, logits.log_softmax(-1), ids.shape[1])
            manifest = _manifest(self._source, self._options, graph.spec, graph.facts)
            quality = score(open_folder(self._folder, manifest, for_checking(self._source.parameter_count)), expected)
            progress.step(f"KL {quality.kl:.4g} with {', '.join(shares)}")
            if quality.kl <= budget:
                return graph
            if not allocation.lower_kl(_MARGIN * budget / quality.kl):
                raise ParityError(
                    f"The KL is still {quality.kl:.3g} with {', '.join(shares)}, over the budget of {budget}. "
                    "Nothing was published. Raise --max-kl, or drop --quantize.",
                    Report("", self._source.name, *TOLERANCE["fp32"], quality=quality, max_kl=budget),
                )
            graph = self._lowered()


def _build_pt2(source: Source, options: GraphOptions, folder: Path) -> Manifest:
    progress.step("Tracing")
    model = source.whole()
    trace = trace_in_full(model, probe(model), options)
    progress.step("Writing the program")
    save_pt2(trace, model.get_input_embeddings() if options.inputs_embeds else None, folder)
    manifest = _manifest(source, options, trace.spec, GraphFacts())
    manifest.weights = fingerprints(Skeleton(model), read_in_part(model))
    return manifest


def _manifest(source: Source, options: GraphOptions, spec: DecoderSpec, facts: GraphFacts) -> Manifest:
    return Manifest(FORMAT_VERSION, source.origin, options, spec, facts, versions(), {}, [])


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def build(source: Source, options: GraphOptions, folder: Path) -> Manifest:
    """Fill an empty folder."""
    size = source.parameter_count * _BYTES_PER_PARAMETER[options.quantize or options.dtype]
    require_disk(folder, int(size) + _OTHER_FILES)
    write_tokenizer(source, folder)
    write_configs(source, options, folder)
    before = _files(folder)
    if options.format == "pt2":
        manifest = _build_pt2(source, options, folder)
    else:
        builder = _OnnxBuilder(source, options, folder)
        graph = builder.build()
        manifest = _manifest(source, options, graph.spec, graph.facts)
        manifest.weights = builder.fingerprints()
    manifest.graph.notes[:0] = [*source.notes, *(guard.note for guard in manifest.spec.guards)]
    manifest.graph_files = {name: Digest.of(folder / name) for name in _files(folder) if name not in before}
    write_genai_config(source, manifest, folder)
    manifest.other_files = [name for name in _files(folder) if name not in manifest.graph_files]
    manifest.write(folder)
    return manifest
