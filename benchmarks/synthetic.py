"""bf16 checkpoints of any size with arbitrary weights, made a shard at a time."""

import json

import torch
import transformers
from safetensors.torch import save_file

_SHARD = 2**29  # elements


def llama(width, inner, layers, vocabulary=128_256, tied=True):
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return transformers.LlamaConfig(tie_word_embeddings=tied, **sizes, **heads)


def mixtral(width, inner, layers, experts, chosen, vocabulary=32_000):
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 4}
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return transformers.MixtralConfig(num_local_experts=experts, num_experts_per_tok=chosen, **sizes, **heads)


def _shapes(config):
    """Under the names of published checkpoints, which hold each expert's matrices apart."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim < 3:
            yield name.replace("mlp.gate.", "block_sparse_moe.gate."), parameter.shape
            continue
        matrices = ("w1", "w3") if name.endswith("gate_up_proj") else ("w2",)
        for expert in range(len(parameter)):
            for matrix, part in zip(matrices, parameter[expert].chunk(len(matrices)), strict=True):
                yield f"{name.split('mlp.')[0]}block_sparse_moe.experts.{expert}.{matrix}.weight", part.shape


def synthesize(folder, config):
    """Returns the number of parameters."""
    config.save_pretrained(folder)
    shapes, weight_map, shard = dict(_shapes(config)), {}, {}
    noise = (0.02 * torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0))).bfloat16()
    for index, (name, shape) in enumerate(shapes.items(), 1):
        values = noise.roll(4099 * index).repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
        shard[name] = values + 1 if len(shape) == 1 else values.clone()
        if index == len(shapes) or sum(each.numel() for each in shard.values()) >= _SHARD:
            save_file(shard, folder / f"model-{index}.safetensors")
            weight_map |= dict.fromkeys(shard, f"model-{index}.safetensors")
            shard = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return sum(shape.numel() for shape in shapes.values())
