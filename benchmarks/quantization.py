"""Size, quality and decoding speed of quantized SmolLM2, beside the builder and llama.cpp."""

from functools import partial

import torch

from benchmarks.gguf_peer import IMATRIX, LlamaLoop, gguf
from benchmarks.peers import SMOLLM2, exported
from benchmarks.quality import judge
from benchmarks.support import SESSIONS, Loop, graph_bytes, in_turns, ours, rotating, summary

PEERS = {
    "exportkit fp32": ("F16",),
    "exportkit int8": ("builder int8", "Q8_0"),
    "exportkit int4": ("builder int4, k_quant_mixed", "Q4_K_M" + IMATRIX, "Q4_0"),
}


@torch.no_grad()
def run():
    folders = {
        "builder fp32": exported("builder"),
        "exportkit fp32": ours(),
        "exportkit int8": ours("--quantize", "int8"),
        "builder int8": exported("builder-int8"),
        "exportkit int4": ours("--quantize", "int4"),
        "builder int4, k_quant_mixed": exported("builder-int4-mixed"),
        "builder int4": exported("builder-int4"),
    }
    files = {kind: gguf(SMOLLM2, kind) for kind in ("F16", "Q8_0", "Q4_K_M" + IMATRIX, "Q4_0")}
    sizes = {name: graph_bytes(each) for name, each in folders.items()}
    sizes |= {name: each.stat().st_size for name, each in files.items()}
    sides = {name: partial(Loop, each) for name, each in folders.items()}
    sides |= {name: partial(LlamaLoop, each) for name, each in files.items()}
    # the earliest sessions are the slowest, so the order alternates
    opened = [{name: sides[name]() for name in list(sides)[:: (-1) ** turn]} for turn in range(SESSIONS)]
    steps = {name: rotating([partial(each[name].seconds, 1, 128, steps=12) for each in opened]) for name in sides}
    seconds = in_turns(steps, 7 * SESSIONS)
    prompts = in_turns({name: partial(loop.seconds, 512, 0) for name, loop in opened[0].items()}, 5)
    found, kl = summary(seconds, "builder fp32"), judge(SMOLLM2)
    for name, row in found.items():
        row |= {"bytes": sizes[name], "ratio of a prompt": summary(prompts, "builder fp32")[name]["ratio"]}
        row |= {f"ratio to {peer}": summary(seconds, peer)[name]["ratio"] for peer in PEERS.get(name, ())}
        if "int" in name or name.startswith("Q"):
            loop = LlamaLoop(files[name], all_logits=True) if name in files else opened[0][name]
            row["kl"] = kl(lambda ids, loop=loop: loop.logits(ids.numpy()).copy())["kl"]
    return {"quantization": found}
