"""fp32 SmolLM2 in a plain onnxruntime loop: decoding, the first token, and size."""

from functools import partial

import torch

import exportkit
from benchmarks.peers import exported
from benchmarks.support import SESSIONS, THREADS, Loop, graph_bytes, in_turns, ours, rotating, summary
from exportkit.bench import timed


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
    loops = {"builder": loops["builder"][0], "mobius": loops["mobius"][0]}
    loops["builder, last token"] = Loop(exported("builder-last"))
    sides = {name: partial(loop.seconds, 2048, 0) for name, loop in loops.items()}
    lm = exportkit.load(ours("--logits", "last"), threads=THREADS)  # feeds the same graph in chunks
    sides["exportkit --logits last"] = lambda: timed(lm, torch.arange(100, 2148)[None], 1).first
    in_turns(sides, 1)
    results["first of 2048"] = summary(in_turns(sides, 9), "builder")
    return results
