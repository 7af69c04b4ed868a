"""The check catches faults, says where they are, and raises no false alarm."""

import json
import shlex

import onnx
import pytest
import torch
from faults import FAULTS, faulty_graph, rewrite, swapped_presents
from helpers import assert_all_passed, cli, graph_of, needs_v5

import exportkit
from exportkit import InputError
from exportkit.contract.report import Report
from exportkit.contract.state import Slot
from exportkit.lowering.passes import order
from exportkit.parity.compare import TOLERANCE, Tolerance, difference, state_difference
from exportkit.patching import engine
from exportkit.patching.patch import MODELS, Patch, Replace, to
from exportkit.targets import Kernel
from models.tiny import tiny_model


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_its_layer_named(fault, exported, tmp_path):
    (model, folder), (plant, layer) = exported("mistral"), FAULTS[fault]
    report = exportkit.check(faulty_graph(folder, plant, tmp_path), model, skip=["decode", "long-prompt"])
    assert not report.passed
    assert {each.divergence.layer for each in report.failures if each.divergence} == {layer}


@pytest.mark.parametrize("seed", range(5))
def test_no_false_alarm(seed, exported):
    model, folder = exported("mistral")
    assert_all_passed(exportkit.check(folder, model, seed=seed))


def test_both_sides_take_each_others_cache(exported):
    model, folder = exported("llama")
    (scenario,) = exportkit.check(folder, model, scenarios="decode").scenarios
    assert len(scenario.steps) == 23
    assert [each.step.partition(", ")[2] for each in scenario.steps[-2:]] == [
        "the graph on eager's cache",
        "eager on the graph's cache",
    ]
    assert set(scenario.steps[-1].errors) == {
        "logits",
        *(f"present.{n}.{kind}" for n in range(3) for kind in ("key", "value")),
    }


@pytest.mark.slow
def test_large_logits_are_no_fault_and_hide_none(out):
    model = tiny_model("llama")
    model.lm_head.weight.data *= 200
    assert_all_passed(exportkit.export(model, out).report)
    assert not exportkit.check(rewrite(out, swapped_presents) / "onnx", model).passed


def test_a_nan_and_comparing_nothing_fail():
    assert difference(torch.tensor([torch.nan]), torch.tensor([torch.nan])).error == torch.inf
    assert difference(torch.zeros(0), torch.zeros(0)).error == torch.inf
    assert not Report("graph", "model", 1e-3, 1e-4).passed


def test_a_state_of_no_width_must_be_empty_on_both_sides():
    slot, mask = Slot(0, "value", (1, None, 0)), torch.ones(2, 3)
    empty, full = torch.zeros(2, 1, 3, 0), torch.zeros(2, 1, 3, 4)
    pairs = ((empty, empty), (empty, full), (full, empty))
    assert [state_difference(slot, *pair, mask).error for pair in pairs] == [0, torch.inf, torch.inf]
    assert state_difference(Slot(0, "value", (1, None, 4)), empty, empty, mask).error == torch.inf


def test_tokens_that_amplify_rounding_are_no_alarm(exported, monkeypatch):
    model, folder = exported("llama")
    monkeypatch.setitem(TOLERANCE, "fp32", Tolerance(1e-9, 1e-9))  # below any rounding
    (scenario,) = exportkit.check(folder, model, scenarios="empty-past").scenarios
    assert scenario.status == "not run"
    assert "rounding alone" in scenario.reason


@pytest.mark.slow
def test_a_failed_export_publishes_nothing_and_names_the_stage(out, monkeypatch):
    def wrong_scale(graph):
        node = graph.nodes("GroupQueryAttention")[0]
        node.attributes["scale"] = type(node.attributes["scale"])("scale", node.attributes["scale"].type, 0.3)

    monkeypatch.setattr(order, "STRUCTURE", (*order.STRUCTURE, order.Step(wrong_scale, Kernel.ATTENTION)))
    with pytest.raises(exportkit.ParityError, match="first wrong stage: fused ONNX") as caught:
        exportkit.export(tiny_model("llama", num_hidden_layers=1), out)
    assert caught.value.exit_status == 1
    assert "check=False" in caught.value.report.failures[0].replay
    assert list(out.parent.iterdir()) == []


@pytest.mark.slow
def test_a_failure_whose_tokens_are_redrawn_is_still_blamed(out, monkeypatch):
    from exportkit.lowering.aten import OPERATORS
    from exportkit.parity import turns

    played, draws = turns._played, []

    def first_draw_too_sensitive(open_eager, subject, plan, draw):
        draws.append(draw)
        cases = played(open_eager, subject, plan, draw)
        for case in cases:
            case.evidence.too_sensitive = lambda tolerance: draw == 0
        return cases

    monkeypatch.setitem(OPERATORS, "silu", OPERATORS["relu"])
    monkeypatch.setattr(turns, "_played", first_draw_too_sensitive)
    with pytest.raises(exportkit.ParityError, match="first wrong stage: standard ONNX"):
        exportkit.export(tiny_model("llama", num_hidden_layers=1), out)
    assert draws == [0, 1] * 4


def test_other_weights_are_not_blamed_on_the_exporter(exported):
    report = exportkit.check(exported("llama")[1], tiny_model("llama", seed=1), scenarios="empty-past")
    assert not report
    assert report.failures[0].stage == "saved files"
    assert "made from other weights" in report.notes[-1]


@pytest.mark.slow
def test_a_wrong_patch_is_caught_and_blamed(out, monkeypatch):
    wrong = Patch("wrong", "", (Replace(f"{MODELS}:rotate_half", to(lambda x: x)),))
    monkeypatch.setattr(engine, "PATCHES", (*engine.PATCHES, wrong))
    with pytest.raises(exportkit.ParityError, match="first wrong stage: patched eager"):
        exportkit.export(tiny_model("llama", num_hidden_layers=1), out)


