"""The recorded steps are eager's, and replaying them tells a right graph from a wrong one with no source model."""

import json

import pytest
import torch
import transformers
from faults import FAULTS, rewrite
from helpers import assert_all_passed, assert_close, cli, copy_of, run_python, slow_if

import exportkit
from models.tiny import tiny_model

RECORDING = "recorded_steps.json"
TAKES_NO_NODE = "AzureExecutionProvider"  # every onnxruntime wheel has it, and it has no kernel of its own


def recorded(folder):
    (graph,) = json.loads((folder / RECORDING).read_text())["graphs"]
    return graph


def test_the_steps_decode_pad_take_a_second_turn_and_reach_the_fused_kernels(folder):
    steps = [step for scenario in recorded(folder)["scenarios"] for step in scenario["steps"]]
    sizes = {(len(step["input_ids"][0]), len(step["attention_mask"][0])) for step in steps}
    assert any(1 == new < total for new, total in sizes)
    assert any(1 < new < total for new, total in sizes)
    assert any(new >= 64 for new, _ in sizes)
    assert any(row[0] == 0 and len(row) >= 32 for step in steps for row in step["attention_mask"])
    assert (folder / RECORDING).stat().st_size < 100_000


def test_the_recorded_logits_are_the_eager_models(folder, checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    for scenario in recorded(folder)["scenarios"]:
        cache = transformers.DynamicCache()
        for step in scenario["steps"]:
            inputs = {name: torch.tensor(step[name]) for name in ("input_ids", "attention_mask", "position_ids")}
            logits = model(**inputs, past_key_values=cache).logits
            assert {each["row"] for each in step["expected"]} == set(range(len(logits)))
            for each in step["expected"]:
                assert_close(torch.tensor(each["logits"]), logits[each["row"], each["token"], each["ids"]])


def test_verify_needs_neither_torch_nor_transformers(folder, tmp_path):
    done = run_python("-X", "importtime", "-m", "exportkit", "verify", folder, "--json", tmp_path / "report.json")
    assert done.returncode == 0, done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "transformers"}
    assert "PASSED" in done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["providers"] == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    "fault",
    [
        "keys and values swapped on the way out",
        "a stale cache",
        "the present's rows reversed",
        "the mask ignored in one layer",
        "every row rotated as row 0",
        "interleaved rotation",
        "a NaN",
        "the head off by 2%",
    ],
)
def test_a_kernel_that_computes_something_else_fails(fault, folder, tmp_path):
    report = exportkit.verify(rewrite(copy_of(folder, tmp_path), FAULTS[fault][0]))
    assert report.verdict.startswith("FAILED")
    assert "step" in report.failures[0].explanation


def test_a_failed_replay_exits_with_1(folder, tmp_path):
    done = cli("verify", rewrite(copy_of(folder, tmp_path), FAULTS["the mask ignored"][0]))
    assert done.returncode == 1
    assert "FAILED" in done.stdout


KINDS = {
    "last logits of embeddings": ("llama", {"logits": "last", "inputs_embeds": True}),
    "pt2": ("gpt2", {"format": "pt2"}),
    "a hybrid": ("qwen3_next", {"target": "portable"}),
    "windows in fp16": ("gemma3_text", {"dtype": "fp16"}),
    "int4": ("llama", {"quantize": "int4"}),
}


@pytest.mark.parametrize("kind", slow_if(KINDS, lambda kind: kind != "last logits of embeddings"))
def test_every_kind_of_export_is_replayed(kind, out):
    model_type, options = KINDS[kind]
    exportkit.export(tiny_model(model_type), out, **options)
    report = exportkit.verify(out)
    assert_all_passed(report)
    assert {"decode", "long-prompt", "left-pad-row0", "second-turn"} <= {each.name for each in report.scenarios}


def test_an_unchecked_export_has_nothing_to_replay(exported):
    _, unchecked = exported()
    with pytest.raises(exportkit.InputError, match=r"no recorded steps.*--no-check"):
        exportkit.verify(unchecked)
    with pytest.warns(UserWarning, match=f"Nothing shows that the graph is right on {TAKES_NO_NODE}"):
        exportkit.load(unchecked, providers=TAKES_NO_NODE)


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph: graph["scenarios"].clear(),
        lambda graph: graph["scenarios"][0]["steps"][1]["expected"].clear(),
        lambda graph: graph["scenarios"][0]["steps"][0].update(scale=float("inf")),
        lambda graph: graph["tolerance"].update(cpu=5),
        lambda graph: graph.pop("states"),
    ],
)
def test_a_recording_that_could_not_fail_is_refused(damage, folder, tmp_path):
    copy, graph = copy_of(folder, tmp_path), recorded(folder)
    damage(graph)
    (copy / RECORDING).write_text(json.dumps({"format_version": 1, "graphs": [graph]}))
    with pytest.raises(exportkit.InputError, match=f"{RECORDING} is damaged"):
        exportkit.verify(copy)


@pytest.mark.parametrize("call", [exportkit.verify, exportkit.check])
@pytest.mark.parametrize(
    ("provider", "message"), [("cuda", "has no cuda"), (TAKES_NO_NODE, "took none of the graph's nodes")]
)
def test_a_run_on_the_cpu_never_passes_for_one_on_a_provider(call, provider, message, folder):
    with pytest.raises(exportkit.InputError, match=message):
        call(folder, provider=provider)


def test_a_quantized_graph_is_replayed_with_exact_activations_too(checkpoint, out):
    exportkit.export(checkpoint, out, quantize="int8")
    exportkit.load(out, providers=TAKES_NO_NODE)
    rewrite(out, lambda surgeon: surgeon.set(surgeon.attention(0), scale=0.255))
    with pytest.raises(exportkit.ParityError) as raised:
        exportkit.load(out, providers=TAKES_NO_NODE)
    assert all(each.name.endswith("-exact") for each in raised.value.report.failures)


def test_load_replays_on_any_provider_but_the_cpu(folder, tmp_path):
    wrong = rewrite(copy_of(folder, tmp_path), FAULTS["the mask ignored"][0])
    exportkit.load(folder, providers=TAKES_NO_NODE)
    with pytest.raises(exportkit.ParityError, match="verify=False") as raised:
        exportkit.load(wrong, providers=TAKES_NO_NODE)
    assert raised.value.report.failures[0].name == "left-pad-row0"
    exportkit.load(wrong, providers=TAKES_NO_NODE, verify=False)
    exportkit.load(wrong)
