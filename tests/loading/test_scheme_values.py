"""Fixed bytes, and the values that each scheme's own library gives for them. No writer of ours has a part in these."""

import json

import pytest
import torch
from quantized_checkpoints import BNB_LEVELS, save_tensors

from exportkit.loading.checkpoint import Checkpoint
from exportkit.loading.files import stored_tensors
from exportkit.loading.schemes import dequantized


def noise(dtype, *shape):
    size = torch.Size(shape).numel() * dtype.itemsize
    return (torch.arange(size) ** 2 // 7 * 37 % 251).to(torch.uint8).view(dtype).view(shape)


def steps(*shape):
    return (1 + torch.arange(torch.Size(shape).numel()).view(shape) % 7) / 4


def gptq(bits, **settings):
    tensors = {"qweight": noise(torch.int32, 2 * bits, 32), "scales": steps(2, 32), "g_idx": torch.arange(64).int() % 2}
    tensors["qzeros"] = noise(torch.int32, 2, bits)
    return {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False, **settings}, tensors


def compressed(tensors, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}, tensors


def bitsandbytes(levels):
    state = json.dumps({"quant_type": levels, "blocksize": 64, "dtype": "float32", "shape": [32, 64]})
    return {"load_in_4bit": True}, {
        "weight": noise(torch.uint8, 1024, 1),
        "weight.absmax": steps(32),
        "weight.quant_map": BNB_LEVELS[levels],
        f"weight.quant_state.bitsandbytes__{levels}": torch.tensor(list(state.encode()), dtype=torch.uint8),
    }


FILES = {
    "gptq": gptq(4),
    "gptq_v2": gptq(4, checkpoint_format="gptq_v2"),
    "gptq, 3 bits": gptq(3),
    "awq": (
        {"quant_method": "awq", "group_size": 32},
        {"qweight": noise(torch.int32, 64, 4), "qzeros": noise(torch.int32, 2, 4), "scales": steps(2, 32)},
    ),
    "packed": compressed(
        {
            "weight_packed": noise(torch.int32, 32, 8),
            "weight_shape": torch.tensor([32, 64]),
            "weight_scale": steps(32, 2),
            "weight_zero_point": noise(torch.int32, 4, 2),
        },
        num_bits=4,
        group_size=32,
        symmetric=False,
    ),
    "nvfp4": compressed(
        {
            "weight_packed": noise(torch.uint8, 32, 32),
            "weight_scale": steps(32, 4).to(torch.float8_e4m3fn),
            "weight_global_scale": torch.tensor([2.0]),
        },
        num_bits=4,
        type="float",
        strategy="tensor_group",
        group_size=16,
    ),
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [4, 32]},
        {
            "weight": (noise(torch.uint8, 32, 64) & 0x8F | 0x40).view(torch.float8_e4m3fn),
            "weight_scale_inv": steps(8, 2),
        },
    ),
    "mxfp4": (
        {"quant_method": "mxfp4"},
        {"weight_blocks": noise(torch.uint8, 1, 64, 1, 16), "weight_scales": 125 + noise(torch.uint8, 1, 64, 1) % 5},
    ),
    "nf4": bitsandbytes("nf4"),
    "fp4": bitsandbytes("fp4"),
}
PLACES = ([10, 10, 21, 21, 5, 30], [10, 21, 42, 53, 63, 1])  # rows and columns
# From GPTQModel 7.7.0, AutoAWQ 0.2.9, compressed-tensors 0.21.0, transformers 5.27.1 and bitsandbytes 0.51.0.
VALUES = {
    "gptq": [13.0, -2.25, -0.25, 3.75, -7.5, 1.75],
    "gptq_v2": [-2.0, -2.0, 0.0, 5.0, -6.75, 3.5],
    "gptq, 3 bits": [2.0, -1.5, 0.25, -3.75, 1.5, 5.25],
    "awq": [1.0, 1.0, -3.75, 7.5, 5.25, 1.5],
    "packed": [-12.25, -14.0, -1.0, 4.5, -11.25, 7.5],
    "nvfp4": [2.25, 1.75, 0.0, -0.75, 0.375, -0.125],
    "fp8": [8.75, -4.0625, -4.0625, 4.6875, -3.75, 1.0],
    "mxfp4": [2.0, -6.0, -3.0, 0.0, -1.0, 0.125],
    "nf4": [-0.2844414, -0.5250731, -0.0227625, 0.25, 0.0, 0.0596852],
    "fp4": [0.3333333, 0.6666667, 0.0416667, -0.0625, 0.375, 0.0],
}


@pytest.mark.parametrize("case", FILES)
def test_known_values(case, tmp_path):
    settings, tensors = FILES[case]
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    save_tensors({f"layer.{key}": each for key, each in tensors.items()}, tmp_path)
    plain, _ = dequantized(Checkpoint(tmp_path), stored_tensors([tmp_path / "model.safetensors"]), torch.nn.Module())
    assert list(plain) == ["layer.weight"]
    assert plain["layer.weight"].load().view(32, 64)[PLACES].tolist() == pytest.approx(VALUES[case], abs=1e-6)
