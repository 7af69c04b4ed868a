"""transformers has bitsandbytes quantize the model, saves it, loads it again and has it dequantized."""

import torch
import transformers
from helpers import save_checkpoint
from saving import run, small


def write(folder, model_type="llama", sizes=None, **settings):
    plain = save_checkpoint(small(model_type, **sizes or {}), folder.with_name(f"{folder.name}-plain"))
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in settings.items()})
    load, options = transformers.AutoModelForCausalLM.from_pretrained, {"dtype": torch.float32, "device_map": "cpu"}
    save_checkpoint(load(plain, quantization_config=config, **options), folder)
    model = load(folder, attn_implementation="eager", **options)
    model.dequantize()
    return model


run(write)
