"""Whisper, flan-T5 and SmolVLM in fp32: the time to the first token, encoder included, and that of each later one.

Ours, eager and optimum run their own `generate`. mobius has none, so its graphs run in a bare onnxruntime loop.
Neither of those two tools exports SmolVLM.
"""

import contextlib
import hashlib
import json
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
import transformers

import exportkit
from benchmarks.peers import CACHE, ROOT, checkpoint, exported, optimum_environment
from benchmarks.support import EXPORT, THREADS, in_turns, measured, settle, summary
from benchmarks.tokens import NEW, Clock, session_options, timed
from exportkit.tasks.pictures import picture

ROUNDS = 7
_SHAPE_THE_GRAPHS = ("contract", "lowering", "patching", "targets", "tasks", "tracing", "writing")
_ARTICLE = (ROOT / "exportkit" / "tasks" / "calibration.txt").read_text()


def speech(source):
    seconds = np.arange(10 * 16000) / 16000
    sound = np.sin(2 * np.pi * 220 * seconds) * np.sin(3 * seconds) / 4
    features = transformers.AutoProcessor.from_pretrained(source)(sound, sampling_rate=16000, return_tensors="pt")
    return {"input_features": features.input_features, "language": "en", "task": "transcribe"}


def text(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return dict(tokenizer(f"Summarize: {_ARTICLE}", truncation=True, max_length=128, return_tensors="pt"))


def one_tile(source):
    processor = transformers.AutoProcessor.from_pretrained(source, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return dict(processor(text=prompt, images=[picture(384, 512, np.random.default_rng(0))], return_tensors="pt"))


class Case(NamedTuple):
    hub_id: str
    task: str
    eager: str  # its Auto class
    inputs: object  # from the checkpoint's folder
    optimum: tuple[str, str] | None = None  # the tool among the peers, and its class


CASES = (
    Case(
        "openai/whisper-tiny",
        "automatic-speech-recognition",
        "AutoModelForSpeechSeq2Seq",
        speech,
        ("optimum-speech", "ORTModelForSpeechSeq2Seq"),
    ),
    Case(
        "google/flan-t5-small",
        "text2text-generation",
        "AutoModelForSeq2SeqLM",
        text,
        ("optimum-seq2seq", "ORTModelForSeq2SeqLM"),
    ),
    Case("HuggingFaceTB/SmolVLM-256M-Instruct", "image-text-to-text", "AutoModelForImageTextToText", one_tile),
)


def ours(source, task, folder):
    """Kept until the code that shapes the graphs changes."""
    files = sorted(path for name in _SHAPE_THE_GRAPHS for path in (ROOT / "exportkit" / name).rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    out, stamp = folder / "exportkit", folder / "exportkit.sha256"
    if not (out.exists() and stamp.exists() and stamp.read_text() == digest):
        measured([*EXPORT, source, "-o", out, "--task", task, "--no-check", "--force"])
        stamp.write_text(digest)
    return out


class Mobius:
    def __init__(self, folder, settings):
        self.settings = settings
        self.encoder, self.decoder = (
            onnxruntime.InferenceSession(str(folder / name / "model.onnx"), session_options(THREADS))
            for name in ("encoder", "decoder")
        )

    def _prompt(self, inputs):
        settings = self.settings
        if "language" not in inputs:
            return [settings.decoder_start_token_id]
        language, task = settings.lang_to_id[f"<|{inputs['language']}|>"], settings.task_to_id[inputs["task"]]
        return [settings.decoder_start_token_id, language, task, settings.no_timestamps_token_id]

    def timed(self, inputs):
        """Its decoders compute the cross-attention state anew in each step."""
        clock, ids, total = Clock(), self._prompt(inputs), 0
        banned = np.array([self.settings.eos_token_id, *(self.settings.suppress_tokens or ())])
        (encoded,) = self.encoder.run(
            None, {each.name: inputs[each.name].numpy() for each in self.encoder.get_inputs()}
        )
        ports, outputs = self.decoder.get_inputs(), [each.name for each in self.decoder.get_outputs()]
        feed = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), "f") for each in ports if "past" in each.name}
        feed["encoder_hidden_states"] = encoded
        for _ in range(NEW):
            total += len(ids)
            feed |= dict.fromkeys(("input_ids", "decoder_input_ids"), np.array([ids]))
            feed["attention_mask"] = np.ones((1, total), np.int64)
            feed["position_ids"] = np.arange(total - len(ids), total)[None]
            logits, *states = self.decoder.run(None, {each.name: feed[each.name] for each in ports})
            present = zip(outputs[1:], states, strict=True)
            feed |= {name.replace("present", "past_key_values"): each for name, each in present if "cross" not in name}
            logits[0, -1, banned] = -np.inf
            clock(None, torch.from_numpy(logits[0, -1]))
            ids = clock.tokens[-1:]
        return clock.result()


@contextlib.contextmanager
def optimum(kind, folder, inputs):
    torch.save(inputs, inputs_file := folder.with_name("inputs.pt"))
    command = [sys.executable, "-m", "benchmarks.tokens", kind, folder, inputs_file, str(THREADS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=optimum_environment(), **pipes) as process:

        def once():
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield once


def settled(function):
    settle(0.2)
    return function()


def compare(case):
    name, source = case.hub_id.split("/")[1], checkpoint(case.hub_id)
    (folder := CACHE / "whole" / name).mkdir(parents=True, exist_ok=True)
    inputs = case.inputs(source)
    eager = getattr(transformers, case.eager).from_pretrained(source, dtype=torch.float32)
    models = {"exportkit": exportkit.load(ours(source, case.task, folder), threads=THREADS), "eager": eager}
    sides = {side: partial(timed, model, inputs) for side, model in models.items()}
    with contextlib.ExitStack() as stack:
        if case.optimum:
            tool, kind = case.optimum
            sides["mobius"] = partial(Mobius(exported("mobius", source, folder), eager.generation_config).timed, inputs)
            sides["optimum"] = stack.enter_context(optimum(kind, exported(tool, source, folder), inputs))
        runs = in_turns({side: partial(settled, function) for side, function in sides.items()}, 1 + ROUNDS)
    first, step = (
        summary({side: [each[part] for each in found[1:]] for side, found in runs.items()}, "exportkit")
        for part in ("first", "step")
    )
    for side, found in runs.items():
        step[side]["eager's tokens"] = found[-1]["tokens"] == runs["eager"][-1]["tokens"]
    return {f"{name}, first token": first, f"{name}, each later token": step}


def run():
    torch.set_num_threads(THREADS)
    transformers.logging.set_verbosity_error()
    return {title: rows for case in CASES for title, rows in compare(case).items()}
