"""A quantized checkpoint is read as the model that it stands for, or refused by name."""

import functools
import json

import pytest
import torch
from helpers import assert_all_passed, edit_json, slow_if, tokens
from quantized_checkpoints import (
    BNB_LEVELS,
    Awq,
    BitsAndBytes,
    Compressed,
    Fp8,
    Gptq,
    Mxfp4,
    save_quantized,
    save_tensors,
)
from safetensors.torch import load_file

import exportkit
from exportkit import InputError
from exportkit.loading.codes import Coded
from exportkit.loading.source import open_source
from models.tiny import tiny_model

DOWN = "model.layers.0.mlp.down_proj"  # 64 outputs and 96 inputs


@functools.cache
def small(model_type="llama"):
    settings = {"gpt_oss": {"layer_types": ["full_attention"]}, "qwen3_moe": {"num_experts": 2}}.get(model_type, {})
    return tiny_model(model_type, **{"n_layer" if model_type == "gpt2" else "num_hidden_layers": 1}, **settings)


def assert_reads_as(folder, model):
    source = open_source(folder)
    torch.testing.assert_close(source.eager().state_dict(), model.state_dict(), rtol=0, atol=0)
    return source


def edit_tensors(folder, change):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_tensors(tensors, folder)


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


CODED = [
    Gptq(),
    Gptq(desc_act=True, sym=False),
    Gptq(bits=2, group_size=64, desc_act=True, checkpoint_format="gptq_v2"),
    Gptq(bits=3, sym=False),
    Gptq(bits=8, group_size=-1, sym=False),
    Awq(),
    Awq(version="gemv"),
    Compressed(),
    Compressed(symmetric=False, actorder="group"),
    Compressed(num_bits=3, strategy="channel", symmetric=False),
    Compressed(num_bits=8, strategy="channel", symmetric=False, packed=False),
    Compressed(num_bits=8, strategy="tensor", packed=False),
    Compressed(strategy="block", block_structure=(24, 40), symmetric=False, packed=False),
    BitsAndBytes(),
    BitsAndBytes("fp4", double_quant=True, storage=torch.bfloat16),
    BitsAndBytes(double_quant=True, blocksize=16),
]
WRITERS = [
    *CODED,
    Compressed(8, "float", "channel"),
    Compressed(8, "float", "block", block_structure=(24, 40)),
    Compressed(4, "float", "tensor_group", group_size=16),
    Compressed(4, "float"),
    Fp8((24, 40)),
    Fp8(None),
]


@pytest.mark.parametrize("writer", WRITERS, ids=str)
def test_a_matrix_whole_in_parts_and_as_codes(writer, tmp_path):
    model = save_quantized(small(), tmp_path, writer)
    expected = model.get_submodule(DOWN).weight.detach()
    assert 0 < (expected - small().get_submodule(DOWN).weight).norm() < 0.7 * expected.norm()
    (matrix,) = assert_reads_as(tmp_path, model).skeleton().weights[f"{DOWN}.weight"].parts
    for index in [
        (slice(5, 43),),
        (slice(None), slice(32, 64)),
        (slice(33, 200), slice(11, 75)),
        (slice(1, None, 3), slice(-1, None)),
        (slice(7, 7),),
    ]:
        assert torch.equal(matrix.read(index), expected[index])
    assert isinstance(matrix, Coded) == (writer in CODED)
    if writer in CODED:
        coding, (codes, scales, zeros) = matrix.coding, matrix.codes(slice(9, 70))
        assert (codes.dtype, scales.dtype) == (torch.uint8, torch.float32)
        assert int(codes.max()) < 2**coding.bits
        blocks = torch.arange(96) // coding.block
        numbers = codes - zeros[:, blocks] if coding.levels == "integer" else BNB_LEVELS[coding.levels][codes.long()]
        assert torch.equal(numbers * scales[:, blocks], expected[9:, list(coding.order or range(96))])


@pytest.mark.parametrize(
    ("model_type", "writer"),
    [
        ("gpt2", Gptq(desc_act=True)),
        ("gpt2", BitsAndBytes()),
        ("qwen3_moe", Awq()),
        ("qwen3_moe", Compressed()),
        ("qwen3_moe", Fp8()),
        ("gpt_oss", Mxfp4()),
        ("gpt_oss", Fp8((24, 40))),
        ("gpt_oss", Fp8(None)),
    ],
    ids=str,
)
def test_transposed_layers_and_experts(model_type, writer, tmp_path):
    assert_reads_as(tmp_path, save_quantized(small(model_type), tmp_path, writer))


@pytest.mark.parametrize("writer", slow_if(WRITERS, lambda each: each != Gptq(desc_act=True, sym=False)), ids=str)
def test_the_export_is_the_dequantized_model(writer, tmp_path, out):
    model = save_quantized(small(), tmp_path / "source", writer)
    exported = exportkit.export(tmp_path / "source", out)
    assert_all_passed(exported.report)
    assert any("reference is its dequantized model" in note for note in exported.notes)
    assert "quantization_config" not in (out / "config.json").read_text()
    options = {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(exportkit.load(out).generate(tokens(1, 6), **options), model.generate(tokens(1, 6), **options))


def test_settings_in_a_file_of_their_own_and_biases_of_zeros(tmp_path):
    model = save_quantized(small(), tmp_path, Gptq())
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": false}')
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(64)}))
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{DOWN}.g_idx"))
    assert_reads_as(tmp_path, model)
    edit_tensors(tmp_path, lambda tensors: tensors[f"{DOWN}.bias"].fill_(1))
    with pytest.raises(InputError, match=f"{DOWN}.bias, which LlamaForCausalLM would drop"):
        open_source(tmp_path).eager()
