"""A quantized checkpoint is read as the model that it stands for, or refused by name."""

import functools
import json
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers
from helpers import assert_all_passed, assert_close, edit_json, needs_v5, slow_if, tokens
from quantized_checkpoints import (
    BNB_LEVELS,
    Awq,
    BitsAndBytes,
    Compressed,
    Fp8,
    Gptq,
    Mxfp4,
    Writer,
    save_quantized,
    save_tensors,
)
from safetensors.torch import load_file

import exportkit
from exportkit import InputError
from exportkit.loading.codes import Coded
from exportkit.loading.source import open_source
from models.tiny import tiny_config, tiny_model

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
        (slice(63, 64), slice(41, 42)),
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


EXPORTS = [
    ("llama", Gptq(desc_act=True, sym=False)),
    ("llama", Compressed(4, "float", "tensor_group", group_size=16)),
    ("gpt2", BitsAndBytes(double_quant=True)),
    ("mixtral", Awq()),
    ("qwen3_moe", Fp8((24, 40))),
    ("gpt_oss", Mxfp4()),
]


@pytest.mark.parametrize("case", slow_if(EXPORTS, lambda each: each != EXPORTS[0]), ids=str)
def test_the_export_is_the_dequantized_model(case, tmp_path, out):
    model_type, writer = case
    model = save_quantized(small(model_type), tmp_path / "source", writer)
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
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "gptq_model-4bit-32g.bin")
    (tmp_path / "model.safetensors").rename(tmp_path / "aside")
    assert_reads_as(tmp_path, model)
    (tmp_path / "aside").rename(tmp_path / "model.safetensors")
    edit_tensors(tmp_path, lambda tensors: tensors[f"{DOWN}.bias"].fill_(1))
    with pytest.raises(InputError, match=f"{DOWN}.bias, which LlamaForCausalLM would drop"):
        open_source(tmp_path).eager()


def test_a_leftover_file_of_settings_beside_plain_weights(tmp_path):
    small().save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"quant_method": "hqq"}')
    assert assert_reads_as(tmp_path, small()).notes == []


def test_settings_inside_a_text_config(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 28, "patch_size": 14}
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config("llama").to_dict())
    (writer := Awq()).targets = r"language_model.*proj\.weight"
    model = save_quantized(transformers.LlavaForConditionalGeneration(config), tmp_path, writer)
    saved = json.loads((tmp_path / "config.json").read_text())
    saved["text_config"]["quantization_config"] = saved.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert "quantization_config" not in assert_reads_as(tmp_path, model).config.to_json_string(use_diff=False)


@dataclass
class Mixed(Writer):
    """The first writer is for the MLP, and the second for attention."""

    writers: tuple[Writer, Writer]
    values: dict

    def settings(self):
        return self.writers[1].settings() | self.values

    def write(self, key, weight):
        return self.writers["mlp" not in key].write(key, weight)


WIDE = Compressed(8, "float", "channel")


@pytest.mark.parametrize(
    "writer",
    [
        Mixed((Gptq(8, 64), Gptq()), {"dynamic": {"-:lm_head": {}, "+:.*mlp": {"bits": 8, "group_size": 64}}}),
        Mixed(
            (WIDE, Compressed()), {"config_groups": {"a": Compressed().group("Linear"), "b": WIDE.group("re:.*mlp")}}
        ),
    ],
    ids=["gptq", "compressed-tensors"],
)
def test_modules_with_settings_of_their_own(writer, tmp_path):
    assert_reads_as(tmp_path, save_quantized(small(), tmp_path, writer))


