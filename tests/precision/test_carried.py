"""A quantized checkpoint's codes reach the graph unchanged, or the summary says why not."""

import shutil
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
import torch
from faults import rewrite
from helpers import assert_all_passed, assert_close, constants, graph_of, operators, tokens
from onnx import numpy_helper
from quantized_checkpoints import Awq, BitsAndBytes, Compressed, Fp8, Gptq, Mxfp4, save_quantized, save_tensors
from safetensors.torch import load_file

import exportkit
from exportkit.contract.manifest import Manifest
from exportkit.contract.options import GraphOptions
from exportkit.loading.codes import Codes, Coding
from exportkit.precision import carried
from exportkit.system import resources
from models.tiny import tiny_model

slow = pytest.mark.slow
QUICK = {"scenarios": "second-turn"}
DOWN = "model.layers.0.mlp.down_proj.weight"


def saved(folder, writer, model_type="llama", **config):
    """The checkpoint, and its dequantized model."""
    model = tiny_model(model_type, num_hidden_layers=1, **config)
    return folder / "source", save_quantized(model, folder / "source", writer)


def forms(folder, variant=None):
    """The bits and the block of each parameter that is carried over."""
    matrices = Manifest.read(folder).of_variant(variant, folder).graph.quantized.values()
    return {part.parameter: (each.bits, each.block) for each in matrices if each.scheme for part in each.parts}


def note_with(result, words):
    (note,) = (note for note in result.notes if words in note)
    return note


def assert_runs_as(folder, model):
    assert_close(exportkit.load(folder)(tokens(2, 7)).logits, model(tokens(2, 7)).logits)


@pytest.fixture(scope="module")
def ordered(tmp_path_factory):
    source, model = saved(tmp_path_factory.mktemp("ordered"), Gptq(desc_act=True, sym=False))
    return source, model, exportkit.export(source, source.with_name("out"))


def test_a_plain_export_keeps_the_codes_and_rounds_nothing(ordered):
    _, model, result = ordered
    assert_all_passed(result.report)
    assert list(forms(result.path).values()) == [(4, 32)] * 7
    assert (operators(result.path)["MatMulNBits"], operators(result.path)["MatMul"]) == (4, 1)
    assert "7 matrices keep the checkpoint's codes" in note_with(result, "keep the")
    assert_runs_as(result.path, model)
    assert_all_passed(exportkit.verify(result.path))


def test_the_graph_holds_the_checkpoints_own_numbers(ordered):
    source, _, result = ordered
    theirs, ours = load_file(source / "model.safetensors"), constants(graph_of(result.path, weights=True).graph)
    codes, scales, order = (numpy_helper.to_array(ours[f"{DOWN}.{name}"]) for name in ("codes", "scales", "order"))
    path = DOWN.removesuffix("weight")
    words = np.ascontiguousarray(theirs[f"{path}qweight"].T.numpy()).view(np.uint8)

    def halves(pairs):
        return np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)

    assert np.array_equal(halves(codes), halves(words)[:, order])
    assert np.array_equal(scales, theirs[f"{path}scales"].T.float())


def changed(name, change):
    def plant(surgeon):
        tensor = constants(surgeon.graph)[f"{DOWN}.{name}"]
        array = numpy_helper.to_array(tensor).copy()
        change(array)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    return plant


def one_code(codes):
    codes[-1, -1, -1] ^= 1


def one_scale(scales):
    scales[3, 1] *= 1 + 1e-6


def two_inputs(order):
    order[[5, 6]] = order[[6, 5]]


@pytest.mark.parametrize(("name", "change"), [("codes", one_code), ("scales", one_scale), ("order", two_inputs)])
def test_what_would_pass_for_a_rounding_fails(name, change, ordered, tmp_path):
    faulty = rewrite(shutil.copytree(ordered[2].path, tmp_path / "faulty"), changed(name, change))
    (failure,) = exportkit.check(faulty, **QUICK).failures
    assert (failure.name, DOWN in failure.reason) == ("weights", True)


@slow
def test_a_fault_in_carrying_is_not_published(ordered, out, monkeypatch):
    monkeypatch.setattr(carried, "packed", lambda values, bits, real=carried.packed: real(values.clamp(max=14), bits))
    with pytest.raises(exportkit.ParityError, match="codes stored for"):
        exportkit.export(ordered[0], out)
    assert not out.exists()


def test_the_graph_is_matched_without_its_manifest(ordered, tmp_path):
    onnx.save(graph_of(ordered[2].path, weights=True), tmp_path / "bare.onnx")
    assert_all_passed(exportkit.check(tmp_path / "bare.onnx", ordered[0], **QUICK))


