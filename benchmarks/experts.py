"""What experts cost: int8 against fp32, beside a dense model; and 32 experts against 4 of the same size."""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import exportkit
from benchmarks.any_loop import AnyLoop
from benchmarks.families import IDS, SHORT, STEPS
from benchmarks.family_models import checkpoint
from benchmarks.support import SESSIONS, THREADS, in_turns, rotating, summary
from models.tiny import tiny_model

MODELS = {"2 of 8 large experts": "mixtral", "8 of 64 small experts": "qwen3_moe", "dense": "qwen3"}
PROMPT = 128


def step_seconds(lm):
    cache = lm(torch.arange(3, 19)[None]).cache
    start = time.perf_counter()
    for token in range(20, 52):
        lm(torch.tensor([[token]]), cache=cache)
    return (time.perf_counter() - start) / 32


def by_count():
    sides = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (4, 32):
            model = tiny_model("mixtral", hidden_size=512, intermediate_size=1024, num_local_experts=count)
            folder = exportkit.export(model, Path(scratch, str(count)), check=False).path
            sides[f"{count} experts"] = partial(step_seconds, exportkit.load(folder, threads=THREADS))
        return summary(in_turns(sides, 9), "4 experts")


def int8_speed(family, threads=THREADS):
    """Over that of fp32, in a plain loop."""
    with tempfile.TemporaryDirectory() as scratch:
        loops = {}
        for name, quantize in (("fp32", None), ("int8", "int8")):
            folder = exportkit.export(checkpoint(family), Path(scratch, name), quantize=quantize, check=False).path
            loops[name] = [AnyLoop(folder, threads) for _ in range(SESSIONS)]

        def speed(rounds, *arguments):
            sides = {name: rotating([partial(loop.seconds, *arguments) for loop in loops[name]]) for name in loops}
            in_turns(sides, SESSIONS)
            times = summary(in_turns(sides, rounds * SESSIONS), "int8")
            return {"speed": times["fp32"]["ratio"]} | {f"{name} ms": 1e3 * times[name]["seconds"] for name in times}

        return {"decode": speed(7, IDS[:STEPS, None], SHORT), f"prefill of {PROMPT}": speed(2, [IDS[:PROMPT]])}


def run():
    """Both mixtures of the first result choose 2."""
    return {"experts": by_count(), "int8 over fp32": {name: int8_speed(family) for name, family in MODELS.items()}}
