"""fp16 and quantization."""

import math
import re
import shutil

import onnx
import onnx_ir
import pytest
import torch
from faults import FAULTS, rewrite
from helpers import assert_all_passed, constants, graph_of, operators, save_checkpoint, tokens

import exportkit
from exportkit.contract.manifest import Manifest
from exportkit.precision import blocks, gptq, quantizer
from exportkit.precision.nbits import store_in_blocks
from models.tiny import tiny_model


def data_size(result):
    return result.files["onnx/model.onnx_data"]


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("model_type", "target"), [("llama", "ort"), ("gpt2", "portable"), ("lfm2_moe", "ort")])
def test_fp16_halves_the_weights_and_the_cache(model_type, target, out):
    model = tiny_model(model_type, tie_word_embeddings=True)
    result = exportkit.export(model, out, dtype="fp16", target=target)
    assert_all_passed(result.report)
    assert data_size(result) < 2.2 * parameters(model)
    keys = [info for info in graph_of(out).graph.input if info.name.endswith(".key")]
    assert {info.type.tensor_type.elem_type for info in keys} == {onnx.TensorProto.FLOAT16}
    assert exportkit.load(out).generate(tokens(1, 4), max_new_tokens=3, min_new_tokens=3).shape == (1, 7)


@pytest.mark.parametrize(("factor", "kept"), [(1e4, True), (30, False)])
@pytest.mark.slow
def test_fp16_keeps_in_fp32_what_would_overflow(factor, kept, out):
    """At 1e4 the residual stream passes 1e5. At 30 it passes 300, where only a norm's square overflows."""
    model = tiny_model("llama")
    model.model.layers[1].mlp.down_proj.weight.data *= factor
    result = exportkit.export(model, out, dtype="fp16")
    assert result.report.passed
    assert any("layers.1.mlp.down_proj.weight stays in fp32" in note for note in result.notes) == kept
    graph = graph_of(out).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert (types["model.layers.1.mlp.down_proj.weight.T"] == onnx.TensorProto.FLOAT) == kept
    assert {types[name] for name in types if "norm" in name} == {onnx.TensorProto.FLOAT}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    model = tiny_model("llama", num_hidden_layers=3, vocab_size=1024, tie_word_embeddings=True)
    source = save_checkpoint(model, tmp_path_factory.mktemp("quantized") / "source")
    return (
        model,
        source,
        {kind: exportkit.export(source, source.with_name(kind), quantize=kind) for kind in ("int8", "int4")},
    )


def test_quantized_exports_are_checked_twice(quantized):
    model, _, results = quantized
    for result in results.values():
        assert_all_passed(result.report)
        assert result.report.quiet_bound == 1e-4
        assert operators(result.path)["MatMul"] == 0
    int8, int4 = (result.report.quality for result in results.values())
    assert 0 < int8.kl < int4.kl / 5
    assert int8.top1 > int4.top1
    assert data_size(results["int4"]) < data_size(results["int8"]) < 1.2 * parameters(model)  # one table for both uses


def test_a_cache_fault_cannot_hide_in_the_rounding(quantized, tmp_path):
    faulty = rewrite(
        shutil.copytree(quantized[2]["int4"].path, tmp_path / "faulty"), FAULTS["a wrong present with right logits"][0]
    )
    (failure,) = exportkit.check(faulty, scenarios="empty-past").failures
    assert failure.divergence.tensor == "present.2.value"


@pytest.mark.slow
def test_a_fault_made_while_quantizing_is_blamed_on_that_stage(out, monkeypatch):
    def with_wrong_scale(graph, calibration, **options):
        store_in_blocks(graph, calibration, **options)
        graph.nodes("GroupQueryAttention")[0].attributes["scale"] = onnx_ir.AttrFloat32("scale", 0.3)
        return True

    monkeypatch.setattr(quantizer, "store_in_blocks", with_wrong_scale)
    with pytest.raises(exportkit.ParityError, match="first wrong stage: quantized"):
        exportkit.export(tiny_model("llama", num_hidden_layers=1), out, quantize="int8")


@pytest.mark.slow
def test_a_budget_raises_matrices_until_it_is_met(quantized, out):
    _, source, results = quantized
    budget = results["int4"].report.quality.kl / 3
    result = exportkit.export(source, out, quantize="int4", max_kl=budget)
    assert result.report.quality.kl <= budget
    assert data_size(results["int4"]) < data_size(result) < data_size(results["int8"])


