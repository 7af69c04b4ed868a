"""Each family in fp32 beside the builder and mobius: a prompt of 1,024 tokens, and a step after 64 and after 1,024.

`python -m benchmarks.families --help` tells how to run a part. A ratio is a side's time over ours.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import exportkit
from benchmarks.any_loop import AnyLoop
from benchmarks.family_models import FAMILIES, VOCABULARY, builder_checkpoint, checkpoint
from benchmarks.peers import exported
from benchmarks.support import SESSIONS, THREADS, in_turns, rotating, summary

SHORT, LONG, STEPS, PROMPTS = 64, 1024, 5, 4
IDS = np.random.default_rng(0).integers(4, VOCABULARY, LONG + STEPS)
TOLERANCE = 1e-3  # of the largest logit
BINDINGS = (("growing", "fixed"), ("growing",), ("fixed",), ())  # the states that are updated in place, best first


def eager_logits(source):
    kept = source.with_name("eager.npz")
    if not kept.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
        with torch.no_grad():
            logits = model(torch.from_numpy(IDS)[None], use_cache=False).logits[0].numpy()
        np.savez(kept, **{str(prompt): logits[prompt - 1 : prompt + STEPS] for prompt in (SHORT, LONG)})
    return np.load(kept)


def _last_line(error):
    return str(error).strip().splitlines()[-1][:300]


def peer_export(tool, source):
    """Its folder, or why there is none."""
    refusal = source.with_name(f"{tool}.refused")
    if not refusal.exists():
        try:
            return exported(tool, source, source.parent)
        except RuntimeError as error:
            refusal.write_text(str(error))
    return f"does not export it: {_last_line(refusal.read_text())}"


def error_of(loop, eager, prompt):
    expected = eager[str(prompt)]
    return float(np.abs(loop.last_logits(IDS[: prompt + STEPS], prompt) - expected).max() / np.abs(expected).max())


def bind_best(loop, eager):
    """The first binding under which the logits are eager's. If there is none, the first that is as near as any."""
    errors = {}
    for loop.in_place in BINDINGS:
        try:
            errors[loop.in_place] = error_of(loop, eager, SHORT)
        except Exception:  # onnxruntime's errors have no common class
            if not loop.in_place:
                raise
        if errors.get(loop.in_place, np.inf) <= TOLERANCE:
            break
    else:
        loop.in_place = next((each for each, error in errors.items() if error <= errors[()] + TOLERANCE), ())
    error = float(np.max([errors[loop.in_place], error_of(loop, eager, LONG)]))
    return {"verdict": "right" if error <= TOLERANCE else "WRONG", "error": error, "in place": loop.in_place}


def compare(folders, eager, threads=THREADS, sessions=SESSIONS, prompts=PROMPTS):
    """A row for each side. One that is wrong is timed too, and one that fails to run says why."""
    rows, loops = {}, {}
    for name, folder in folders.items():
        try:
            loop = AnyLoop(folder, threads)
            rows[name] = bind_best(loop, eager)
        except Exception as error:
            if name == "exportkit":
                raise
            rows[name] = {"verdict": f"does not run: {_last_line(error)}"}
        else:
            loops[name] = [loop]
    for turn in range(1, sessions):  # the earliest sessions are the slowest, so the order alternates
        for name in list(loops)[:: -1 if turn % 2 else 1]:
            loops[name].append(AnyLoop(folders[name], threads, loops[name][0].in_place))
    if rows["exportkit"]["verdict"] != "right":
        raise RuntimeError(f"Our graph does not give eager's logits: {rows['exportkit']}")

    def measure(task, sides, rounds):
        for name, times in summary(in_turns(sides, rounds), "exportkit").items():
            rows[name][task] = {"ms": round(1e3 * times["seconds"], 2), "ratio": round(times["ratio"], 3)}

    if prompts:
        measure("prefill", {name: partial(each[0].seconds, [IDS[:LONG]]) for name, each in loops.items()}, prompts)
    for past in (SHORT, LONG):
        steps = {name: [partial(loop.seconds, IDS[:STEPS, None], past) for loop in loops[name]] for name in loops}
        measure(f"decode after {past}", {name: rotating(each) for name, each in steps.items()}, 7 * sessions)
    return rows


def run_family(family, beside=(), **settings):
    source = checkpoint(family)
    builder = "builder-gemma3" if family == "gemma3_text" else "builder"
    peers = {"builder": peer_export(builder, builder_checkpoint(family)), "mobius": peer_export("mobius", source)}
    missing = {tool: {"verdict": why} for tool, why in peers.items() if isinstance(why, str)}
    others = {tool: peers[tool] for tool in peers if tool not in missing} | {str(each): each for each in beside}
    with tempfile.TemporaryDirectory() as scratch:
        ours = exportkit.export(source, Path(scratch, family), check=False).path
        return compare({"exportkit": ours} | others, eager_logits(source), **settings) | missing


def run():
    return {f"family {family}": run_family(family) for family in FAMILIES}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    parser.add_argument("--threads", type=int, default=THREADS, help="with 1, times are the process's CPU time")
    parser.add_argument("--sessions", type=int, default=SESSIONS, help="for each side; each adds 7 rounds of decoding")
    parser.add_argument("--prompts", type=int, default=PROMPTS, help="the rounds of prefill, or 0")
    parser.add_argument("--beside", type=Path, action="append", default=[], help="another export to time")
    settings = vars(parser.parse_args())
    for family in settings.pop("families"):
        rows = run_family(family, **settings)
        print(family, *(f"  {name}: {json.dumps(row)}" for name, row in rows.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
