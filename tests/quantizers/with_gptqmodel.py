"""GPTQModel calibrates, saves and loads the whole model."""

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from helpers import save_checkpoint, tokens
from saving import run, small


def write(folder, lopsided=False, **settings):
    model = small()
    if lopsided:  # a row with no negative weight has a zero point of 0
        model.model.layers[0].mlp.down_proj.weight.data[::3].abs_()
    plain = save_checkpoint(model, folder.with_name(f"{folder.name}-plain"))
    quantizer = GPTQModel.load(str(plain), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    rows = [tokens(1, 64, seed) for seed in range(8)]
    quantizer.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows])
    quantizer.save(str(folder))
    options = {"device": "cpu", "backend": BACKEND.TORCH, "attn_implementation": "eager"}
    model = GPTQModel.load(str(folder), dtype=torch.float16, **options).model.float()  # bf16 would round the scales
    for path, layer in list(model.named_modules()):
        if hasattr(layer, "qweight"):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            plain.weight.data = layer.dequantize_weight().T
            model.set_submodule(path, plain)
    return model


run(write)
