"""The commands and their options."""

from pathlib import Path
from typing import Annotated, get_args

import typer
from typer import Argument, Option

from exportkit.cli.shell import MAX_NEW_TOKENS, command, shorten_spinning
from exportkit.contract.options import (
    HEAD_TASKS,
    TEXT_GENERATION,
    Cache,
    Dtype,
    Format,
    Logits,
    Quantize,
    Task,
    Variant,
    as_path,
)
from exportkit.errors import InputError, ParityError
from exportkit.targets import DEFAULT, TargetName

app = typer.Typer(
    help="Export Hugging Face decoders to ONNX or torch.export, and check them against eager PyTorch.",
    epilog="Exit status: 0 done, 1 parity failed, 2 bad input or usage, 3 the model could not be exported.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Folder = Annotated[str, Argument(metavar="DIR", help="A folder written by `exportkit export`.")]
Verbose = Annotated[bool, Option("--verbose", help="Show tracebacks and the libraries' warnings.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")]
Adapter = Annotated[str | None, Option(metavar="PATH", help="A PEFT adapter to merge into the model.")]
Revision = Annotated[str | None, Option(metavar="R", help="A branch, tag or commit of a Hub model.")]
Model = Annotated[str | None, Option("--model", metavar="MODEL", help="The eager model. By default, the one exported.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="CPU threads. By default, one for each core.")]
Edits = Annotated[bool, Option("--allow-edits", help="Run a graph that was edited after the export.")]
Providers = Annotated[list[str] | None, Option("--provider", metavar="NAME", help="An onnxruntime execution provider.")]
OneVariant = Annotated[Variant | None, Option("--variant", help="Which of the folder's graphs. By default, the first.")]
NoVerify = Annotated[bool, Option("--no-verify", help="Don't replay the recorded steps on the provider first.")]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")]


@app.command()
def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hub id or a folder, of a model or of a PEFT adapter.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to publish.")],
    task: Annotated[
        Task | None, Option(metavar="NAME", help=f"One of: {', '.join(get_args(Task))}. By default, the model's own.")
    ] = None,
    format: Annotated[Format, Option(help="An ONNX graph, or a torch.export program.")] = "onnx",
    target: Annotated[
        TargetName, Option(help="onnxruntime's kernels, those of 1.23, standard ONNX only, or the form for CUDA.")
    ] = DEFAULT,
    dtype: Annotated[
        Dtype | None, Option(help="The precision of the weights and the cache: fp32, or fp16 for cuda.")
    ] = None,
    quantize: Annotated[Quantize | None, Option(help="Store the matrices in 8 or 4 bits.")] = None,
    variant: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="For --target web: fp32, fp16, q8, q4 or q4f16. Repeatable; the first is the default."
        ),
    ] = None,
    max_kl: Annotated[
        float | None, Option(metavar="X", help="Give matrices more bits until the KL is below X.")
    ] = None,
    calibration: Annotated[
        str | None, Option(metavar="FILE", help="Round on your own text, in the form of `check --prompts`.")
    ] = None,
    logits: Annotated[Logits, Option(help="Logits for every token, or each row's last unmasked one.")] = "all",
    inputs_embeds: Annotated[bool, Option("--inputs-embeds", help="Take embeddings in place of token ids.")] = False,
    hidden_states: Annotated[bool, Option("--hidden-states", help="Add a last_hidden_state output.")] = False,
    cache: Annotated[
        Cache,
        Option(help="A cache that grows, one whose sliding layers keep only their window, or one of a fixed size."),
    ] = "dynamic",
    max_length: Annotated[int | None, Option(metavar="N", help="The tokens that a static cache holds.")] = None,
    adapter: Adapter = None,
    tokenizer: Annotated[str | None, Option(metavar="PATH", help="Ship this tokenizer: a folder or a Hub id.")] = None,
    generation_config: Annotated[
        str | None, Option(metavar="PATH", help="Ship these generation settings: a JSON file, or its folder.")
    ] = None,
    processor: Annotated[str | None, Option(metavar="PATH", help="Ship this processor: a folder or a Hub id.")] = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
    no_check: Annotated[bool, Option("--no-check", help="Publish without comparing with eager.")] = False,
    force: Annotated[bool, Option("--force", help="Replace an earlier export in DIR.")] = False,
    verbose: Verbose = False,
) -> None:
    """Export a model, check it, then publish it."""
    with command(verbose):
        from exportkit import api
        from exportkit.cli.results import show_export
        from exportkit.parity.render.terminal import show_report

        try:
            exported = api.export(
                model,
                output,
                task=task,
                format=format,
                target=target,
                dtype=dtype,
                quantize=quantize,
                variant=variant,  # type: ignore[arg-type]
                max_kl=max_kl,
                calibration=calibration,
                logits=logits,
                inputs_embeds=inputs_embeds,
                hidden_states=hidden_states,
                cache=cache,
                max_length=max_length,
                adapter=adapter,
                tokenizer=tokenizer,
                generation_config=generation_config,
                processor=processor,
                revision=revision,
                trust_remote_code=trust_remote_code,
                check=not no_check,
                force=force,
            )
        except ParityError as error:
            if error.report.scenarios:
                show_report(error.report)
            raise
        show_export(exported)