@pytest.mark.parametrize(
    ("writer", "options", "form"),
    [
        (BitsAndBytes(double_quant=True), {}, (4, 64)),
        pytest.param(Compressed(8, strategy="channel", symmetric=False, packed=False), {}, (8, 64), marks=slow),
        pytest.param(BitsAndBytes("fp4", blocksize=256), {"dtype": "fp16"}, (4, 64), marks=slow),
        pytest.param(Awq(), {"target": "web"}, (4, 32), marks=slow),
        pytest.param(Awq(16), {"target": "cuda"}, (4, 16), marks=slow),
        pytest.param(Gptq(2, sym=False), {}, (4, 32), marks=slow),
        pytest.param(Gptq(2, sym=False), {"quantize": "int8"}, (2, 32), marks=slow),
        pytest.param(Gptq(2), {"quantize": "int8", "target": "web"}, (4, 32), marks=slow),
        pytest.param(Gptq(3, desc_act=True), {"dtype": "fp16"}, (4, 32), marks=slow),
        pytest.param(Gptq(8, 48), {"quantize": "int4"}, (8, 16), marks=slow),
        pytest.param(Gptq(4, -1), {"quantize": "int4", "max_kl": 0.1}, (4, 64), marks=slow),
        pytest.param(Compressed(6, actorder="group"), {"quantize": "int8", "dtype": "fp16"}, (8, 32), marks=slow),
        pytest.param(Compressed(8, strategy="tensor"), {"dtype": "fp16"}, (8, 64), marks=slow),
    ],
    ids=str,
)
def test_each_coding_is_carried(writer, options, form, tmp_path, out):
    source, model = saved(tmp_path, writer)
    result = exportkit.export(source, out, check=False, **options)
    report = exportkit.check(out, **QUICK)
    assert_all_passed(report)
    assert len(forms(out)) == 7
    assert forms(out)["model.layers.0.mlp.up_proj.weight"] == form
    assert not any("equantized" in note for note in result.notes if "reference" not in note)
    if "quantize" in options:
        assert report.quality.kl > 1e-6
        assert "lm_head.weight" in Manifest.read(out).graph.quantized
    elif Manifest.read(out).options.dtype == "fp32":
        assert_runs_as(out, model)


@pytest.mark.parametrize(
    ("model_type", "writer", "options"),
    [
        ("mixtral", Gptq(desc_act=True, sym=False), {}),
        pytest.param("qwen3_moe", Awq(), {"quantize": "int8"}, marks=slow),
        pytest.param("mixtral", BitsAndBytes(), {}, marks=slow),
        pytest.param("mixtral", Gptq(), {"quantize": "int4", "dtype": "fp16"}, marks=slow),
        pytest.param("gpt2", Gptq(desc_act=True), {}, marks=slow),
        pytest.param("falcon", Gptq(), {}, marks=slow),
    ],
    ids=str,
)
def test_experts_and_other_layouts(model_type, writer, options, tmp_path, out):
    source, model = saved(tmp_path, writer, model_type)
    exportkit.export(source, out, check=False, **options)
    assert_all_passed(exportkit.check(out, **QUICK))
    matrices = {name for name, each in model.named_parameters() if ".0." in name and each.ndim > 1}
    assert set(forms(out)) == {name for name in matrices if not name.endswith(".gate.weight")}
    if not options:
        assert_runs_as(out, model)


@slow
@pytest.mark.parametrize(
    ("model_type", "writer", "options"),
    [
        ("mixtral", Gptq(desc_act=True, sym=False), {}),
        ("mixtral", Gptq(2, desc_act=True), {"quantize": "int8"}),
        ("gpt2", BitsAndBytes(), {}),
    ],
    ids=str,
)
def test_a_large_models_check_confirms_them_too(model_type, writer, options, tmp_path, out, monkeypatch):
    monkeypatch.setattr(resources, "_LARGE_MODEL", 0)
    assert exportkit.export(saved(tmp_path, writer, model_type)[0], out, **options).report.passed

    def plant(surgeon):
        tensor = constants(surgeon.graph)[f"{next(iter(Manifest.read(out).graph.quantized))}.scales"]
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1 + 1e-6), tensor.name))

    assert [each.name for each in exportkit.check(rewrite(out, plant), **QUICK).failures] == ["weights"]


@dataclass
class Given:
    """One row of 32 codes."""

    coding: Coding
    zero: int
    shape = (1, 32)

    def codes(self, rows):
        return Codes(torch.arange(32, dtype=torch.uint8)[None] % 16, torch.ones(1, 1), torch.tensor([[self.zero]]))


