"""Time and memory against size, on synthetic bf16 Llama checkpoints. Needs 20 GB of disk and 18 GB of memory."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.support import EXPORT, graph_bytes, measured

SIZES = {"0.3B": (1024, 3072, 14), "1B": (2048, 6144, 15), "3B": (3072, 8192, 27)}  # width, MLP width, layers


def synthesize(folder, width, inner, layers):
    """A shard for each tensor, so that making the checkpoint takes little memory too."""
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
        **heads,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).named_parameters()}
    noise = (0.02 * torch.randn(2**22 + 1)).bfloat16()
    for index, (name, shape) in enumerate(shapes.items()):
        values = noise.roll(index).repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
        save_file({name: values + 1 if len(shape) == 1 else values}, folder / f"{name}.safetensors")
    weight_map = {name: f"{name}.safetensors" for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return sum(shape.numel() for shape in shapes.values())


def run():
    results = {}
    for name, shape in SIZES.items():
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "source"), Path(scratch, "out")
            row = results[name] = {"parameters": synthesize(source, *shape)}
            row["int8"] = measured([*EXPORT, source, "-o", out, "--no-check", "--quantize", "int8"])
            row["fp32"] = measured([*EXPORT, source, "-o", out, "--no-check", "--force"])
            row["bytes"] = graph_bytes(out)
            moved = out.rename(out.with_name("moved"))
            scenarios = ["--scenario", "long-prompt", "--scenario", "second-turn-padded"]
            row["check"] = measured([sys.executable, "-m", "exportkit", "check", moved, *scenarios])
    return {"scale": results}
