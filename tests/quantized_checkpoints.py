"""Save a tiny model in a quantization scheme, with none of the scheme's library.

`save_quantized(model, folder, writer)` returns the model that the folder stands for. A writer rounds each matrix to
its nearest codes. tests/loading/test_scheme_libraries.py holds the readers against the libraries' own files.
"""

import copy
import json
import re
from dataclasses import dataclass

import numpy as np
import torch
from helpers import save_checkpoint
from safetensors.torch import load_file, save_file

# The matrices of the layers, but for routers, which the libraries leave alone too.
PROJECTIONS = r"\.\d+\..*(?<!\.gate)(?<!router)(?<!_gate)\.weight$"


def pack(fields, bits):
    """Each row's fields end to end in int32 words, from the lowest bit on."""
    stream = (fields.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1).reshape(
        len(fields), -1
    )
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32))


def groups_of(columns, size, shuffled=False):
    """Each column's group. A size of -1 is the whole row."""
    groups = torch.arange(columns) // (columns if size == -1 else size)
    return groups[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))] if shuffled else groups


def to_integers(weight, bits, groups, symmetric):
    """Unsigned codes, fp16 scales and zero points for each group, and the values that they stand for."""
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0)
    top = 2**bits - 1
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).clamp(min=1e-4).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes.long(), scales, zeros.long(), (codes - zeros[:, groups]) * scales[:, groups].float()


class Writer:
    """`settings()` is the quantization_config. `write(key, weight)` gives the stored tensors and their values."""

    targets = PROJECTIONS


@dataclass
class Gptq(Writer):
    bits: int = 4
    group_size: int = 32
    desc_act: bool = False
    sym: bool = True
    checkpoint_format: str = "gptq"

    def settings(self):
        return {"quant_method": "gptq", **vars(self)}

    def write(self, key, weight):
        groups = groups_of(weight.shape[1], self.group_size, self.desc_act)
        codes, scales, zeros, values = to_integers(weight, self.bits, groups, self.sym)
        tensors = {
            "qweight": pack(codes, self.bits).T,
            "qzeros": pack(zeros.T - int(self.checkpoint_format == "gptq"), self.bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }
        return beside(key, tensors), values


def beside(key, tensors):
    return {key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()}


def save_tensors(tensors, folder):
    tensors = {key: each.clone(memory_format=torch.contiguous_format) for key, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_quantized(model, folder, writer):
    """Saves the model with a tokenizer, and returns the dequantized model. `model` is left as it is."""
    save_checkpoint(model, folder)
    transposed = {f"{path}.weight" for path, module in model.named_modules() if type(module).__name__ == "Conv1D"}
    stored, plain = {}, {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    for key, weight in plain.items():
        if weight.ndim > 1 and re.search(writer.targets, key):
            tensors, values = writer.write(key, weight.T if key in transposed else weight)
            plain[key] = values.T if key in transposed else values
            stored |= tensors
        else:
            stored[key] = weight
    save_tensors(stored, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": writer.settings()}))
    plain = {key: each.contiguous() for key, each in plain.items()}
    config = copy.deepcopy(model.config)
    return type(model).from_pretrained(None, config=config, state_dict=plain, attn_implementation="eager").eval()
