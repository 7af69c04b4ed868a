"""A whole model's or a head's recording covers each of its graphs, and replays with no source model."""

import functools
import json
import math
import subprocess

import numpy as np
import onnx
import pytest
import torch
from helpers import assert_all_passed, assert_close, copy_of, run_python

import exportkit
from benchmarks.peers import CACHE
from exportkit.contract.manifest import Digest, Manifest
from models.tasks import SEQ2SEQ, SPEECH, VISION, export_tiny

RECORDING = "recorded_steps.json"
TAKES_NO_NODE = "AzureExecutionProvider"  # every onnxruntime wheel has it, and it has no kernel of its own
KINDS = {"t5": SEQ2SEQ, "llava": VISION, "llama": "text-classification"}
ENCODERS = {"t5": "encoder_model", "llava": "vision_encoder", "llama": "model"}
TYPES = [pytest.param(each, marks=[] if each == "llama" else pytest.mark.slow) for each in KINDS]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    @functools.cache
    def make(model_type):
        folder = tmp_path_factory.mktemp(model_type) / "out"
        model, _, exported = export_tiny(KINDS[model_type], model_type, folder, target="web")
        return model, exported.path

    return make


def recorded(folder):
    (graph,) = json.loads((folder / RECORDING).read_text())["graphs"]
    return graph


def edited(folder, tmp_path, stem, factor=1.0):
    """A copy whose graph's first result is multiplied by a factor."""
    copy = copy_of(folder, tmp_path, f"{stem}-{factor}")
    model = onnx.load(path := copy / "onnx" / f"{stem}.onnx", load_external_data=False)
    name = model.graph.output[0].name
    (last,) = (node for node in model.graph.node if name in node.output)
    last.output[list(last.output).index(name)] = "unscaled"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "factor"], [name]))
    onnx.save(model, path)
    return copy


def miscomputing(folder, tmp_path, stem):
    """As a faulty kernel would make it: the manifest is true to the files."""
    copy, name = edited(folder, tmp_path, stem, 1.05), f"onnx/{stem}.onnx"
    manifest = Manifest.read(copy)
    manifest.graph_files[name] = Digest.of(copy / name)
    manifest.write(copy)
    return copy


@pytest.mark.parametrize("model_type", TYPES)
def test_a_small_recording_replays_without_torch(model_type, checked):
    _, folder = checked(model_type)
    assert (folder / RECORDING).stat().st_size < 50_000
    done = run_python("-X", "importtime", "-m", "exportkit", "verify", folder)
    assert done.returncode == 0, done.stderr
    assert "PASSED" in done.stdout
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}


@pytest.mark.slow
def test_the_recorded_results_are_eagers_on_the_stated_formula(checked):
    model, folder = checked("llava")
    (call,) = recorded(folder)["encoder"]["calls"]
    (described,), (expected,) = call["inputs"], call["expected"]
    pixels = torch.tensor([math.sin(i) / 4 for i in range(math.prod(described["shape"]))]).view(described["shape"])
    (features,) = model.model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output
    assert_close(torch.tensor(expected["values"]), features.flatten()[expected["indices"]])


@pytest.mark.parametrize("model_type", TYPES)
def test_a_wrong_encoder_fails_verify_and_load_on_another_provider(model_type, checked, tmp_path):
    _, folder = checked(model_type)
    wrong = miscomputing(folder, tmp_path, ENCODERS[model_type])
    assert exportkit.verify(wrong).failures[0].name == "encode"
    exportkit.load(folder, providers=TAKES_NO_NODE)
    with pytest.raises(exportkit.ParityError, match=r"encode.*verify=False"):
        exportkit.load(wrong, providers=TAKES_NO_NODE)
    exportkit.load(wrong, providers=TAKES_NO_NODE, verify=False)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["t5", "llava"])