def test_groups_of_unequal_sizes_are_read_but_have_no_coding(tmp_path):
    expected = save_quantized(small(), tmp_path, Gptq()).get_submodule(DOWN).weight.detach()
    edit_tensors(tmp_path, lambda tensors: tensors[f"{DOWN}.g_idx"][:1].fill_(2))
    scales = load_file(tmp_path / "model.safetensors")[f"{DOWN}.scales"].float()
    expected[:, 0] *= scales[2] / scales[0]
    (matrix,) = open_source(tmp_path).skeleton().weights[f"{DOWN}.weight"].parts
    assert_close(matrix.load(), expected)
    assert not isinstance(matrix, Coded)


@needs_v5
def test_parts_of_stacked_experts(tmp_path):
    key = "model.layers.0.mlp.experts.gate_up_proj"
    expected = save_quantized(small("gpt_oss"), tmp_path, Mxfp4()).get_parameter(key)
    index = (slice(2, 5), slice(17, 50), slice(3, 100))
    assert torch.equal(open_source(tmp_path).skeleton().weights[key].read(*index), expected[index])


def test_an_adapter_on_a_quantized_base(tmp_path):
    base = save_quantized(small(), tmp_path / "base", BitsAndBytes())
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    weight = open_source(tmp_path / "base", adapter=tmp_path / "adapter").skeleton().weights[f"{DOWN}.weight"]
    assert_close(weight.read(), adapted.merge_and_unload().get_submodule(DOWN).weight)
    assert not any(isinstance(part, Coded) for part in weight.parts)


def settings(**changes):
    return lambda folder: edit_settings(folder, **changes)


def group(**changes):
    each = Compressed().group("Linear")
    return settings(config_groups={"group_0": each | {"weights": each["weights"] | changes}})


def without(*names):
    return lambda folder: edit_tensors(folder, lambda tensors: [tensors.pop(f"{DOWN}.{name}") for name in names])


def changed(name, change):
    key = f"{DOWN}.{name}"
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({key: change(tensors.get(key))}))


ACTIVATIONS = Compressed().group("Linear") | {"input_activations": {"num_bits": 8}}
NOTES = [
    (Fp8(), changed("activation_scale", lambda _: torch.ones(())), "asks for its activations to be"),
    (Compressed(), settings(config_groups={"group_0": ACTIVATIONS}), "asks for its activations to be"),
    (Compressed(), changed("k_scale", lambda _: torch.ones(1)), "asks for its KV cache to be"),
    (Compressed(), settings(kv_cache_scheme={"num_bits": 8}), "asks for its KV cache to be"),
    (Gptq(), settings(iters=200), "does not know the quantization settings iters"),
    (Gptq(sym=False), changed("qzeros", lambda zeros: zeros | 15), "have zero points of 0"),
]


@pytest.mark.parametrize(("writer", "change", "words"), NOTES, ids=[each[2] for each in NOTES])
def test_the_summary_says_what_is_not_applied(writer, change, words, tmp_path):
    save_quantized(small(), tmp_path, writer)
    assert len(open_source(tmp_path).notes) == 1 + isinstance(writer, Fp8)
    change(tmp_path)
    source = open_source(tmp_path)
    source.eager()
    assert words in source.notes[1]


