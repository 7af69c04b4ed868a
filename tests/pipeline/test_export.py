"""The graph and folder contracts. Runs on every supported transformers."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from helpers import assert_all_passed, assert_close, graph_of, operators, rope_model, run_python, tokens

import exportkit
from models.tiny import save_custom_decoder, tiny_model

CORE = ["llama", "qwen2", "qwen3", "mistral", "phi3", "gpt2", "gpt_neox"]


@pytest.mark.parametrize("model_type", CORE)
def test_core_types_pass_with_every_layer_fused(model_type, exported):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers predates the type")
    model, folder = exported(model_type)
    assert_all_passed(exportkit.check(folder, model))
    counts, layers = operators(folder), model.config.num_hidden_layers
    assert counts["GroupQueryAttention"] == layers
    attributes = [attribute.name for node in graph_of(folder).graph.node for attribute in node.attribute]
    rotations = counts["RotaryEmbedding"] + 2 * attributes.count("do_rotary")
    assert rotations == (0 if model_type == "gpt2" else 2 * layers)
    assert counts["Softmax"] == counts["ReduceMean"] == 0
    assert json.loads((folder / "exportkit.json").read_text())["graph"]["shares_buffer"]


@pytest.mark.parametrize(("model_type", "target"), [("llama", "ort"), ("qwen2", "ort"), ("llama", "web")])
def test_attention_rotates_and_splits_only_where_the_kernel_takes_each_rows_positions(model_type, target, exported):
    _, folder = exported(model_type, **({} if target == "ort" else {"target": target}))
    nodes = [node for node in graph_of(folder).graph.node if node.op_type == "GroupQueryAttention"]
    packed_and_rotating = {(not node.input[1], bool(node.input[9])) for node in nodes}
    assert packed_and_rotating == {(target == "ort",) * 2}


def test_portable_is_standard_onnx(exported):
    model, folder = exported("mistral", target="portable")
    onnx.checker.check_model(str(folder / "onnx" / "model.onnx"), full_check=True)
    assert [entry.domain for entry in graph_of(folder).opset_import] == [""]
    assert_all_passed(exportkit.check(folder, model))


def test_names_and_axes_follow_the_contract(exported):
    graph = graph_of(exported("llama")[1]).graph
    found = {
        info.name: [axis.dim_param or axis.dim_value for axis in info.type.tensor_type.shape.dim]
        for info in (*graph.input, *graph.output)
    }
    states = [f"{layer}.{name}" for layer in range(3) for name in ("key", "value")]
    assert list(found.items()) == [
        ("input_ids", ["batch_size", "sequence_length"]),
        ("attention_mask", ["batch_size", "total_sequence_length"]),
        ("position_ids", ["batch_size", "sequence_length"]),
        *((f"past_key_values.{state}", ["batch_size", 2, "past_sequence_length", 16]) for state in states),
        ("logits", ["batch_size", "sequence_length", 128]),
        *((f"present.{state}", ["batch_size", 2, "total_sequence_length", 16]) for state in states),
    ]


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "rows", [["000011", "111111"], ["111111", "000011"], ["110000", "111111"], ["111111", "101001"]]
)
def test_each_padded_row_equals_its_solo_run_in_plain_onnxruntime(model_type, rows, exported):
    model, folder = exported(model_type)
    session = onnxruntime.InferenceSession(str(folder / "onnx" / "model.onnx"))
    ids, mask = tokens(2, 9).numpy(), np.array([[int(digit) for digit in row + "111"] for row in rows])
    positions = (mask.cumsum(1) - 1).clip(0)
    past = {each.name: np.zeros((2, each.shape[1], 0, each.shape[3]), np.float32) for each in session.get_inputs()[3:]}
    steps = []
    for start, end in ((0, 6), (6, 7), (7, 9)):
        feed = {
            "input_ids": ids[:, start:end],
            "attention_mask": mask[:, :end],
            "position_ids": positions[:, start:end],
        }
        logits, *present = session.run(None, feed | past)
        past = dict(zip(past, present, strict=True))
        steps.append(logits)
    for row, kept in enumerate(mask == 1):
        assert_close(np.concatenate(steps, 1)[row, kept], model(torch.tensor(ids[row, kept])[None]).logits[0])


def test_last_logits_are_those_of_each_rows_last_unmasked_token(exported):
    model, folder = exported("llama", logits="last")
    assert graph_of(folder).graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    ids = tokens(2, 5)
    logits = exportkit.load(folder)(ids, torch.tensor([[1, 1, 0, 0, 0], [0, 0, 1, 1, 1]])).logits
    assert_close(logits[:, 0], torch.cat([model(ids[:1, :2]).logits[:, -1], model(ids[1:, 2:]).logits[:, -1]]))
    assert_all_passed(exportkit.check(folder, model))


def test_tied_weights_are_stored_once_and_the_folder_can_move(tmp_path, out):
    model = tiny_model("llama", vocab_size=20_000, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "source")
    files = exportkit.export(tmp_path / "source", out, check=False).files
    assert files["onnx/model.onnx_data"] < 1.05 * 4 * sum(parameter.numel() for parameter in model.parameters())
    assert_all_passed(exportkit.check(shutil.move(out, tmp_path / "moved"), scenarios="decode"))


def test_a_live_model_comes_back_unchanged(out):
    model = tiny_model("gpt2").to(torch.bfloat16).train()
    model.config._attn_implementation = "sdpa"

    def snapshot():
        attributes = [{key: repr(value) for key, value in vars(module).items()} for module in model.modules()]
        return attributes, [(id(each), each.dtype, each.requires_grad) for each in model.parameters()]

    before = snapshot()
    result = exportkit.export(model, out)
    assert_all_passed(result.report)
    assert "upcast" in result.notes[0]
    assert snapshot() == before
    model(tokens(1, 4), labels=tokens(1, 4)).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_pt2_passes_the_check_and_runs_with_torch_alone(exported, tmp_path):
    model, folder = exported("mistral", format="pt2")
    assert_all_passed(exportkit.check(folder, model))
    script = """if True:
        import json, sys, torch
        sys.modules.update(transformers=None, exportkit=None)
        one, states = torch.ones(1, 1, dtype=torch.long), [torch.zeros(1, 2, 0, 16) for _ in range(6)]
        logits, *states = torch.export.load(sys.argv[1]).module()(7 * one, one, 0 * one, *states)
        print(json.dumps([logits.tolist(), [list(state.shape) for state in states]]))"""
    logits, shapes = json.loads(run_python("-c", script, folder / "model.pt2").stdout)
    assert_close(logits, model(torch.tensor([[7]])).logits)
    assert shapes == [[1, 2, 1, 16]] * 6


def test_flat_decoder_exports_in_a_users_own_call():
    model = tiny_model("llama", num_hidden_layers=1)
    flat = exportkit.FlatDecoder(model)
    with exportkit.patched():
        program = torch.export.export(flat, flat.example_inputs(), dynamic_shapes=flat.dynamic_shapes())
    inputs = flat.example_inputs(batch=1, length=1, past=0)
    assert_close(program.module()(*inputs)[0].detach(), model(inputs[0]).logits)
    with pytest.raises(exportkit.InputError, match="takes 2 state tensors, and got 1"):
        flat(*inputs[:4])


def test_custom_code_needs_trust_and_then_exports(tmp_path, out):
    source = save_custom_decoder(tmp_path / "lantern")
    with pytest.raises(exportkit.InputError, match="--trust-remote-code"):
        exportkit.export(source, out)
    result = exportkit.export(source, out, trust_remote_code=True)
    assert_all_passed(result.report)
    assert result.fusions["attention"] == 3
    assert json.loads((out / "exportkit.json").read_text())["spec"]["splits_calls"]
    assert "sliding-window" in [each.name for each in result.report.scenarios]
    assert exportkit.load(out).generate(tokens(1, 4), max_new_tokens=3, min_new_tokens=3).shape == (1, 7)
    with pytest.raises(exportkit.InputError, match="--trust-remote-code"):  # the manifest grants no trust
        exportkit.check(out)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_is_right_on_both_sides_of_its_switch(kind, out):
    report = exportkit.export(rope_model(kind), out).report
    assert_all_passed(report)
    assert {"rope-switch", "rope-switch-prompt"} <= {each.name for each in report.scenarios}
