"""Each scheme's files as its own library writes them, against what that library computes from them."""

import functools
import json
import os

import pytest
import torch
from helpers import ROOT, assert_close, run_python, tokens

from benchmarks.peers import CACHE
from exportkit.loading.source import open_source

pytestmark = pytest.mark.interop


def weights(*targets, activations=None, **settings):
    return {"targets": targets or ["Linear"], "weights": settings, "input_activations": activations}


def one_group(format=None, **settings):
    return {"groups": {"group_0": weights(**settings)}, "format": format}


INT8, FP8 = {"num_bits": 8, "strategy": "tensor"}, {"num_bits": 8, "type": "float", "strategy": "tensor"}
CASES = {
    "gptqmodel": {
        "4": {"bits": 4, "group_size": 32},
        "4-act-order": {"bits": 4, "group_size": 32, "desc_act": True, "sym": False},
        "4-zero-points-of-0": {"bits": 4, "group_size": 32, "sym": False, "lopsided": True},
        "3-zero-points-of-0": {"bits": 3, "group_size": 64, "sym": False, "lopsided": True},
        "2-v2": {"bits": 2, "group_size": 32, "sym": False, "format": "gptq_v2", "lopsided": True},
        "8-rows": {"bits": 8, "group_size": -1, "sym": False, "act_group_aware": False},
        "dynamic": {"bits": 4, "group_size": 32, "dynamic": {"-:.*up_": {}, "+:.*mlp": {"bits": 8, "group_size": 64}}},
    },
    "autogptq": {
        "2": {"bits": 2, "group_size": 32},
        "3": {"bits": 3, "group_size": 32, "sym": False, "desc_act": True},
        "4": {"bits": 4, "group_size": 48, "sym": False, "desc_act": True},
        "8": {"bits": 8, "group_size": -1, "sym": False},
        "gpt2": {"bits": 4, "group_size": 32, "model_type": "gpt2"},
    },
    "autoawq": {
        f"{version}-{size}": {"version": version, "group_size": size}
        for version in ("gemm", "gemv")
        for size in (32, 64)
    },
    "bitsandbytes": {
        "nf4": {"quant_type": "nf4"},
        "fp4": {"quant_type": "fp4"},
        "double": {"quant_type": "nf4", "use_double_quant": True, "sizes": {"intermediate_size": 416}},
        "storage": {"quant_type": "fp4", "use_double_quant": True, "quant_storage": "bfloat16"},
        "gpt2": {"quant_type": "nf4", "model_type": "gpt2"},
    },
    "transformers": {
        "fp8": {"model_type": "llama", "method": "fp8", "weight_block_size": [16, 32]},
        "fp8-whole": {"model_type": "llama", "method": "fp8", "weight_block_size": None},
        "fp8-powers": {"model_type": "llama", "method": "fp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"},
        "fp8-experts": {"model_type": "qwen3_moe", "method": "fp8", "weight_block_size": [16, 32]},
        "mxfp4": {"model_type": "gpt_oss", "method": "mxfp4"},
    },
    "compressed_tensors": {
        "4": one_group(num_bits=4, group_size=32),
        "4-zero-points": one_group(num_bits=4, group_size=32, symmetric=False),
        "3-channel": one_group(num_bits=3, strategy="channel", symmetric=False),
        "8-packed": one_group(num_bits=8, strategy="channel"),
        "4-packed-tensor": one_group(num_bits=4, strategy="tensor", symmetric=False),
        "int8": one_group(num_bits=8, strategy="channel", symmetric=False, activations=INT8),
        "naive": one_group("naive-quantized", num_bits=4, strategy="block", block_structure=[16, 32]),
        "fp8": one_group(**FP8, activations=FP8) | {"kv_cache_scheme": FP8},
        "fp8-blocks": one_group(num_bits=8, type="float", strategy="block", block_structure=[24, 48]),
        "nvfp4": one_group(num_bits=4, type="float", strategy="tensor_group", group_size=16),
        "mxfp4": one_group(num_bits=4, type="float", group_size=32, scale_dtype="torch.uint8"),
        "mxfp8": one_group(num_bits=8, type="float", group_size=32, scale_dtype="torch.uint8"),
        "groups": {
            "groups": {
                "all": weights(num_bits=4, group_size=32),
                "mlp": weights("re:.*mlp.*proj", num_bits=8, type="float", strategy="channel"),
                "down": weights("model.layers.0.mlp.down_proj", num_bits=2, group_size=64, symmetric=False),
                "table": weights("Embedding", num_bits=8, strategy="channel"),
            },
            "ignore": ["re:.*k_proj"],
        },
    },
    "compressed_tensors-0.12.2": {
        "act-order": one_group("pack-quantized", num_bits=4, group_size=32, actorder="group"),
    },
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(library):
        root, (script, _, version) = tmp_path_factory.mktemp(library), library.partition("-")
        older = [CACHE / library.replace("_", "-")] if version else []
        paths = [ROOT, ROOT / "tests", *older, CACHE / "quantizers", CACHE / "quantizers" / "auto-gptq"]
        env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "GPTQMODEL_CPU_WORKERS": "2"}
        script = ROOT / "tests" / "quantizers" / f"with_{script}.py"
        return root, run_python(script, root, json.dumps(CASES[library]), env=env, cwd=root)

    return write


@pytest.mark.parametrize(("library", "case"), [(library, case) for library in CASES for case in CASES[library]])
def test_the_reference_is_the_librarys_own_model(library, case, written):
    root, result = written(library)
    assert (root / case / "logits.pt").is_file(), result.stderr[-3000:]
    source = open_source(root / case)
    assert any("reference is its dequantized model" in note for note in source.notes)
    assert not any("does not know" in note or "saves wrongly" in note for note in source.notes)
    model = source.eager()
    if case == "nvfp4":  # the library rounds what it dequantizes to bf16
        for weight in (each for each in model.model.layers.parameters() if each.ndim == 2):
            weight.copy_(weight.bfloat16())
    assert_close(model(tokens(2, 24)).logits, torch.load(root / case / "logits.pt"))