@app.command()
def check(
    path: Annotated[str, Argument(metavar="PATH", help="An export, any tool's folder or .onnx file, or a .pt2.")],
    model: Model = None,
    scenario: Annotated[list[str] | None, Option(metavar="NAME", help="Run only these. Repeatable; * matches.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="NAME", help="Leave these out. Repeatable; * matches.")] = None,
    thorough: Annotated[bool, Option("--thorough", help="Also reach far lengths with real prefills.")] = False,
    prompts: Annotated[str | None, Option(metavar="FILE", help="Your own text or chats: lines, or JSON Lines.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Picks the scenarios' tokens.")] = 0,
    max_kl: Annotated[float | None, Option(metavar="X", help="Fail if the KL from eager is above X.")] = None,
    tolerance: Annotated[float | None, Option(metavar="X", help="Your own bound on each scenario's error.")] = None,
    provider: Providers = None,
    variant: OneVariant = None,
    json: JsonFile = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write it as JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write it as a job summary.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write it as a page with a map of the error.")] = None,
    adapter: Adapter = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
    verbose: Verbose = False,
) -> None:
    """Compare a graph with the eager model, feeding the cache round."""
    with command(verbose):
        from exportkit import api
        from exportkit.cli.results import report_files, write_reports
        from exportkit.parity.render.terminal import show_report

        files = report_files({"json": json, "junit": junit, "markdown": markdown, "html": html}, prompts)
        report = api.check(
            path,
            model,
            scenarios=scenario or (),
            skip=skip or (),
            thorough=thorough,
            prompts=prompts,
            seed=seed,
            max_kl=max_kl,
            tolerance=tolerance,
            provider=provider,
            variant=variant,
            adapter=adapter,
            revision=revision,
            trust_remote_code=trust_remote_code,
        )
        show_report(report)
        write_reports(report, files)
    raise typer.Exit(0 if report.passed else ParityError.exit_status)


@app.command()
def verify(
    folder: Folder,
    provider: Providers = None,
    variant: OneVariant = None,
    json: JsonFile = None,
    allow_edits: Edits = False,
    verbose: Verbose = False,
) -> None:
    """Replay an export's recorded steps on this machine, with no source model."""
    with command(verbose):
        from exportkit import api
        from exportkit.cli.results import report_files, write_reports
        from exportkit.parity.render.terminal import show_report

        files = report_files({"json": json}, None)
        report = api.verify(folder, provider=provider, variant=variant, allow_edits=allow_edits)
        show_report(report)
        write_reports(report, files)
    raise typer.Exit(0 if report.passed else ParityError.exit_status)


def _task_of(folder: str) -> Task:
    from exportkit.contract.manifest import Manifest

    return Manifest.read(as_path(folder)).options.task


@app.command()
def generate(
    folder: Folder,
    prompt: Annotated[str, Argument(metavar="PROMPT")] = "",
    image: Annotated[list[str] | None, Option(metavar="FILE", help="A picture for the prompt. Repeatable.")] = None,
    audio: Annotated[list[str] | None, Option(metavar="FILE", help="A sound, at the model's sampling rate.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt through the chat template.")] = False,
    max_new_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="The longest answer. By default, 128, or a speech model's own.")
    ] = None,
    provider: Providers = None,
    variant: OneVariant = None,
    no_verify: NoVerify = False,
    threads: Threads = None,
    allow_edits: Edits = False,
    trust_remote_code: Trust = False,
    verbose: Verbose = False,
) -> None:
    """Stream text from an export."""
    with command(verbose):
        from exportkit.cli.quick import Request, stream_quickly
        from exportkit.contract.manifest import Manifest

        manifest = Manifest.read(path := as_path(folder))
        if (task := manifest.options.task) in HEAD_TASKS:
            raise InputError(f"{folder} is for {task}, and generates no text. Call exportkit.load() on it in Python.")
        request = Request(prompt, chat, max_new_tokens or MAX_NEW_TOKENS, provider, threads)
        if not (image or audio or allow_edits or verbose):
            if stream_quickly(path, manifest.of_variant(variant, path), request):
                return
        shorten_spinning()
        from exportkit import api

        model = api.load(
            folder, providers=provider, threads=threads, allow_edits=allow_edits, variant=variant, verify=not no_verify
        )
        from exportkit.cli.answering import Question, answer
        from exportkit.cli.streaming import stream

        question = Question(prompt, chat, image or (), audio or ())
        if task == TEXT_GENERATION:
            question.files_for("text", folder)
            stream(model, folder, prompt, chat, max_new_tokens, trust_remote_code)
        else:
            answer(model, folder, question, max_new_tokens)


@app.command()
def bench(
    folder: Folder,
    model: Model = None,
    prompt_tokens: Annotated[int, Option(min=2, metavar="N", help="The length of the prompt.")] = 128,
    new_tokens: Annotated[int, Option(min=2, metavar="N", help="Tokens to generate.")] = 64,
    rounds: Annotated[int, Option(min=1, metavar="N", help="Turns that each side takes.")] = 3,
    provider: Providers = None,
    variant: OneVariant = None,
    no_verify: NoVerify = False,
    threads: Threads = None,
    allow_edits: Edits = False,
    trust_remote_code: Trust = False,
    verbose: Verbose = False,
) -> None:
    """Time to first token and tokens/s, beside eager."""
    with command(verbose):
        from exportkit import api

        if (task := _task_of(folder)) != TEXT_GENERATION:
            raise InputError(
                f"`bench` times text-generation, and {folder} is for {task}. Time exportkit.load() yourself."
            )
        exported = api.load(
            folder, providers=provider, threads=threads, allow_edits=allow_edits, variant=variant, verify=not no_verify
        )
        from exportkit.cli.bench import Workload, compare, eager_beside
        from exportkit.cli.results import show_speeds

        eager = eager_beside(folder, model, trust_remote_code)
        show_speeds(compare(exported, eager, Workload(prompt_tokens, new_tokens, rounds, threads)))


@app.command()
def patches(verbose: Verbose = False) -> None:
    """List each patch, its reason, and whether it applies here."""
    with command(verbose):
        from exportkit.cli.results import show_patches

        show_patches()
