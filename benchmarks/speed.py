"""fp32 SmolLM2 in a plain onnxruntime loop: decoding, the first token, and size."""

from functools import partial

from benchmarks.peers import exported
from benchmarks.support import Loop, graph_bytes, in_turns, ours, summary


def run():
    folders = {"exportkit": ours(), "builder": exported("builder"), "mobius": exported("mobius")}
    results = {"bytes": {name: graph_bytes(folder) for name, folder in folders.items()}}
    loops = {name: Loop(folder) for name, folder in folders.items()}
    for loop in loops.values():
        loop.seconds(2048, 0)
    for past in (128, 2048):
        sides = {name: partial(loop.seconds, 1, past, steps=8) for name, loop in loops.items()}
        results[f"decode after {past}"] = summary(in_turns(sides, 21), "builder")
    del loops["exportkit"]
    loops |= {
        "exportkit --logits last": Loop(ours("--logits", "last")),
        "builder, last token": Loop(exported("builder-last")),
    }
    seconds = in_turns({name: partial(loop.seconds, 2048, 0) for name, loop in loops.items()}, 4)
    results["first of 2048"] = summary({name: times[1:] for name, times in seconds.items()}, "builder")
    return results