def test_a_wrong_translation_is_blamed(out, monkeypatch):
    from exportkit.lowering.aten import OPERATORS

    monkeypatch.setitem(OPERATORS, "silu", OPERATORS["relu"])
    with pytest.raises(exportkit.ParityError, match="first wrong stage: standard ONNX"):
        exportkit.export(tiny_model("llama", num_hidden_layers=1), out)


@pytest.mark.slow
def test_code_that_differs_while_tracing_is_blamed(out):
    model = tiny_model("llama", num_hidden_layers=1)
    model.lm_head.register_forward_hook(lambda _, args, logits: logits * (2 if torch.compiler.is_exporting() else 1))
    with pytest.raises(exportkit.ParityError, match="first wrong stage: traced program"):
        exportkit.export(model, out)


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (lambda x: x * 2 if x.sum() > 0 else x, r"(?s)layers.1.mlp \(LlamaMLP\), at test_parity.py:\d+.*x.sum\(\) > 0"),
        (lambda x: x + sum(range(x.shape[1])), r"(?s)layers.1.mlp .*sum\(range.*fixes a batch size or a length"),
        (lambda x: x * 2 if x.shape[1] > 20 else x, r"branches on a size \(sequence_length <= 20\) at test_parity.py"),
    ],
)
def test_code_that_cannot_be_traced_is_named(branch, message, out):
    model = tiny_model("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, output: branch(output))
    with pytest.raises(exportkit.ExportError, match=message):
        exportkit.export(model, out, check=False)


def test_thorough_adds_real_prefills(out):
    model = tiny_model("mistral", num_hidden_layers=1, sliding_window=600, max_position_embeddings=2048)
    exportkit.export(model, out, check=False)
    report = exportkit.check(out, model, scenarios="sliding-*", thorough=True)
    assert_all_passed(report)
    assert {each.name: each.steps[0].step for each in report.scenarios} == {
        "sliding-window": "step 0 (prefill)",
        "sliding-window-tiled": "step 1 (decode)",
        "sliding-window-prompt": "step 0 (prefill)",
        "sliding-window-prompt-tiled": "step 1 (append)",
    }


@needs_v5
def test_where_eager_disagrees_with_itself_nothing_counts_as_passed(exported):
    model, folder = exported("mamba")
    found = {each.name: each for each in exportkit.check(folder, model, scenarios=["decode", "second-turn"]).scenarios}
    assert (found["decode"].status, found["second-turn"].status) == ("passed", "not run")
    assert "eager disagrees with itself" in found["second-turn"].reason


def test_prompts_add_kl_agreement_and_the_first_changed_token(folder, checkpoint, tmp_path):
    (good,) = exportkit.check(folder, prompts=["Hello there"], scenarios="prompt-*").prompts
    assert (good.kl < 1e-6, good.top1, good.first_difference) == (True, 1.0, None)
    graph = faulty_graph(folder, FAULTS["the past zeroed"][0], tmp_path)
    (bad,) = exportkit.check(graph, checkpoint, prompts=["Hello there"], scenarios="prompt-*").prompts
    assert bad.kl > 0.01
    assert bad.top1 < 1
    assert bad.first_difference >= 1  # the first token needs no past


@pytest.mark.slow
def test_the_replay_command_runs_one_case(folder, checkpoint, tmp_path):
    graph = faulty_graph(folder, FAULTS["the mask ignored"][0], tmp_path)
    failure = exportkit.check(graph, checkpoint, scenarios="left-pad-row1").failures[0]
    done = cli(*shlex.split(failure.replay)[1:], "--json", tmp_path / "report.json")
    assert done.returncode == 1
    assert "wrong rows: 1" in " ".join(done.stdout.split())
    assert [each["name"] for each in json.loads((tmp_path / "report.json").read_text())["scenarios"]] == [
        "left-pad-row1"
    ]


def renamed(folder, rename):
    model = graph_of(folder, weights=True)
    for info in (*model.graph.input, *model.graph.output):
        old, info.name = info.name, rename(info.name)
        for names in (each for node in model.graph.node for each in (node.input, node.output)):
            names[:] = [info.name if name == old else name for name in names]
    return model


def test_another_tools_names_and_extra_inputs(exported, tmp_path):
    eager, folder = exported("llama")

    def rename(name):
        kind, _, rest = name.partition(".")
        return {"past_key_values": f"input.cache.layers.{rest}s", "present": f"output.cache.layers.{rest}s"}.get(
            kind, name
        )

    model = renamed(folder, rename)
    model.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, tmp_path / "theirs.onnx")
    assert_all_passed(exportkit.check(tmp_path / "theirs.onnx", eager))


def test_a_graph_that_cannot_be_driven_is_refused_with_its_names(exported, tmp_path):
    eager, folder = exported("llama")
    onnx.save(renamed(folder, lambda name: name.replace("position_ids", "where_am_i")), tmp_path / "odd.onnx")
    with pytest.raises(InputError, match="does not understand: where_am_i"):
        exportkit.check(tmp_path / "odd.onnx", eager)


@pytest.mark.parametrize("part", ["", "onnx"])
@pytest.mark.parametrize("change", [{"num_hidden_layers": 2}, {"head_dim": 8}, {"vocab_size": 100}], ids=str)
def test_a_model_of_another_shape_is_bad_input(change, part, exported):
    with pytest.raises(InputError, match="Pass the model that was exported"):
        exportkit.check(exported("llama")[1] / part, tiny_model("llama", **change))


def test_an_unknown_scenario_lists_the_real_ones(folder):
    with pytest.raises(InputError, match=r"No scenario matches 'left'.*left-pad-row0"):
        exportkit.check(folder, scenarios="left")