def test_a_zero_point_beyond_the_codes_widens_them():
    wide = carried.carry([Given(Coding("GPTQ", "integer", 4, 32), 16)], GraphOptions())
    ((codes, _, zeros),) = wide.blocks()
    assert (wide.form.bits, wide.has_zeros, zeros.item(), codes.flatten().tolist()) == (8, True, 16, [*range(16)] * 2)
    with pytest.raises(carried.NotCarried, match="zero point"):
        carried.carry([Given(Coding("GPTQ", "integer", 8, 32), 256)], GraphOptions())


@dataclass
class OwnOrders(Gptq):
    """The matrices whose keys hold one of the `marks` have an act-order, and the others none."""

    marks: tuple[str, ...] = ()

    def settings(self):
        return Gptq(desc_act=True).settings()

    def write(self, key, weight):
        return Gptq(desc_act=any(mark in key for mark in self.marks)).write(key, weight)


@slow
def test_matrices_are_joined_only_where_their_codings_agree(tmp_path, out):
    source, model = saved(tmp_path, OwnOrders(marks=("k_proj", "experts.2.w3")), "mixtral")
    result = exportkit.export(source, out)
    assert note_with(result, "orders differ").endswith("experts.gate_up_proj.")
    names = Manifest.read(out).graph.quantized
    assert "model.layers.0.self_attn.q_proj.weight+v_proj.weight" in names
    assert [f"model.layers.0.mlp.experts.gate_up_proj.{n}" in names for n in (1, 2, 3)] == [True, False, True]
    assert_runs_as(out, model)


@slow
@pytest.mark.parametrize(
    ("model_type", "writer", "options", "words"),
    [
        ("llama", Gptq(), {"target": "portable"}, "dequantized to fp32, because the portable target has no kernel"),
        ("llama", Gptq(), {"format": "pt2"}, "dequantized to fp32, because a .pt2 program has no kernel"),
        ("llama", Gptq(group_size=8), {}, "Dequantized to fp32, because no kernel takes groups of 8"),
        ("llama", BitsAndBytes(), {"target": "web"}, "the web target has no kernel for nf4"),
        ("mixtral", Fp8(), {"quantize": "int8"}, "and rounded again for int8, because no kernel takes codes of this"),
        ("gpt_oss", Mxfp4(), {"quantize": "int4"}, "and rounded again for int4, because no kernel takes codes of this"),
    ],
    ids=str,
)
def test_the_summary_says_what_is_dequantized(model_type, writer, options, words, tmp_path, out):
    save_quantized(tiny_model(model_type), source := tmp_path / "source", writer)
    result = exportkit.export(source, out, **options)
    assert result.report.passed
    assert note_with(result, words)
    assert forms(out) == {}


@slow
def test_an_adapted_matrix_is_dequantized_and_named(tmp_path, out):
    import peft

    source, model = saved(tmp_path, Gptq())
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    result = exportkit.export(source, out, adapter=tmp_path / "adapter")
    assert note_with(result, "merges an adapter").endswith("self_attn.v_proj.weight.")
    assert len(forms(out)) == 6
    assert_runs_as(out, adapted.eval())


@slow
def test_scales_that_fp16_would_round_stay_fp32(tmp_path, out):
    source, _ = saved(tmp_path, Gptq())
    tensors, key = load_file(source / "model.safetensors"), DOWN.replace("weight", "scales")
    save_tensors(tensors | {key: tensors[key].float() * 1.0001}, source)
    result = exportkit.export(source, out, dtype="fp16")
    assert note_with(result, "can't hold the scales").endswith(f"{DOWN}.")
    types = {name: each.data_type for name, each in constants(graph_of(out).graph).items() if name.endswith(".scales")}
    assert types.pop(f"{DOWN}.scales") == onnx.TensorProto.FLOAT
    assert set(types.values()) == {onnx.TensorProto.FLOAT16}


@slow
def test_only_quantized_variants_keep_the_codes(ordered, out):
    result = exportkit.export(ordered[0], out, target="web", variant=["fp32", "q4"])
    assert (len(forms(out, "fp32")), len(forms(out, "q4"))) == (0, 7)
    assert note_with(result, "not a quantized one").startswith("fp32: ")
    assert result.reports["q4"].quality.kl > 0


@pytest.mark.interop
@pytest.mark.parametrize("writer", [Gptq(desc_act=True, sym=False), Gptq(8, -1, sym=False), Awq(16)], ids=str)
def test_carried_codes_are_right_on_webgpu(writer, tmp_path, out):
    exportkit.export(saved(tmp_path, writer)[0], out, target="web")
    assert_all_passed(exportkit.verify(out, provider="webgpu"))
