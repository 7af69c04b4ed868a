"""Whole generation loops on fp32 SmolLM2: ours, onnxruntime-genai's on the builder's graph, and eager's."""

import json
import time

import onnxruntime_genai as genai
import torch
import transformers

import exportkit
from benchmarks.peers import checkpoint, exported
from benchmarks.support import SESSIONS, THREADS, in_turns, ours, rotating, settle, summary
from exportkit.cli.bench import timed

PROMPT, NEW = 32, 64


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


def run():
    torch.set_num_threads(THREADS)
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