def test_a_budget_that_cannot_be_met_fails(quantized, out):
    with pytest.raises(exportkit.ParityError, match="over the budget"):
        exportkit.export(quantized[1], out, quantize="int8", max_kl=1e-9, check=False)
    assert not out.exists()


@pytest.mark.slow
def test_one_huge_channel_shows_in_the_report(quantized, out, tmp_path):
    model = tiny_model("llama", num_hidden_layers=3, vocab_size=1024, tie_word_embeddings=True)
    for layer in model.model.layers:  # the same function, but each block of down_proj now holds an outlier
        layer.mlp.down_proj.weight.data[:, ::32] *= 100
        layer.mlp.up_proj.weight.data[::32] /= 100
    damaged = exportkit.export(save_checkpoint(model, tmp_path / "source"), out, quantize="int8").report.quality
    assert damaged.kl > 10 * quantized[2]["int8"].report.quality.kl


@pytest.mark.parametrize(
    ("model_type", "options"), [("gpt2", {"inputs_embeds": True}), ("mixtral", {"logits": "last"})]
)
@pytest.mark.slow
def test_transposed_weights_experts_and_odd_widths(model_type, options, out):
    width = {"n_embd": 80, "n_head": 2} if model_type == "gpt2" else {"intermediate_size": 40}
    model = tiny_model(model_type, **width)
    result = exportkit.export(model, out, quantize="int4", **options)
    assert_all_passed(result.report)
    graphs = [onnx.load(path, load_external_data=False).graph for path in out.glob("onnx/*.onnx")]
    stored = {name: tensor for graph in graphs for name, tensor in constants(graph).items()}
    floats = [name for name, each in stored.items() if each.data_type == onnx.TensorProto.FLOAT and len(each.dims) > 1]
    assert [name for name in floats if not name.endswith(".scales")] == []
    matrices = Manifest.read(out).graph.quantized
    bits = {part.parameter: matrix.bits for matrix in matrices.values() for part in matrix.parts}
    weights = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
    assert set(bits) == set(weights)
    tables = {name for name in weights if re.search("embed|wte|wpe", name)}
    assert {bits[name] for name in tables} == {8}
    counts = {name: math.prod(stored[f"{name}.scales"].dims) for name in matrices}
    sizes = [(each.bits, counts[name]) for name, each in matrices.items() if name not in tables]
    assert sum(size for width, size in sizes if width == 4) > 0.6 * sum(size for _, size in sizes)
    # a block of 32 takes 36 bytes at 8 bits, and at most 21 at 4; there is nothing else of any size
    expected = sum(counts[name] * (36 if matrix.bits == 8 else 21) for name, matrix in matrices.items())
    assert data_size(result) < 1.05 * expected
    assert "no tokenizer" in result.report.quality.text


def test_error_compensation_beats_plain_rounding():
    torch.manual_seed(0)
    weights, inputs = torch.randn(64, 96), torch.randn(4000, 96) @ (torch.eye(96) + 0.3 * torch.randn(96, 96))

    def error(moments):
        rounded = blocks.restored(gptq.to_4_bits(weights, [gptq.compensation(moments)])[0], 96)
        return float((inputs @ (rounded - weights).T).square().mean())

    assert error(inputs.T @ inputs) < 0.8 * error(torch.eye(96))


def test_the_expected_error_of_4_bits_is_the_true_one():
    torch.manual_seed(0)
    weights, inputs = torch.randn(64, 80), torch.randn(4000, 80) * torch.logspace(-1, 1, 80)[torch.randperm(80)]
    rounded, expected = gptq.to_4_bits(weights, [gptq.compensation(inputs.T @ inputs)], half_scales=True)
    assert torch.equal(rounded.scales.half().float(), rounded.scales)
    found = (inputs @ (blocks.restored(rounded, 80) - weights).T).square().sum(0)
    torch.testing.assert_close(expected, found, rtol=0.1, atol=0)


def test_a_computed_table_stays_exact(out):
    model = tiny_model("codegen", num_hidden_layers=1)
    assert_all_passed(exportkit.export(model, out, quantize="int8").report)
    assert not any("embed_positions.codes" in each.name for each in graph_of(out).graph.initializer)
