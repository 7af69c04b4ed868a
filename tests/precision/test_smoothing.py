"""Smoothed inputs and fp16 scales: what they gain, and that the check and the runtime read them rightly."""

import onnx
import onnxruntime
import pytest
import torch
from helpers import assert_all_passed, assert_close, constants, copy_of, graph_of, save_checkpoint, tokens

import exportkit
from exportkit.parity.large import session
from exportkit.precision import quantizer
from exportkit.system import resources
from models.tiny import tiny_model

QUICK = {"scenarios": "second-turn"}


def with_loud_channels(**settings):
    """The same function as the plain model, but a channel in each block of the norms' outputs is 30 times as large."""
    model = tiny_model("llama", num_hidden_layers=1, **settings)
    layer = model.model.layers[0]
    readers = {
        layer.input_layernorm: [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj],
        layer.post_attention_layernorm: [layer.mlp.gate_proj, layer.mlp.up_proj],
        model.model.norm: [model.lm_head],
    }
    for norm, products in readers.items():
        norm.weight.data[5::32] *= 30
        for product in products:
            product.weight.data[:, 5::32] /= 30
    return model


def factors_in(folder):
    return {name for name in constants(graph_of(folder).graph) if name.endswith(".factors")}


@pytest.fixture(scope="module")
def smoothed(tmp_path_factory):
    model = with_loud_channels(tie_word_embeddings=True, hidden_size=256, intermediate_size=288, vocab_size=512)
    source = save_checkpoint(model, tmp_path_factory.mktemp("smoothed") / "source")
    (source / "tokenizer.json").unlink(), (source / "tokenizer_config.json").unlink()
    return source, exportkit.export(source, source.with_name("out"), quantize="int4", check=False).path


def test_smoothing_undoes_loud_channels(tmp_path, monkeypatch):
    def kl(name):
        exportkit.export(model, tmp_path / name, quantize="int8", check=False)
        assert_all_passed(report := exportkit.check(tmp_path / name, model, **QUICK))
        return report.quality.kl

    model = with_loud_channels()
    with_smoothing = kl("smoothed")
    monkeypatch.setattr(quantizer, "choose_smoothing", lambda *arguments: {})
    assert with_smoothing < kl("plain") / 5
    assert factors_in(tmp_path / "smoothed") and not factors_in(tmp_path / "plain")


def test_a_tied_table_is_smoothed_for_both_uses(smoothed):
    assert "model.embed_tokens.weight.factors" in factors_in(smoothed[1])
    assert_all_passed(exportkit.check(smoothed[1], **QUICK))


@pytest.mark.parametrize("level", ["no optimizations", "no constant folding"])
def test_fp16_scales_are_right_where_onnxruntime_does_not_fold_them(level, smoothed):
    """With codes that are constants, its kernel would give zeros."""
    stored = constants(graph_of(smoothed[1]).graph)
    assert {each.data_type for name, each in stored.items() if name.endswith(".scales")} == {onnx.TensorProto.FLOAT16}
    options = onnxruntime.SessionOptions()
    if level == "no optimizations":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    graph = onnxruntime.InferenceSession(
        smoothed[1] / "onnx/model.onnx", options, disabled_optimizers=["ConstantFolding"]
    )
    ids = tokens(1, 6)
    feed = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(6)[None]}
    past = {each.name: torch.zeros(1, each.shape[1], 0, each.shape[3]) for each in graph.get_inputs()[3:]}
    (logits,) = graph.run(["logits"], {name: each.numpy() for name, each in (feed | past).items()})
    expected = exportkit.load(smoothed[1])(ids).logits
    assert (torch.tensor(logits) - expected).norm() < 0.1 * expected.norm()  # its activations are exact


@pytest.mark.slow
def test_a_smoothed_graph_is_read_by_value_too(smoothed, tmp_path):
    onnx.save(graph_of(smoothed[1], weights=True), tmp_path / "bare.onnx")
    assert_all_passed(exportkit.check(tmp_path / "bare.onnx", smoothed[0], **QUICK))


@pytest.mark.slow
def test_changed_factors_are_no_rounding_of_the_weights(smoothed, tmp_path):
    graph = graph_of(smoothed[1], weights=True)
    tensor = constants(graph.graph)[max(factors_in(smoothed[1]))]
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[::-1].copy(), tensor.name))
    onnx.save(graph, (folder := copy_of(smoothed[1], tmp_path)) / "onnx/model.onnx")
    assert "weights" in [each.name for each in exportkit.check(folder, **QUICK).failures]


@pytest.mark.slow
@pytest.mark.parametrize("stretch", [2**16, 2**30])
def test_a_large_models_check_runs_the_kernels_that_ship(stretch, smoothed, monkeypatch):
    whole = exportkit.check(smoothed[1], **QUICK).quality.kl
    monkeypatch.setattr(resources, "_LARGE_MODEL", 0)
    monkeypatch.setattr(session, "STRETCH", stretch)
    assert_all_passed(report := exportkit.check(smoothed[1], **QUICK))
    assert report.quality.kl == pytest.approx(whole, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"inputs_embeds": True}, {"target": "web"}])
def test_smoothing_with_other_options(options, smoothed, out):
    assert_all_passed(exportkit.export(smoothed[0], out, quantize="int4", **options).report)
    assert factors_in(out)


@pytest.mark.slow
def test_a_matrix_too_small_for_fp16_scales_keeps_them_in_fp32(out):
    model = tiny_model("llama", num_hidden_layers=1)
    mlp, expected = model.model.layers[0].mlp, model(tokens(1, 6)).logits
    mlp.down_proj.weight.data /= 2**20
    mlp.up_proj.weight.data *= 2**20
    assert_close(model(tokens(1, 6)).logits, expected)
    report = exportkit.export(model, out, quantize="int4").report
    plain = exportkit.export(tiny_model("llama", num_hidden_layers=1), out, quantize="int4", force=True).report
    assert report.passed and report.quality.kl < 2 * plain.quality.kl
