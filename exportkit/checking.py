"""Put a check together: the reference from a source, the subject from a path, and blame where it fails."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from exportkit import progress
from exportkit.errors import ExportkitError, InputError
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import load_tokenizer
from exportkit.manifest import Manifest
from exportkit.options import CheckOptions, GraphOptions
from exportkit.parity.blame import blame_stages
from exportkit.parity.check import Subject, run_scenarios
from exportkit.parity.compare import TOLERANCE
from exportkit.parity.quality import ANSWER, measure
from exportkit.parity.scenarios import Scenario, scenarios_for
from exportkit.probe import Probe, probe
from exportkit.report import Report
from exportkit.runtime.eager import EagerRunner
from exportkit.runtime.edits import exact_activations, expose_sums
from exportkit.runtime.folder import open_folder
from exportkit.runtime.runner import Runner, Tensor
from exportkit.runtime.session import for_checking
from exportkit.spec import DecoderSpec


def _tokenized(source: Source, folder: Path, prompts: tuple[str, ...]) -> list[Tensor]:
    if not prompts:
        return []
    tokenizer = load_tokenizer(source.tokenizer_folder, source.trust_remote_code) or load_tokenizer(
        folder, source.trust_remote_code
    )
    if tokenizer is None:
        raise InputError(f"--prompts needs a tokenizer, and {source.name} has none. Save one in the model's folder.")
    found = [tokenizer(prompt, return_tensors="pt")["input_ids"] for prompt in prompts]
    if not all(ids.numel() for ids in found):
        raise InputError("One of the prompts has no tokens. Remove it.")
    return found


def _require_same_shape(exported: DecoderSpec, model: DecoderSpec, name: str) -> None:
    def outline(spec: DecoderSpec) -> list[str]:
        states = [f"{slot.past} of shape {list(slot.shape)}".replace("None", "length") for slot in spec.slots]
        return [f"a vocabulary of {spec.vocab_size}", f"width {spec.embedding_size}", f"{len(states)} states", *states]

    for ours, theirs in zip(outline(exported), outline(model), strict=False):
        if ours != theirs:
            raise InputError(f"The graph has {ours}, and {name} has {theirs}. Pass the model that was exported.")


class Checker:
    """Checks one graph against one source. The eager model is loaded for each of its turns, and probed once."""

    def __init__(self, source: Source, path: Path, options: CheckOptions) -> None:
        self._source, self._path, self._options = source, path, options
        self._prompts = _tokenized(source, path if path.is_dir() else path.parent, options.prompts)
        self._found: Probe | None = None
        self._manifest: Manifest | None = None

    @property
    def _probed(self) -> Probe:
        self._found = self._found or probe(self._source.skeleton().model)
        return self._found

    def _eager(self, model: object = None) -> EagerRunner:
        model = model or self._source.eager()
        self._found = self._found or probe(model)  # type: ignore[arg-type]
        return EagerRunner(model, self._found, bool(self._manifest and self._manifest.options.hidden_states))

    def _plan(self, spec: DecoderSpec, draw: int) -> list[Scenario]:
        if self._manifest:
            _require_same_shape(self._manifest.spec, spec, self._source.name)
            spec = self._manifest.spec
        for number, ids in enumerate(self._prompts, 1):
            if spec.limit and ids.shape[1] + ANSWER > spec.limit:
                raise InputError(
                    f"Prompt {number} has {ids.shape[1]} tokens, too many for this model's {spec.limit}. Shorten it."
                )
        return scenarios_for(spec, self._options, self._prompts, draw)

    def _report(self, subject: Subject, reference: Callable[[], EagerRunner], deployed: Callable[[], Runner]) -> Report:
        report = Report(str(self._path), self._source.name, *subject.tolerance)
        report.scenarios = run_scenarios(reference, subject, self._plan)
        if self._probed.cache_failure:
            report.notes.append(
                f"The unpatched model can't use a cache ({self._probed.cache_failure}), so the reference is its pass "
                "without one, and only logits are compared."
            )
        ran = {result.name for result in report.scenarios if result.steps}
        texts = [
            (text, ids, ANSWER)
            for number, (text, ids) in enumerate(zip(self._options.prompts, self._prompts, strict=True), 1)
            if f"prompt-{number}" in ran
        ]
        if texts:
            progress.step("Comparing predictions on the prompts")
            report.prompts = measure(self._eager, deployed, texts)
        return report

    def of_export(self, manifest: Manifest, *, fresh: bool) -> Report:
        """`fresh` says that the folder was just built from this source."""
        report = self._compared(manifest)
        if report.failures:
            with tempfile.TemporaryDirectory() as scratch:
                if fresh or not self._cleared_by_rebuilding(report, manifest.options, Path(scratch)):
                    from exportkit.stages import earlier_stages

                    stages = earlier_stages(self._source, manifest.options, Path(scratch))
                    blame_stages(report.failures, self._eager, self._plan, *stages)
        return report

    def _cleared_by_rebuilding(self, report: Report, options: GraphOptions, folder: Path) -> bool:
        """Whether a new export passes where the saved one fails. No stage of exporting is then at fault."""
        from exportkit.building import build

        progress.step("Trying a new export of the same model")
        failed = replace(self._options, only=tuple(each.name for each in report.failures), skip=())
        try:
            again = Checker(self._source, folder, failed)._compared(build(self._source, options, folder))
        except ExportkitError:
            return False
        if again.passed:
            report.notes.append(
                f"A new export of {self._source.name} passes, so this folder was made from other weights, or by other "
                "library versions. Pass the model that was exported, or export again."
            )
            for failure in report.failures:
                failure.stage = "saved files"
        return again.passed

    def _compared(self, manifest: Manifest) -> Report:
        self._manifest, options = manifest, manifest.options
        opened = partial(open_folder, self._path, manifest, for_checking(self._source.parameter_count))
        exact = [exact_activations] if options.quantize else []
        inside = partial(opened, *exact, expose_sums) if options.format == "onnx" else None
        subject = Subject(partial(opened, *exact), TOLERANCE[options.dtype], inside, manifest)
        report = self._report(subject, self._dequantized if options.quantize else self._eager, opened)
        if options.target == "web":
            report.notes.append("Several new tokens onto a filled cache ran a row at a time, as the web target needs.")
        if options.quantize:
            self._add_quality(report, opened)
        return report

    def _dequantized(self) -> EagerRunner:
        """The eager model with the graph's rounded weights, so that any difference left is one of logic."""
        from exportkit.quantize.readback import install_weights

        assert self._manifest
        model = self._source.whole()
        self._found = self._found or probe(model)
        _require_same_shape(self._manifest.spec, self._found.spec, self._source.name)
        install_weights(model, self._path, self._manifest)
        return self._eager(model)

    def _add_quality(self, report: Report, deployed: Callable[[], Runner]) -> None:
        from exportkit.quantize.text import held_out

        assert self._manifest
        report.max_kl = self._manifest.options.max_kl
        report.notes.append("The scenarios compare with eager on the same rounded weights; the KL, with the original.")
        if not report.failures:
            progress.step("Measuring the quality")
            tokenizer = load_tokenizer(self._path, self._source.trust_remote_code)
            (report.quality,) = measure(self._eager, deployed, [(*held_out(tokenizer, self._manifest.spec), 0)])

    def of_other_graph(self) -> Report:
        from exportkit.runtime.foreign import ForeignGraphs

        graphs = ForeignGraphs(self._path)
        spec = self._probed.spec
        graphs.require_fit(spec, self._source.name)
        opened = partial(graphs.open, spec, for_checking(self._source.parameter_count))
        return self._report(
            Subject(opened, TOLERANCE[graphs.precision], partial(opened, expose_sums)), self._eager, opened
        )
