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
from torch.nn.functional import pad

from exportkit.loading.schemes.bitsandbytes import LEVELS

# The matrices of the layers, but for routers, which the libraries leave alone too.
PROJECTIONS = r"\.\d+\..*(?<!\.gate)(?<!router)(?<!_gate)\.weight$"
STACKED_EXPERTS = r"experts\.(gate_up|down)_proj$"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BNB_LEVELS = {name: torch.tensor(levels) for name, levels in LEVELS.items()}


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


@dataclass
class Awq(Writer):
    group_size: int = 32
    version: str = "gemm"

    def settings(self):
        return {"quant_method": "awq", "bits": 4, "zero_point": True, **vars(self)}

    def write(self, key, weight):
        groups = groups_of(weight.shape[1], self.group_size)
        codes, scales, zeros, values = to_integers(weight, 4, groups, symmetric=False)
        if self.version == "gemv":
            padding = (0, -scales.shape[1] % (8 * max(1, 128 // self.group_size)))
            tensors = {
                "qweight": pack(codes, 4),
                "qzeros": pack(pad(zeros, padding), 4),
                "scales": pad(scales, padding),
            }
        else:
            order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            tensors = {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T}
        return beside(key, tensors), values


def largest(weight, block):
    """The largest magnitude in each block of the last two axes, and a function that spreads one value over each."""
    (rows, columns), (height, width) = weight.shape[-2:], block
    padded = pad(weight.abs(), (0, -columns % width, 0, -rows % height))
    tops = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).amax((-3, -1)).clamp(min=1e-4)
    return tops, lambda each: each.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]


def to_fp8(weight, block):
    tops, spread = largest(weight, block)
    codes = (weight / spread(tops / 448)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, tops / 448, codes.float() * spread(tops / 448)


def nearest(values, levels):
    return (values[..., None] - levels).abs().argmin(-1)


def to_fp4(weight, scales):
    """Bytes of two E2M1 codes, and the values. There is a scale for each element."""
    codes = nearest(weight / scales, E2M1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), E2M1[codes] * scales


def to_mxfp4(weight):
    tops, spread = largest(weight, (1, 32))
    powers = (tops / 6).log2().ceil()
    codes, values = to_fp4(weight, spread(2**powers))
    return codes, (powers + 127).to(torch.uint8), values


@dataclass
class Compressed(Writer):
    """`type` float has FP8, and with 4 bits NVFP4 for the strategy tensor_group, or else MXFP4."""

    num_bits: int = 4
    type: str = "int"
    strategy: str = "group"
    group_size: int | None = 32
    block_structure: tuple[int, int] | None = None
    symmetric: bool = True
    actorder: str | None = None
    packed: bool = True

    def group(self, *targets):
        weights = {name: value for name, value in vars(self).items() if name != "packed"}
        weights["group_size"] = self.group_size if "group" in self.strategy else None
        return {"targets": targets, "weights": weights}

    def settings(self):
        format = "pack-quantized" if self.packed else "int-quantized"
        if self.type == "float":
            fp4 = "nvfp4" if self.strategy == "tensor_group" else "mxfp4"
            format = "float-quantized" if self.num_bits == 8 else f"{fp4}-pack-quantized"
        return {
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": self.group("Linear")},
            "ignore": ["lm_head"],
        }

    def write(self, key, weight):
        rows, columns = weight.shape
        blocks = {"tensor": (rows, columns), "channel": (1, columns), "block": self.block_structure}
        write = self._floats if self.type == "float" else self._integers
        tensors, values = write(weight, blocks.get(self.strategy, (1, self.group_size)))
        if self.strategy == "tensor":
            tensors["weight_scale"] = tensors["weight_scale"].flatten()
        return beside(key, tensors), values

    def _floats(self, weight, block):
        if self.num_bits == 8:
            codes, scales, values = to_fp8(weight, block)
            return {"weight": codes, "weight_scale": scales}, values
        if self.strategy == "group":
            codes, scales, values = to_mxfp4(weight)
            return {"weight_packed": codes, "weight_scale": scales}, values
        tops, spread = largest(weight, block)
        divisor = (448 * 6 / tops.max()).view(1)
        scales = (tops / 6 * divisor).clamp(max=448).to(torch.float8_e4m3fn)
        codes, values = to_fp4(weight, spread(scales.float() / divisor))
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor}, values

    def _integers(self, weight, block):
        middle, groups = 2 ** (self.num_bits - 1), groups_of(weight.shape[1], block[1], self.actorder == "group")
        if block[0] == 1:
            codes, scales, zeros, values = to_integers(weight, self.num_bits, groups, self.symmetric)
        else:
            tops, spread = largest(weight, block)
            scales, zeros = tops / (middle - 1), torch.full_like(tops, middle - (not self.symmetric))
            codes = (weight / spread(scales) + spread(zeros)).round()
            values = (codes - spread(zeros)) * spread(scales)
        tensors = {"weight_scale": scales}
        if self.packed:
            tensors |= {"weight_packed": pack(codes, self.num_bits), "weight_shape": torch.tensor(weight.shape)}
        else:
            tensors["weight"] = (codes - middle).to(torch.int8)
        if not self.symmetric:
            is_packed = self.packed and block[0] == 1
            signed = (zeros - middle).to(torch.int8)
            tensors["weight_zero_point"] = pack(zeros.T, self.num_bits).T if is_packed else signed
        if self.actorder == "group":
            tensors["weight_g_idx"] = groups.int()
        return tensors, values


@dataclass
class Fp8(Writer):
    weight_block_size: tuple[int, int] | None = (32, 32)

    def settings(self):
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", **vars(self)}

    targets = rf"{PROJECTIONS}|{STACKED_EXPERTS}"

    def write(self, key, weight):
        codes, scales, values = to_fp8(weight, self.weight_block_size or weight.shape[-2:])
        return {key: codes, f"{key}_scale_inv": scales if self.weight_block_size else scales[..., 0, 0]}, values


@dataclass
class Mxfp4(Writer):
    """For gpt_oss."""

    targets = STACKED_EXPERTS

    def settings(self):
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

    def write(self, key, weight):
        codes, scales, values = to_mxfp4(weight.mT)
        return {f"{key}_blocks": codes.unflatten(-1, (-1, 16)), f"{key}_scales": scales}, values.mT


@dataclass
class BitsAndBytes(Writer):
    quant_type: str = "nf4"
    double_quant: bool = False
    storage: torch.dtype = torch.uint8
    blocksize: int = 64

    def settings(self):
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": self.quant_type,
            "bnb_4bit_use_double_quant": self.double_quant,
            "bnb_4bit_quant_storage": str(self.storage).removeprefix("torch."),
        }

    def write(self, key, weight):
        levels, flat = BNB_LEVELS[self.quant_type], weight.reshape(1, -1)
        state = {"quant_type": self.quant_type, "blocksize": self.blocksize, "dtype": "float32", "shape": weight.shape}
        scales, spread = largest(flat, (1, self.blocksize))
        tensors = {"absmax": scales[0], "quant_map": levels}
        if self.double_quant:
            offset, steps = float(scales.mean()), torch.linspace(-1, 1, 256) ** 3
            outer, spread_outer = largest(scales - offset, (1, 256))
            places = nearest((scales - offset) / spread_outer(outer), steps)
            scales = steps[places] * spread_outer(outer) + offset
            tensors |= {"absmax": places[0].to(torch.uint8), "nested_absmax": outer[0], "nested_quant_map": steps}
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
        codes = nearest(flat / spread(scales), levels)[0]
        described = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        tensors[f"quant_state.bitsandbytes__{self.quant_type}"] = described
        packed = (16 * codes[::2] + codes[1::2]).to(torch.uint8).view(self.storage)[:, None]
        values = (levels[codes] * spread(scales)).view(weight.shape)
        return {key: packed} | {f"{key}.{name}": each for name, each in tensors.items()}, values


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
