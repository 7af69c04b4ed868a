"""A decode step of a Mixtral with 32 experts against one with 4 of the same size. Both choose 2."""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import exportkit
from benchmarks.support import THREADS, in_turns, summary
from models.tiny import tiny_model


def step_seconds(lm):
    cache = lm(torch.arange(3, 19)[None]).cache
    start = time.perf_counter()
    for token in range(20, 52):
        lm(torch.tensor([[token]]), cache=cache)
    return (time.perf_counter() - start) / 32


def run():
    sides = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (4, 32):
            model = tiny_model("mixtral", hidden_size=512, intermediate_size=1024, num_local_experts=count)
            folder = exportkit.export(model, Path(scratch, str(count)), check=False).path
            sides[f"{count} experts"] = partial(step_seconds, exportkit.load(folder, threads=THREADS))
        return {"experts": summary(in_turns(sides, 9), "4 experts")}
