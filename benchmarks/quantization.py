"""Size, quality and decoding speed of quantized SmolLM2, on the held-out text."""

from functools import partial

import torch
import transformers

from benchmarks.peers import checkpoint, exported
from benchmarks.support import Loop, graph_bytes, in_turns, ours, summary
from exportkit.tasks.texts import read


def run():
    folders = {
        "builder fp32": exported("builder"),
        "exportkit int8": ours("--quantize", "int8"),
        "builder int8": exported("builder-int8"),
        "exportkit int4": ours("--quantize", "int4"),
        "builder int4, k_quant_mixed": exported("builder-int4-mixed"),
        "builder int4": exported("builder-int4"),
    }
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint())(read("held_out"), return_tensors="pt").input_ids[
        :, :512
    ]
    with torch.no_grad():
        eager = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
        expected = eager(ids).logits[0].log_softmax(-1)
    loops, quality = {name: Loop(folder) for name, folder in folders.items()}, {}
    for name, loop in loops.items():
        found = torch.tensor(loop.logits(ids.numpy())[0]).log_softmax(-1)
        quality[name] = {
            "bytes": graph_bytes(folders[name]),
            "kl": float((expected.exp() * (expected - found)).sum(-1).mean()),
            "top1": float((expected.argmax(-1) == found.argmax(-1)).float().mean()),
        }
    seconds = in_turns({name: partial(loop.seconds, 1, 128, steps=12) for name, loop in loops.items()}, 21)
    peers = {"exportkit int8": "builder int8", "exportkit int4": "builder int4, k_quant_mixed"}
    for name, peer in peers.items():
        quality[name]["ratio to peer"] = summary(seconds, peer)[name]["ratio"]
    return {"quantization": {name: row | quality[name] for name, row in summary(seconds, "builder fp32").items()}}
