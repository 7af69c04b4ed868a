"""fp32 SmolLM2 in a plain onnxruntime loop: decoding, the first token, and size."""

from functools import partial

import torch

import exportkit
from benchmarks.peers import exported
from benchmarks.support import THREADS, Loop, graph_bytes, in_turns, ours, summary
from exportkit.bench import timed


def run():
    folders = {"exportkit": ours(), "builder": exported("builder"), "mobius": exported("mobius")}
    results = {"bytes": {name: graph_bytes(folder) for name, folder in folders.items()}}
    loops = {name: Loop(folder) for name, folder in folders.items()}
    for loop in loops.values():
        loop.seconds(2048, 0)
    for past in (128, 2048):
        sides = {name: partial(loop.seconds, 1, past, steps=4) for name, loop in loops.items()}
        results[f"decode after {past}"] = summary(in_turns(sides, 31), "builder")
    del loops["exportkit"]
    loops |= {"builder, last token": Loop(exported("builder-last"))}
    sides = {name: partial(loop.seconds, 2048, 0) for name, loop in loops.items()}
    lm = exportkit.load(ours("--logits", "last"), threads=THREADS)  # feeds the same graph in chunks
    sides["exportkit --logits last"] = lambda: timed(lm, torch.arange(100, 2148)[None], 1).first
    results["first of 2048"] = summary(in_turns(sides, 3), "builder")
    return results