def test_a_wrong_decoder_fails(model_type, checked, tmp_path):
    report = exportkit.verify(miscomputing(checked(model_type)[1], tmp_path, "decoder_model_merged"))
    assert {each.name for each in report.failures} >= {"decode", "second-turn"}
    assert "encode" not in {each.name for each in report.failures}


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph: graph.pop("encoder"),
        lambda graph: graph["encoder"]["calls"].clear(),
        lambda graph: graph["encoder"]["calls"][0]["expected"].clear(),
        lambda graph: graph["encoder"]["calls"][0].update(tolerance=5),
    ],
)
def test_a_recording_that_could_not_fail_is_refused(damage, checked, tmp_path):
    copy = copy_of(checked("llama")[1], tmp_path)
    damage(graph := recorded(copy))
    (copy / RECORDING).write_text(json.dumps({"format_version": 2, "graphs": [graph]}))
    with pytest.raises(exportkit.InputError, match=f"{RECORDING} is damaged"):
        exportkit.verify(copy)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "scenario"), [("t5", "source"), ("llama", ())])
def test_an_edited_encoder_is_checked_and_loaded_only_on_request(model_type, scenario, checked, tmp_path):
    model, folder = checked(model_type)
    same, other = (edited(folder, tmp_path, ENCODERS[model_type], factor) for factor in (1.0, 1.05))
    with pytest.raises(exportkit.InputError, match="--allow-edits"):
        exportkit.load(same)
    exportkit.load(same, allow_edits=True)
    assert_all_passed(exportkit.verify(same, allow_edits=True))
    assert exportkit.check(same, model, scenarios=scenario).passed
    assert not exportkit.check(other, model, scenarios=scenario).passed


@pytest.mark.slow
def test_an_edit_that_renames_the_encoders_result_is_refused(checked, tmp_path):
    copy = edited(checked("t5")[1], tmp_path, "encoder_model")
    model = onnx.load(path := copy / "onnx" / "encoder_model.onnx", load_external_data=False)
    model.graph.output[0].name = "unscaled"
    onnx.save(model, path)
    with pytest.raises(exportkit.InputError, match=r"encoder_model.onnx was changed.*no output last_hidden_state"):
        exportkit.load(copy, allow_edits=True)


@pytest.mark.slow
def test_prompts_are_a_text_encoders_input(checked):
    model, folder = checked("t5")
    report = exportkit.check(folder, model, scenarios="prompt-1", prompts=["The house is wonderful."])
    (ran,) = (each for each in report.scenarios if each.steps)
    assert (ran.name, ran.status, ran.steps[0].step) == ("prompt-1", "passed", "call 0")
    (quality,) = report.prompts
    assert (quality.text, quality.tokens) == ("The house is wonderful.", 16)
    assert quality.kl < 1e-6


@pytest.mark.slow
def test_prompts_are_refused_for_a_model_that_takes_no_text(whole):
    model, _, folder = whole(SPEECH, "whisper")
    with pytest.raises(exportkit.InputError, match=r"--prompts gives text.*audio"):
        exportkit.check(folder, model, prompts=["Hello"])


VERIFY = """
import * as library from "@huggingface/transformers";
const [folder, kind] = process.argv.slice(1);
const { verify } = await import(`${folder}/verify.mjs`);
const model = await library[kind].from_pretrained(folder, { local_files_only: true });
console.log((await verify(model, library.Tensor)).verdict);
"""
CLASSES = {
    "t5": "AutoModelForSeq2SeqLM",
    "llava": "AutoModelForImageTextToText",
    "llama": "AutoModel",
}


@pytest.mark.interop
@pytest.mark.parametrize("model_type", CLASSES)
def test_the_module_for_browsers_replays_each_graph(model_type, checked, tmp_path):
    def verdict(folder):
        command = ["node", "--input-type=module", "-e", VERIFY, str(folder), CLASSES[model_type]]
        done = subprocess.run(command, cwd=CACHE / "node", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout.splitlines()[-1]

    _, folder = checked(model_type)
    assert verdict(folder) == f"PASSED on cpu: {len(exportkit.verify(folder).scenarios)} scenarios"
    assert verdict(miscomputing(folder, tmp_path, ENCODERS[model_type])).startswith("FAILED on cpu: encode")
