"""Put a check together: the reference from a source, the subject from a path."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from exportkit import progress
from exportkit.contract.manifest import MANIFEST, Manifest, QuantizedMatrix
from exportkit.contract.options import CheckOptions, Prompt
from exportkit.contract.report import CPU, QUALITY, Report, ScenarioResult
from exportkit.contract.signature import DECODER
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError, brief
from exportkit.loading.chat import Encoded, encode
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import Tokenizer, load_tokenizer
from exportkit.parity.compare import TOLERANCE, Tolerance
from exportkit.parity.eager import EagerRunner
from exportkit.parity.heads.quality import measure_head
from exportkit.parity.heads.turns import HeadCheck
from exportkit.parity.original import Original, require_same_shape
from exportkit.parity.quality import ANSWER, measure, refusal
from exportkit.parity.recorder import Recorder
from exportkit.parity.scenarios import SKIPPED, Scenario, scenarios_for, selected
from exportkit.parity.sessions import expose_sums, for_checking
from exportkit.parity.turns import Subject, run_scenarios
from exportkit.parity.weights.findings import Findings
from exportkit.parity.whole.scenarios import WholeScenario, whole_scenarios
from exportkit.parity.whole.turns import WholeCheck
from exportkit.parity.whole_quality import WholeQuality
from exportkit.runtime.folder import open_folder
from exportkit.runtime.graph_file import exact_activations
from exportkit.runtime.providers import Provider, nodes_on_cpu
from exportkit.runtime.runner import Runner
from exportkit.runtime.whole import open_whole
from exportkit.system.spill import spilling
from exportkit.tasks.heads import HeadSource
from exportkit.tasks.samples import Row
from exportkit.tasks.whole import WholeSource

if TYPE_CHECKING:
    from exportkit.parity.weights.tie import Tie


def _tokenizer(source: Source, path: Path) -> Tokenizer | None:
    """The one that an export ships. For another tool's graph the model's comes first."""
    beside = partial(load_tokenizer, path if path.is_dir() else path.parent, source.trust_remote_code)
    if (path / MANIFEST).is_file():
        return beside() or source.tokenizer.loaded
    return source.tokenizer.loaded or beside()


def _require_place_for(prompts: tuple[Prompt, ...], source: Source) -> None:
    if prompts and isinstance(source, WholeSource) and source.config.is_encoder_decoder and source.modality != "text":
        raise InputError(f"--prompts gives text, and the input of {source.name} is {source.modality}. Drop it.")


def _encoded(source: Source, path: Path, prompts: tuple[Prompt, ...]) -> list[Encoded]:
    if not prompts:
        return []
    tokenizer = _tokenizer(source, path)
    if tokenizer is None:
        raise InputError(f"--prompts needs a tokenizer, and {source.name} has none. Save one in the model's folder.")
    encoded = [encode(tokenizer, prompt) for prompt in prompts]
    if not all(each.ids.numel() for each in encoded):
        raise InputError("One of the prompts has no tokens. Remove it.")
    return encoded


@contextmanager
def _measuring(report: Report) -> Iterator[None]:
    """A KL that can't be measured fails the check, and the scenarios' results stay."""
    try:
        yield
    except Exception as error:
        reason = f"measuring the KL raised {type(error).__name__}: {brief(error)}"
        report.scenarios.append(ScenarioResult(QUALITY, "failed", reason))


class Checker:
    """Checks one graph against one source."""

    def __init__(
        self, source: Source, path: Path, options: CheckOptions, providers: Sequence[Provider] = (CPU,)
    ) -> None:
        self.source, self.path, self.options = source, path, options
        self.settings = for_checking(source.sizes, providers)
        self._fallbacks: dict[str, list[str]] = {}
        _require_place_for(options.prompts, source)
        self._prompts = _encoded(source, path, options.prompts)
        self.original = Original(source)
        self._manifest: Manifest | None = None

    def _rounded(self, tie: Tie) -> EagerRunner:
        """The eager model with the graph's rounded weights, so that any difference left is one of logic."""
        model = self.original.model(merged=True)
        if self._manifest:
            require_same_shape(self._manifest.spec, self.original.probed.spec, self.source.name)
        tie.round_like_graph(model)
        return self.original.open(model)

    def scenarios(self, spec: DecoderSpec, draw: int) -> list[Scenario]:
        if self._manifest:
            require_same_shape(self._manifest.spec, spec, self.source.name)
            spec = self._manifest.spec
        last_only = bool(self._manifest and self._manifest.options.logits == "last")
        prompts = [] if spec.read_only else self._prompts  # they are then the encoder's
        for number, (_, ids) in enumerate(prompts, 1):
            if (token := int(ids.max())) >= spec.token_count:
                raise InputError(
                    f"Prompt {number} has token {token}, and the embedding table has only {spec.token_count} rows. "
                    "Remove it, or export with the model's own --tokenizer."
                )
            if spec.limit and ids.shape[1] + ANSWER > spec.limit:
                raise InputError(
                    f"Prompt {number} has {ids.shape[1]} tokens, too many for this model's {spec.limit}. Shorten it."
                )
            if reason := refusal(spec, ids.shape[1], ANSWER, last_only):
                raise InputError(f"The graph can't run prompt {number}, of {ids.shape[1]} tokens. {reason} Shorten it.")
        token_ids = [each.ids for each in prompts]
        foreign, has_own_code = self._manifest is None, self.original.probed.has_own_code
        others = [each.name for each in self._whole_scenarios(spec)] if spec.encoder else []
        return scenarios_for(spec, self.options, token_ids, draw, foreign, has_own_code, others)

    def _whole_scenarios(self, spec: DecoderSpec) -> list[WholeScenario]:
        assert spec.encoder is not None
        sources = enumerate(self._prompts if spec.read_only else (), 1)
        own = (WholeScenario(f"prompt-{number}", (Row(0, text=each.text),)) for number, each in sources)
        return [*whole_scenarios(spec.encoder), *own]

    def _add_whole(self, report: Report, open_eager: Callable[[], EagerRunner], is_rounded: bool) -> None:
        """The scenarios so far fed the decoder alone."""
        manifest, source = self._manifest, self.source
        if not (manifest and manifest.spec.encoder and isinstance(source, WholeSource)):
            return
        for result in report.scenarios:
            decoder = Path(manifest.file(DECODER)).stem
            result.divergence = result.divergence and replace(result.divergence, component=decoder)
        scenarios = self._whole_scenarios(manifest.spec)
        wanted = selected([each.name for each in scenarios], self.options)
        edits, tolerance = [exact_activations] if is_rounded else [], self._tolerance(manifest.options.dtype)
        check = WholeCheck(source, open_eager, self.path, manifest, self.settings, edits, tolerance, self.options.seed)
        results = check.run([each for each in scenarios if wanted.get(each.name)])
        if results and all(each.status == "not run" for each in results):
            results[0] = ScenarioResult(results[0].name, "failed", f"the encoder can't be checked: {results[0].reason}")
        report.scenarios += results + [ScenarioResult(name, "not run", SKIPPED) for name in wanted if not wanted[name]]

    def _tolerance(self, precision: str) -> Tolerance:
        own = self.options.tolerance
        return TOLERANCE[precision] if own is None else Tolerance(own, own)

    def _tie(self, files: list[Path], listed: dict[str, QuantizedMatrix] | None) -> Tie:
        from exportkit.parity.weights.stored import read_contents
        from exportkit.parity.weights.tie import Tie

        return Tie(read_contents(files), listed, self.options)

    def _placed(self, open_graph: Callable[[], Runner]) -> Runner:
        """Open the graph, and note which of its nodes the providers leave to the CPU."""
        runner = open_graph()
        if not self.settings.is_cpu:
            self._fallbacks = nodes_on_cpu(runner.session, self.settings.names)  # type: ignore[attr-defined]
        return runner

    def _set_budget(self, report: Report) -> None:
        """An export's budget holds for the text that it was met on, and the user's text is not in the folder."""
        budget = self._manifest.options.max_kl if self._manifest else None
        if self._manifest and self._manifest.graph.own_text and not self.source.own_text:
            unchecked = f", so its budget of {budget:g} is not checked" if budget else ""
            report.notes.append(
                "The export was calibrated on text of your own, which it does not hold. "
                f"This KL is on other text{unchecked}. Judge it on yours with --prompts and --max-kl."
            )
            budget = None
        report.max_kl = self.options.max_kl or budget

    def _report(
        self, subject: Subject, deployed: Callable[[], Runner], tie: Tie | None, recorder: Recorder | None = None
    ) -> Report:
        """Logic, weights and quality, each judged apart. `deployed` is the graph as it ships."""
        report = Report(str(self.path), self.source.name, *subject.tolerance, gates=self.options.gates)
        self._set_budget(report)
        open_eager = partial(self._rounded, tie) if tie and tie.contents.matrices else self.original.open
        subject = replace(subject, open=partial(self._placed, subject.open))
        subject = replace(subject, around=spilling) if self.source.sizes.is_large else subject
        report.scenarios = run_scenarios(open_eager, subject, self.scenarios)
        self._add_whole(report, open_eager, is_rounded=bool(tie and tie.contents.matrices))
        report.providers, report.fallbacks = self.settings.names, self._fallbacks
        if tie:
            self._add_weights(report, tie)
        self._record_encoder(report, open_eager, recorder)
        with _measuring(report):
            self._add_prompts(report, deployed)
            is_quantized = tie and (tie.contents.matrices or tie.contents.unread)
            if (is_quantized or report.max_kl) and any(result.steps for result in report.scenarios):
                self._add_quality(report, deployed)
        return report

    def _record_encoder(self, report: Report, open_eager: Callable[[], EagerRunner], recorder: Recorder | None) -> None:
        source = self.source
        if recorder and report.passed and isinstance(source, WholeSource | HeadSource):
            eager = open_eager()
            part, spec = eager.model, self.original.probed.spec
            recorder.offer_encoder(
                source.encoder(part, spec) if isinstance(source, HeadSource) else source.encoder(part)
            )
            eager.close()

    def _add_weights(self, report: Report, tie: Tie) -> None:
        if self.options.tolerance or any(failure.divergence for failure in report.failures):
            tie.explain_differences()
        if tie.contents.matrices:
            report.notes.append(
                "The scenarios compare with eager on the same rounded weights; the KL, with the original."
            )
            tie.problems += self.original.merge_problems(max(report.tolerance, TOLERANCE["fp32"].limit))
        tie.add_to(report)

    def _add_prompts(self, report: Report, deployed: Callable[[], Runner]) -> None:
        ran = {result.name for result in report.scenarios if result.steps}
        texts = [
            (text, ids, ANSWER) for number, (text, ids) in enumerate(self._prompts, 1) if f"prompt-{number}" in ran
        ]
        if texts:
            message = "Comparing predictions on the prompts"
            if self._manifest and self._manifest.spec.read_only:
                progress.step(message)
                report.prompts = self._whole_quality(self._manifest).of_answers(texts)
            else:
                report.prompts = measure(self.original.open, deployed, texts, message)
            if (encoder := self._manifest and self._manifest.spec.encoder) and encoder.feeds == "prompt":
                report.notes.append(
                    f"The prompts ran as text alone, so they show nothing of the {encoder.modality} encoder."
                )

    def _whole_quality(self, manifest: Manifest) -> WholeQuality:
        assert isinstance(self.source, WholeSource)
        return WholeQuality(
            self.source, manifest.spec, self.original.open, partial(open_whole, self.path, manifest, self.settings)
        )

    def _add_quality(self, report: Report, deployed: Callable[[], Runner]) -> None:
        from exportkit.tasks.texts import held_out

        message = "Measuring the quality"
        if self._manifest and self._manifest.options.has_parts:
            progress.step(message)
            report.quality = self._whole_quality(self._manifest).of_held_out()
            return
        if self._manifest:
            tokenizer = load_tokenizer(self.path, self.source.trust_remote_code)
            text = held_out(
                tokenizer, self._manifest.spec, self._manifest.options.logits == "last", self.source.own_text
            )
        else:
            # other tools end their rotation tables there
            most = getattr(self.source.config.get_text_config(), "max_position_embeddings", None)
            text = held_out(_tokenizer(self.source, self.path), self.original.probed.spec, stepwise=False, most=most)
        (report.quality,) = measure(self.original.open, deployed, [(text.label, text.ids, 0)], message, text.kinds)

    def of_export(self, manifest: Manifest, *, fresh: bool, recorder: Recorder | None = None) -> Report:
        """`fresh` says that the folder was just built from this source, so its fingerprints are that source's."""
        tie = None
        if manifest.options.rounds_weights or manifest.graph.quantized:
            tie = self._tie(manifest.onnx_graphs(self.path), manifest.graph.quantized)
        findings = tie or Findings()
        if manifest.weights and not fresh:
            findings.compare_fingerprints(self.source.skeleton(), manifest.weights)
        if tie and not manifest.weights:
            compared = "the stored codes" if manifest.options.quantize else "the graph's outputs"
            tie.notes.append(
                f"This folder is of format version 1, which has no fingerprints, so only {compared} tie it to the "
                "model's weights. A change smaller than the rounding can go unseen: export again to rule it out."
            )
        report = self._of_folder(manifest, tie, recorder)
        if not tie:
            findings.add_to(report)
        return report

    def of_edited_export(self, manifest: Manifest) -> Report:
        """`manifest` says only what still holds. No stage of exporting is blamed for what the user has changed."""
        tie = self._tie(manifest.onnx_graphs(self.path), None)
        tie.notes.append(
            "The graph was edited after the export. `load` takes it with --allow-edits (allow_edits=True)."
        )
        if manifest.weights:
            tie.compare_fingerprints(self.source.skeleton(), manifest.weights)
        return self._of_folder(manifest, tie)

    def _of_head(self, manifest: Manifest, tie: Tie | None, recorder: Recorder | None) -> Report:
        """A classifier or an embedder, which has no cache and so no steps."""
        tolerance, is_rounded = self._tolerance(manifest.options.dtype), bool(tie and tie.contents.matrices)
        report = Report(str(self.path), self.source.name, *tolerance, gates=self.options.gates)
        report.variant = manifest.options.variant
        self._set_budget(report)
        open_eager = partial(self._rounded, tie) if tie and is_rounded else self.original.open
        edits = [exact_activations] if is_rounded else []
        check = HeadCheck(self.source.name, open_eager, self.path, manifest, self.settings, edits, tolerance)
        report.scenarios = check.run(self.options, [each.ids for each in self._prompts])
        report.providers, report.fallbacks = self.settings.names, check.fallbacks
        if tie:
            self._add_weights(report, tie)
        self._record_encoder(report, open_eager, recorder)
        is_quantized = tie and (tie.contents.matrices or tie.contents.unread)
        if (is_quantized or report.max_kl) and any(result.steps for result in report.scenarios):
            with _measuring(report):
                tokenizer = load_tokenizer(self.path, self.source.trust_remote_code)
                report.quality = measure_head(
                    self.original.open, self.path, manifest, self.settings, tokenizer, self.source.own_text
                )
        return report

    def _of_folder(self, manifest: Manifest, tie: Tie | None, recorder: Recorder | None = None) -> Report:
        self._manifest, options = manifest, manifest.options
        if not options.generates:
            return self._of_head(manifest, tie, recorder)
        self.original.with_hidden = options.hidden_states
        opened = partial(open_folder, self.path, manifest, self.settings)
        exact = partial(opened, exact_activations) if tie and tie.contents.matrices else opened
        inside = partial(exact, expose_sums) if options.format == "onnx" else None
        subject = Subject(exact, self._tolerance(options.dtype), inside, manifest, recorder.offer if recorder else None)
        report = self._report(subject, opened, tie, recorder)
        report.variant = options.variant
        if options.runs_on.appends_by_row:
            report.notes.append(
                f"Several new tokens onto a filled cache ran a row at a time, as the {options.target} target needs."
            )
        return report

    def _of_program(self) -> Report:
        from exportkit.parity.foreign.program import BareProgram

        program = BareProgram(self.path, self.original.probed.spec, self.source.name, self.settings)
        self.original.with_hidden = program.options.hidden_states
        opened = partial(program.open, self.original.lookup() if program.options.inputs_embeds else None)
        return self._report(Subject(opened, self._tolerance("fp32")), opened, None)

    def of_other_graph(self) -> Report:
        from exportkit.parity.foreign.runner import ForeignGraphs

        if self.path.suffix == ".pt2" and self.path.is_file():
            return self._of_program()
        graphs = ForeignGraphs(self.path)
        spec = self.original.probed.spec
        graphs.require_fit(spec, self.source.name)
        tie = self._tie(graphs.files, None)
        self.original.with_hidden = graphs.has_hidden
        opened = partial(
            graphs.open, spec, self.settings, lookup=self.original.lookup() if graphs.takes_embeddings else None
        )
        exact = partial(opened, exact_activations) if tie.contents.matrices else opened
        return self._report(Subject(exact, self._tolerance(graphs.precision), partial(exact, expose_sums)), opened, tie)
