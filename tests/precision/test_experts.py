"""Each expert of a stack is read, rounded, stored and confirmed as a matrix of its own."""

import shutil

import onnx
import pytest
import torch
from faults import rewrite
from helpers import assert_all_passed, assert_close, constants, graph_of, save_checkpoint, scopes, slow_if, tokens
from onnx import numpy_helper

import exportkit
from exportkit.contract.manifest import Manifest
from exportkit.loading.source import open_source
from exportkit.loading.weights import Skeleton, Storage, Weight
from exportkit.precision import blocks, gptq
from exportkit.precision.calibrate import Calibration
from exportkit.precision.half import measure_ranges
from exportkit.precision.sensitivity import measure_sensitivity
from exportkit.precision.stacks import Expert, experts_of
from exportkit.precision.streaming import Streaming
from exportkit.tasks.batches import Batch
from models.tiny import tiny_model

FAMILIES = ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text", "granitemoe", "dbrx", "jetmoe")
QUICK = {"scenarios": "empty-past"}
DOWN = "model.layers.0.mlp.experts.down_proj"


def bits_of_experts(folder):
    matrices = Manifest.read(folder).graph.quantized
    return {name: matrix.bits for name, matrix in matrices.items() if matrix.parts[0].expert}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """With an odd number of experts, and a width that ends in part of a block."""
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=5, intermediate_size=72)
    source = save_checkpoint(model, tmp_path_factory.mktemp("mixture") / "source")
    return source, exportkit.export(source, source.with_name("int4"), quantize="int4")


def test_experts_take_four_bits(mixture):
    _, result = mixture
    assert_all_passed(result.report)
    assert 0 < result.report.quality.kl < 0.2
    bits = list(bits_of_experts(result.path).values())
    assert (len(bits), bits.count(4) >= 8) == (10, True)


def test_each_product_has_its_constants_in_its_own_scope(mixture):
    """onnxruntime has its fast kernels for no others."""
    products = [
        (set(node.input[1:]), {tensor.name for tensor in scope.initializer})
        for scope in list(scopes(graph_of(mixture[1].path).graph))[1:]
        for node in scope.node
        if node.op_type == "MatMulNBits"
    ]
    assert len(products) == 10
    assert all(read <= declared for read, declared in products)


def test_one_experts_wrong_scales_fail_by_name(mixture, tmp_path):
    def plant(surgeon):
        scales = constants(surgeon.graph)[f"{DOWN}.3.scales"]
        scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * 1.2, scales.name))

    faulty = rewrite(shutil.copytree(mixture[1].path, tmp_path / "faulty"), plant)
    (failure,) = exportkit.check(faulty, **QUICK).failures
    assert f"the codes stored for {DOWN} are no rounding" in failure.reason


@pytest.mark.slow
def test_a_wrong_choice_of_expert_fails(mixture, tmp_path):
    def plant(surgeon):
        body = next(each.g for each in surgeon.nodes("Loop")[0].attribute if each.name == "body")
        first, second = next(node for node in body.node if node.op_type == "If").attribute
        first.name, second.name = second.name, first.name

    faulty = rewrite(shutil.copytree(mixture[1].path, tmp_path / "faulty"), plant)
    assert [each.name for each in exportkit.check(faulty, **QUICK).failures] == ["empty-past"]


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_a_budget_raises_the_one_expert_that_needs_it(quantize, tmp_path):
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=4)
    experts = model.model.layers[0].mlp.experts
    experts.down_proj.data[2, :, ::32] *= 1000  # the same function, but each block now holds an outlier
    experts.gate_up_proj.data[2].chunk(2)[1][::32] /= 1000
    plain = exportkit.export(model, tmp_path / "plain", quantize=quantize)
    budget = plain.report.quality.kl * 0.2
    result = exportkit.export(model, tmp_path / "raised", quantize=quantize, max_kl=budget)
    assert result.report.quality.kl <= budget
    before, after = bits_of_experts(plain.path), bits_of_experts(result.path)
    assert set(before) - set(after) == {f"{DOWN}.2"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((name, {}) for name in FAMILIES[1:]),
        ("mixtral", {"target": "web"}),
        ("mixtral", {"target": "cuda", "dtype": "fp32"}),
    ],
    ids=str,
)
def test_each_family_and_target(model_type, options, out, tmp_path):
    result = exportkit.export(model := tiny_model(model_type), out, quantize="int4", **options)
    assert result.report.passed
    assert not any(note.startswith("Kept") for note in result.notes)
    bits = list(bits_of_experts(out).values())
    assert bits.count(4) > 0.7 * len(bits)
    onnx.save(graph_of(out, weights=True), tmp_path / "bare.onnx")
    assert_all_passed(exportkit.check(tmp_path / "bare.onnx", model, **QUICK))


