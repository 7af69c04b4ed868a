"""transformers' own FP8 and MXFP4 code. Its MXFP4 quantizer needs a GPU, so there it only reads, and any bytes do."""

import types

import torch
import transformers
from helpers import edit_json, save_checkpoint
from quantized_checkpoints import save_tensors
from safetensors.torch import load_file
from saving import run, small
from transformers.integrations.finegrained_fp8 import Fp8Quantize


def random_mxfp4(key, weight):
    experts, inputs, outputs = weight.shape
    shape = (experts, outputs, inputs // 32)
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(120, 125, shape)
    return {f"{key}_blocks": blocks.to(torch.uint8), f"{key}_scales": scales.to(torch.uint8)}


def write(folder, model_type, method, **settings):
    config = (transformers.FineGrainedFP8Config if method == "fp8" else transformers.Mxfp4Config)(**settings)
    save_checkpoint(small(model_type), folder)
    tensors = {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if method == "fp8" and key.endswith("proj.weight"):
            tensors |= Fp8Quantize(types.SimpleNamespace(quantization_config=config)).convert({key: weight.clone()})
        else:
            tensors |= (
                random_mxfp4(key, weight) if method == "mxfp4" and key.endswith("proj") else {key: weight.clone()}
            )
    save_tensors(tensors, folder)
    edit_json(folder / "config.json", quantization_config=config.to_dict())
    options = {"dtype": torch.float32, "quantization_config": type(config)(**settings, dequantize=True)}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options).float()


run(write)
