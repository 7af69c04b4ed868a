"""Graphs that another tool quantized, graphs edited in their folder, and the user's own gates."""

import json
import os
import shutil

import onnx
import pytest
import torch
from helpers import assert_all_passed, assert_close, cli, copy_of, run_python, save_checkpoint, tokens
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import exportkit
from exportkit import InputError
from exportkit.contract.manifest import Manifest
from exportkit.contract.spec import DecoderSpec
from exportkit.parity.render.junit import junit
from exportkit.parity.render.markdown import markdown
from exportkit.parity.render.page import page
from exportkit.tasks import texts
from models.tiny import tiny_model

QUICK = {"scenarios": "second-turn"}


def graph_in(folder):
    return onnx.load(folder / "onnx" / "model.onnx")


def requantized(folder, bits=8, **options):
    quantizer = MatMulNBitsQuantizer(graph_in(folder), bits=bits, block_size=32, accuracy_level=4, **options)
    quantizer.process()
    assert any(node.op_type == "MatMulNBits" for node in quantizer.model.model.graph.node)
    return quantizer.model.model


def saved(graph, tmp_path):
    onnx.save(graph, tmp_path / "other.onnx")
    return tmp_path / "other.onnx"


def swap_inputs(graph, first, second):
    for node in graph.graph.node:
        node.input[:] = [{first: second, second: first}.get(name, name) for name in node.input]
    return graph


@pytest.mark.parametrize(
    ("model_type", "target", "options"),
    [
        ("llama", "ort", {"is_symmetric": True}),
        ("llama", "ort", {"bits": 4, "op_types_to_quantize": ("MatMul", "Gather")}),
        pytest.param("llama", "portable", {}, marks=pytest.mark.slow),
        pytest.param("gpt2", "portable", {"bits": 4, "is_symmetric": True}, marks=pytest.mark.slow),
    ],
)
def test_a_healthy_graph_passes_on_logic_and_shows_its_kl(model_type, target, options, exported, tmp_path):
    model, folder = exported(model_type) if target == "ort" else exported(model_type, target=target)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    report = exportkit.check(saved(requantized(folder, **options), tmp_path), model, **QUICK)
    assert_all_passed(report)
    assert report.quiet_bound == 1e-4
    assert 0 < report.quality.kl < (0.01 if options.get("bits", 8) == 8 else 1)
    assert all(torch.equal(weight, before[name]) for name, weight in model.named_parameters())


@pytest.mark.slow
def test_a_tied_weight_may_be_rounded_for_one_use_only(out, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=True)
    untied = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=False)
    untied.load_state_dict(model.state_dict())
    path = saved(requantized(exportkit.export(untied, out, check=False).path), tmp_path)
    assert_all_passed(exportkit.check(path, model, **QUICK))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_crossed_cache_wire_fails(exported, tmp_path):
    model, folder = exported()
    graph = swap_inputs(requantized(folder), "past_key_values.1.key", "past_key_values.1.value")
    (failure,) = exportkit.check(saved(graph, tmp_path), model, max_kl=10, **QUICK).failures
    assert (failure.divergence.step, failure.divergence.layer) == ("step 1 (decode)", 1)


@pytest.mark.slow
def test_two_matrices_in_each_others_place_fail(exported, tmp_path):
    model, folder = exported()
    graph = requantized(folder)
    first, second = [node for node in graph.graph.node if "down_proj" in "".join(node.input)][:2]
    first.input[1:], second.input[1:] = list(second.input[1:]), list(first.input[1:])
    (failure,) = exportkit.check(saved(graph, tmp_path), model, **QUICK).failures
    assert failure.divergence.layer == 0


def test_a_graph_of_other_weights_fails(exported, tmp_path):
    path = saved(requantized(exported()[1]), tmp_path)
    report = exportkit.check(path, tiny_model("llama", seed=1), max_kl=100, **QUICK)
    assert "no weight of this model rounds to" in report.failures[0].reason
    tuned = tiny_model("llama")
    tuned.model.layers[1].mlp.up_proj.weight.data *= 1.001
    (failure,) = exportkit.check(path, tuned, **QUICK).failures
    assert "codes for model.layers.1.mlp.up_proj.weight are close" in failure.reason
    report = exportkit.check(path, tuned, max_kl=0.01, **QUICK)
    assert report.passed
    assert any("up_proj.weight are close" in note for note in report.notes)


