"""Whole generation loops on SmolLM2.

In fp32: ours, onnxruntime-genai's on the builder's graph, and eager's. In int4: ours beside a bare loop on its graph.
And the time from starting `exportkit generate` to its first token.
"""

import json
import subprocess
import sys
import time

import onnxruntime_genai as genai
import torch
import transformers

import exportkit
from benchmarks.peers import checkpoint, exported
from benchmarks.support import SESSIONS, THREADS, Loop, compile_package, in_turns, ours, rotating, settle, summary
from exportkit.cli.bench import timed

PROMPT, NEW = 32, 64
INT4 = ("--quantize", "int4")
TOP_P = {"do_sample": True, "temperature": 0.8, "top_p": 0.9}
SETTINGS = {
    "greedy": {},
    "top-p": TOP_P,
    "top-p without top-k": TOP_P | {"top_k": 0},
    "top-p, min-p and a penalty": TOP_P | {"min_p": 0.05, "repetition_penalty": 1.1},
}


def genai_model():
    config = genai.Config(str(exported("builder")))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    return genai.Model(config)


def genai_generate(model, ids):
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=PROMPT + NEW, min_length=PROMPT + NEW, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(ids[0].tolist())
    while not generator.is_done():
        generator.generate_next_token()


def seconds(function, *arguments):
    def timing():
        settle(0.2)
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start

    return timing


def bare_generate(loop, ids):
    """Greedy, with nothing between two steps but an argmax."""
    new, past = ids.numpy(), 0
    for _ in range(NEW):
        loop.run(new, past)
        new, past = loop.binding.get_outputs_as_ortvaluevector()[0].numpy()[:, -1:].argmax(-1), past + new.shape[1]


def our_generate(model, ids, settings):
    model.generate(ids, max_new_tokens=NEW, min_new_tokens=NEW, **settings)


def over_bare_graph(folder, rounds=15):
    """A side's speed, as a share of the bare loop's, is one over its ratio."""
    ids = torch.arange(100, 100 + PROMPT)[None]
    pairs = [(Loop(folder), exportkit.load(folder, threads=THREADS)) for _ in range(SESSIONS)]
    sides = {"bare loop": rotating(seconds(bare_generate, loop, ids) for loop, _ in pairs)}
    for name, settings in SETTINGS.items():
        sides[name] = rotating(seconds(our_generate, model, ids, settings) for _, model in pairs)
    in_turns(sides, SESSIONS)
    return summary(in_turns(sides, rounds), "bare loop")


def first_output(folder, *options):
    """The seconds from the command's start to the first byte of its answer."""
    command = [sys.executable, "-m", "exportkit", "generate", folder, "Name a colour.", "--chat", *options]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--max-new-tokens", "8"], stdout=subprocess.PIPE) as process:
        first, waited = process.stdout.read(1), time.perf_counter() - start
        process.communicate()
    if process.returncode or not first:
        raise RuntimeError(f"{command} failed.")
    return waited


def start_up(int4, fp32, rounds=5):
    """`--verbose` shows the libraries' warnings, and so goes through them."""
    compile_package()
    sides = {
        "int4": lambda: first_output(int4),
        "fp32": lambda: first_output(fp32),
        "int4 through transformers": lambda: first_output(int4, "--verbose"),
    }
    return summary(in_turns(sides, rounds), "int4")


def beside_others():
    ids = torch.arange(100, 1108)[None]
    eager = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    models = [(exportkit.load(ours(), threads=THREADS), genai_model()) for _ in range(SESSIONS)]
    sides = {
        "exportkit": rotating(seconds(timed, model, ids[:, :PROMPT], NEW) for model, _ in models),
        "onnxruntime-genai": rotating(seconds(genai_generate, model, ids[:, :PROMPT]) for _, model in models),
        "eager": seconds(timed, eager, ids[:, :PROMPT], NEW),
    }
    in_turns(sides, SESSIONS)
    times, lm = in_turns(sides, 15), models[0][0]
    prefix = lm(ids[:, :1000]).cache
    first = {"prefix reused": lambda: timed(lm, ids, 1, prefix).first, "whole prompt": lambda: timed(lm, ids, 1).first}
    return {"generate": summary(times, "exportkit"), "first token": summary(in_turns(first, 3), "prefix reused")}


def run():
    torch.set_num_threads(THREADS)
    return beside_others() | {
        "generate over its bare int4 graph": over_bare_graph(ours(*INT4)),
        "start of the generate command": start_up(ours(*INT4), ours()),
    }
