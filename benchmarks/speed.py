"""fp32 SmolLM2 in a plain onnxruntime loop: decoding, the first token, and size."""

from functools import partial

import torch

import exportkit
from benchmarks.peers import exported
from benchmarks.support import SESSIONS, THREADS, Loop, graph_bytes, in_turns, ours, rotating, settle, summary
from exportkit.cli.bench import timed


def first_token_seconds(model):
    settle()
    return timed(model, torch.arange(100, 2148)[None], 1).first


def run():
    folders = {"exportkit": ours(), "builder": exported("builder"), "mobius": exported("mobius")}
    results = {"bytes": {name: graph_bytes(folder) for name, folder in folders.items()}}
    loops = {name: [] for name in folders}
    for _ in range(SESSIONS):
        for name, folder in folders.items():
            loops[name].append(Loop(folder))
            loops[name][-1].seconds(2048, 0)
    for past in (128, 2048):
        sides = {name: rotating(partial(loop.seconds, 1, past, steps=4) for loop in loops[name]) for name in loops}
        results[f"decode after {past}"] = summary(in_turns(sides, 63), "builder")
    del loops["exportkit"]
    loops["builder, last token"] = [Loop(exported("builder-last")) for _ in range(SESSIONS)]
    sides = {name: rotating(partial(loop.seconds, 2048, 0) for loop in loops[name]) for name in loops}
    models = [exportkit.load(ours("--logits", "last"), threads=THREADS) for _ in range(SESSIONS)]
    sides["exportkit --logits last"] = rotating(partial(first_token_seconds, model) for model in models)
    in_turns(sides, SESSIONS)
    results["first of 2048"] = summary(in_turns(sides, 21), "builder")
    return results