@pytest.mark.slow
def test_rounded_activations_are_named_with_the_way_out(exported, tmp_path):
    model, folder = exported(target="portable")
    quantize_dynamic(graph_in(folder), path := tmp_path / "dynamic.onnx", op_types_to_quantize=["MatMul"])
    report = exportkit.check(path, model, **QUICK)
    assert not report.passed
    assert all(word in report.failures[0].reason for word in ("MatMulInteger", "--tolerance", "--max-kl"))
    assert exportkit.check(path, model, tolerance=0.5, max_kl=0.5, **QUICK).passed


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt_neox", "mixtral"])
def test_our_own_int4_graph_passes_without_its_manifest(model_type, exported, tmp_path):
    model, folder = exported(model_type, quantize="int4")
    assert_all_passed(exportkit.check(saved(graph_in(folder), tmp_path), model, **QUICK))


@pytest.mark.interop
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(("model_type", "tied"), [("llama", True), ("llama", False), ("phi3", False)])
def test_the_builders_packed_and_tied_matrices_are_matched(model_type, tied, precision, tmp_path):
    from benchmarks import peers

    # The builder takes any projection as wide as the vocabulary for the head, and leaves out Phi-3's window.
    model = tiny_model(model_type, tie_word_embeddings=tied, vocab_size=160, sliding_window=None)
    source = save_checkpoint(model, tmp_path / "source")
    done = run_python(*peers.builder_command(source, tmp_path / "built", precision)[1:])
    assert done.returncode == 0, done.stderr
    assert_all_passed(exportkit.check(tmp_path / "built", source, **QUICK))


def test_every_rendering_shows_the_users_gates(exported):
    model, folder = exported()
    report = exportkit.check(folder, model, max_kl=0.125, tolerance=0.025, **QUICK)
    assert (report.passed, report.tolerance, report.max_kl) == (True, 0.025, 0.125)
    assert report.quality.kl < 1e-6
    for rendering in (report.verdict, report.to_json(), junit(report), markdown(report), page(report)):
        assert "--max-kl 0.125 --tolerance 0.025" in rendering


@pytest.mark.slow
def test_the_gates_decide_and_are_replayed(exported, tmp_path):
    path, tuned = saved(graph_in(exported()[1]), tmp_path), tiny_model("llama")
    tuned.lm_head.weight.data *= 1.02
    assert exportkit.check(path, tuned, tolerance=0.03, **QUICK).passed
    assert "tolerance=0.01" in exportkit.check(path, tuned, tolerance=0.01, **QUICK).failures[0].replay
    report = exportkit.check(path, tuned, tolerance=0.03, max_kl=1e-7, **QUICK)
    assert (report.passed, report.failures, "over the budget" in report.verdict) == (False, [], True)


@pytest.mark.parametrize("gate", ["max_kl", "tolerance"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "0.1", True])
def test_a_gate_is_a_positive_number(gate, value, exported):
    with pytest.raises(InputError, match="must be a positive number"):
        exportkit.check(exported()[1], **{gate: value})


def edited(folder, graph, tmp_path):
    copy = copy_of(folder, tmp_path)
    (copy / "onnx" / "model.onnx_data").unlink()
    onnx.save(graph, copy / "onnx" / "model.onnx", save_as_external_data=True, location="weights")
    return copy