STATE = "weight.quant_state.bitsandbytes__nf4"
REFUSED = {
    "with hqq, which .* It reads awq, bitsandbytes": (Gptq(), settings(quant_method="hqq")),
    'gptq and checkpoint_format="marlin"': (Gptq(), settings(checkpoint_format="marlin")),
    "gptq and is_marlin_format=true": (Gptq(), settings(is_marlin_format=True)),
    'gptq and rotation="hadamard"': (Gptq(), settings(rotation="hadamard")),
    "gptq and bits=5": (Gptq(), settings(bits=5)),
    "gptq and group_size=0": (Gptq(), settings(group_size=0)),
    "a format and a checkpoint_format that differ": (Gptq(), settings(format="gptq_v2")),
    "config.json and the file beside it differ": (
        Gptq(),
        lambda folder: (folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}'),
    ),
    "are all 7, though it is symmetric": (Gptq(), settings(checkpoint_format="gptq_v2")),
    r"scales has the shape \[3, 64\], where its settings call for \[2, 64\]": (Gptq(), settings(group_size=64)),
    "down_proj.scales is missing": (Gptq(), without("scales")),
    "down_proj.g_idx is missing": (Gptq(desc_act=True), without("g_idx")),
    "names a group that has no scales": (Gptq(), changed("g_idx", lambda groups: groups + 1)),
    "down_proj.* belongs to no matrix": (Gptq(), without("qweight")),
    "down_proj.weight as well as its codes": (Gptq(), changed("weight", lambda _: torch.ones(64, 96))),
    'awq and version="exllama"': (Awq(), settings(version="exllama")),
    'awq and backend="llm-awq"': (Awq(), settings(backend="llm-awq")),
    "awq and a scaled activation": (Awq(), changed("act.scales", lambda _: torch.ones(96))),
    "scales is not for groups of 32": (Awq(version="gemv"), changed("scales", lambda each: each + 1)),
    "compressed-tensors and transform_config": (Compressed(), settings(transform_config={"config_groups": {"u": {}}})),
    "the sparsity format sparse-bitmask": (Compressed(), settings(sparsity_config={"format": "sparse-bitmask"})),
    'compressed-tensors and format="marlin-24"': (Compressed(), settings(format="marlin-24")),
    'compressed-tensors and type="codebook"': (Compressed(), group(type="codebook")),
    "compressed-tensors and dynamic=true": (Compressed(), group(dynamic=True)),
    "weight_packed has the shape": (Compressed(), group(num_bits=8)),
    "weight_zero_point is missing": (Compressed(), group(symmetric=False)),
    "weight_zero_point is not 0": (Compressed(symmetric=False), group(symmetric=True)),
    "weight_g_idx is missing": (Compressed(), group(actorder="group")),
    "need more than 4 bits": (Compressed(8, packed=False), group(num_bits=4)),
    "down_proj has codes or scales, and is in no config group": (Compressed(), settings(ignore=["re:.*down"])),
    "scales that were never applied": (Compressed(packed=False), changed("weight", torch.Tensor.float)),
    "down_proj.weight stored as I8": (Compressed(packed=False), without("weight_scale")),
    "down_proj.weight is stored as F8_E4M3, and has no scales": (WIDE, without("weight_scale")),
    "weight_scale_inv is missing": (Fp8(), without("weight_scale_inv")),
    "weight_scale_inv has the shape": (Fp8(), settings(weight_block_size=[16, 32])),
    "weight_scale_inv belongs to no matrix": (Fp8(), changed("weight", torch.Tensor.bfloat16)),
    'fp8 and weight_scale_semantics="inverse"': (Fp8(), settings(weight_scale_semantics="inverse")),
    'fp8 and expert_dtype="fp4"': (Fp8(), settings(expert_dtype="fp4")),
    "bitsandbytes and load_in_8bit=true": (BitsAndBytes(), settings(load_in_8bit=True)),
    "absmax is stored as U8, not as F32": (BitsAndBytes(double_quant=True), without("weight.nested_absmax")),
    "does not hold the levels of nf4": (BitsAndBytes(), changed("weight.quant_map", torch.neg)),
    "describes no matrix of nf4 codes": (BitsAndBytes(), changed(STATE, lambda text: text[1:])),
    "has 3,071 bytes": (BitsAndBytes(), changed("weight", lambda codes: codes[1:])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_misread_is_refused(message, tmp_path):
    writer, change = REFUSED[message]
    save_quantized(small(), tmp_path, writer)
    change(tmp_path)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path).eager()


def test_a_live_model_is_sent_to_its_folder(out):
    model = tiny_model("llama", num_hidden_layers=1)
    model.config.quantization_config = Gptq().settings()
    with pytest.raises(InputError, match=r"already quantized, with gptq\..* Pass its folder"):
        exportkit.export(model, out)