@pytest.mark.parametrize("model_type", slow_if(FAMILIES, lambda name: name not in ("mixtral", "llama4_text", "dbrx")))
def test_measuring_reads_one_expert_at_a_time_and_keeps_none(model_type, tmp_path, monkeypatch):
    model = tiny_model(model_type)
    skeleton = open_source(save_checkpoint(model, tmp_path / "source", save_original_format=False)).skeleton()
    batch, seen = Batch.of(tokens(2, 5)), set()
    logits = Streaming(skeleton, on_input=lambda matrix, _: seen.add(matrix.weight)).run(batch)["logits"]
    assert_close(logits, model(tokens(2, 5)).logits)
    places = {each.source.stack: each.source.count for each in seen if isinstance(each, Expert)}
    assert places
    assert all(stack.handle.data_ptr() in skeleton.placeholders for stack in places)

    shares, read, true_values = [], Weight.read, Skeleton.true_values

    def watched_read(weight, *index):
        values = read(weight, *index)
        shares.append(values.numel() * places.get(weight, 0) / weight.size)
        return values

    def watched_values(skeleton, tensor):
        assert skeleton.weight_of(tensor) not in places
        return true_values(skeleton, tensor)

    def watched_saving(tensor):
        assert tensor.requires_grad or tensor.shape[-2:] not in shapes
        return tensor

    experts = {expert for stack, count in places.items() for expert in experts_of(stack, count)}
    shapes = {shape for each in experts for shape in (each.shape, each.shape[::-1])}
    monkeypatch.setattr(Weight, "read", watched_read)
    monkeypatch.setattr(Skeleton, "true_values", watched_values)
    assert set(places) <= set(measure_ranges(skeleton, batch).products)
    with torch.autograd.graph.saved_tensors_hooks(watched_saving, lambda tensor: tensor):
        sensitivities = measure_sensitivity(skeleton, batch, experts, 2)
        (calibration := Calibration(skeleton, tmp_path, sensitivities)).run(batch, experts, set())
    assert set(calibration.costs) == experts
    assert max(shares) == 1


def test_an_expert_with_few_tokens_or_none_beats_plain_rounding(tmp_path):
    """On the inputs of other text."""
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=16, vocab_size=512)
    table, layer = model.model.embed_tokens.weight.data, model.model.layers[0]
    table *= torch.logspace(0, -1.5, table.shape[1])
    table.copy_(table @ torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0))).Q)
    layer.self_attn.o_proj.weight.data.zero_()
    layer.mlp.gate.weight.data[8:] *= 0.4
    layer.mlp.gate.weight.data[15] = 0
    skeleton, counts = open_source(model).skeleton(), {}
    experts = experts_of(skeleton.weights["model.layers.0.mlp.experts.gate_up_proj"], 16)
    batch = Batch.of(torch.arange(256).view(4, 64))
    Streaming(skeleton, on_input=lambda matrix, x: counts.update({matrix.weight: len(x)})).run(batch)
    sensitivities = measure_sensitivity(skeleton, batch, set(experts), 4)
    (calibration := Calibration(skeleton, tmp_path, sensitivities)).run(batch, set(experts), set(experts))
    rare = [each for each in experts if counts.get(each, 0) < 12]
    assert {each in counts for each in rare} == {True, False}
    inputs, width = layer.post_attention_layernorm(table[256:]).detach(), table.shape[1]
    for expert in rare:
        weights = expert.read()
        plain, _ = gptq.to_4_bits(weights, [gptq.compensation(torch.eye(width))])
        ours, theirs = (
            (inputs @ (blocks.restored(each, width) - weights).T).square().mean()
            for each in (*calibration.four_bit_blocks(expert), plain)
        )
        assert ours < 0.7 * theirs
        assert calibration.costs[expert][Storage.INT4] > calibration.costs[expert][Storage.INT8] > 0


@pytest.mark.interop
def test_experts_are_right_on_webgpu(mixture, out):
    for variant in exportkit.export(mixture[0], out, target="web", variant=["q8", "q4"]).reports:
        assert exportkit.check(out, provider="webgpu", variant=variant, scenarios="second-turn").passed


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ort", "portable"])
def test_a_flat_stack_is_halved(target, out):
    exportkit.export(model := tiny_model("dbrx"), out, dtype="fp16", target=target, check=False)
    stacks = [each for name, each in constants(graph_of(out).graph).items() if ".experts." in name]
    assert {(each.data_type, len(each.dims)) for each in stacks} == {(onnx.TensorProto.FLOAT16, 3)}
    assert_all_passed(exportkit.check(out, model, **QUICK))