def test_a_requantized_folder_is_checked_and_loads_when_asked(exported, tmp_path):
    model, folder = exported()
    copy = edited(folder, requantized(folder), tmp_path)
    report = exportkit.check(copy, model, **QUICK)
    assert_all_passed(report)
    assert any("was edited" in note for note in report.notes)
    with pytest.raises(InputError, match="allow_edits"):
        exportkit.load(copy)
    logits, expected = exportkit.load(copy, allow_edits=True)(tokens(2, 6)).logits, model(tokens(2, 6)).logits.detach()
    assert 1e-4 < (logits - expected).abs().max() / expected.abs().max() < 0.1
    os.truncate(copy / "onnx" / "weights", 1000)
    with pytest.raises(InputError, match="weights is truncated"):
        exportkit.check(copy, model)
    os.truncate(copy / "onnx" / "model.onnx", 1000)
    with pytest.raises(InputError, match="no readable ONNX"):
        exportkit.load(copy, allow_edits=True)


@pytest.mark.slow
def test_an_edited_graph_is_not_taken_at_the_manifests_word(exported, tmp_path):
    """The manifest promises a shared fp32 buffer. The graph now concatenates, and its cache is fp16."""
    model, folder = exported()
    assert Manifest.read(folder).graph.shares_buffer
    copy = edited(folder, graph_in(exported(target="portable", dtype="fp16")[1]), tmp_path)
    assert_all_passed(exportkit.check(copy, model, **QUICK))
    loaded, ids = exportkit.load(copy, allow_edits=True), tokens(1, 6)
    logits = loaded(ids[:, 5:], cache=loaded(ids[:, :5]).cache).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 5:].detach(), rtol=0, atol=0.02 * float(logits.abs().max()))


@pytest.mark.parametrize("setting", ["block_size", "N"])
def test_a_kernel_setting_of_zero_is_bad_input(setting, exported, tmp_path):
    model, folder = exported()
    graph = requantized(folder)
    node = next(node for node in graph.graph.node if node.op_type == "MatMulNBits")
    next(each for each in node.attribute if each.name == setting).i = 0
    with pytest.raises(InputError, match="can't load"):
        exportkit.check(saved(graph, tmp_path), model, **QUICK)


def test_allowing_edits_does_not_allow_damage(exported, tmp_path):
    model, folder = exported()
    assert_close(exportkit.load(folder, allow_edits=True)(tokens(1, 4)).logits, model(tokens(1, 4)).logits)
    os.truncate((copy := copy_of(folder, tmp_path)) / "onnx" / "model.onnx_data", 1000)
    with pytest.raises(InputError, match="bytes, not"):
        exportkit.load(copy, allow_edits=True)
    graph = graph_in(folder)
    del graph.graph.output[-1]
    shutil.rmtree(copy)
    with pytest.raises(InputError, match="has no output present"):
        exportkit.check(edited(folder, graph, tmp_path), model)


@pytest.mark.slow
def test_the_flags_reach_the_commands_and_the_plugin(folder, tmp_path):
    copy = edited(folder, requantized(folder), tmp_path)
    gates = ["--max-kl", 1e-9, "--tolerance", 0.002]
    done = cli("check", copy, "--scenario", "empty-past", *gates, "--json", tmp_path / "report.json")
    assert (done.returncode, "with --max-kl 1e-09 --tolerance 0.002" in done.stdout) == (1, True), done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["gates"] == {"max_kl": 1e-9, "tolerance": 0.002}
    assert cli("generate", copy, "Hi").returncode == 2
    assert cli("generate", copy, "Hi", "--max-new-tokens", 2, "--allow-edits").returncode == 0
    done = run_python("-m", "pytest", "-q", "--parity", copy, "--parity-max-kl", 1e-9, cwd=tmp_path)
    assert (done.returncode, "over the budget" in done.stdout) == (1, True), done.stdout
    assert "set by the user: --parity-max-kl 1e-09" in done.stdout


@pytest.mark.parametrize(("stepwise", "length"), [(False, 200), (True, 300)])
def test_the_held_out_text_stays_inside_the_graphs_guards(stepwise, length):
    class Guarded(DecoderSpec):
        def refusal(self, batch, new, total):
            return "too long" if new > 200 or total > 300 else None

    assert texts.held_out(None, Guarded((), 100, 100, 8), stepwise)[1].shape == (1, length)
