"""Faults planted in the graphs of whole models. The check must fail, and name the component and the layer."""

import numpy as np
import onnx
import pytest
from faults import Surgeon
from helpers import assert_all_passed, copy_of

import exportkit
from exportkit.contract.manifest import Digest, Manifest
from exportkit.runtime import encoder
from exportkit.runtime.encoder_decoder import EncoderDecoderShell
from models.tasks import SEQ2SEQ, SPEECH, VISION

DECODER = "decoder_model_merged"
slow = pytest.mark.slow


def planted(folder, tmp_path, stem, plant):
    """A copy of the folder that opens as if it had been exported with this fault."""
    folder, name = copy_of(folder, tmp_path), f"onnx/{stem}.onnx"
    model = onnx.load(folder / name)
    plant(Surgeon(model))
    onnx.save(model, folder / name)
    manifest = Manifest.read(folder)
    manifest.graph_files[name] = Digest.of(folder / name)
    manifest.write(folder)
    return folder


def reroute(s, name, op_type, *constants, **attributes):
    """All that read this input get it through one more node."""
    for node in s.graph.node:
        node.input[:] = [f"planted_{name}" if each == name else each for each in node.input]
    s.add(op_type, name, *(s.constant(*each) for each in constants), output=f"planted_{name}", **attributes)


def cross_state_branch(s, name):
    (node,) = (node for node in s.nodes("If") if "present.1.encoder.key" in node.output)
    branch = next(each.g for each in node.attribute if each.name == name)
    result = branch.output[list(node.output).index("present.1.encoder.key")].name
    return next(each for each in branch.node if result in each.output)


def stale_cross_state(s):
    """From the second step on, layer 1 reads what layer 0 left."""
    cross_state_branch(s, "else_branch").input[0] = "past_key_values.0.encoder.key"


def unmasked_encoder(s):
    reroute(s, "attention_mask", "Max", (1, np.int64))


def unmasked_cross_attention(s):
    reroute(s, "encoder_attention_mask", "Max", (1, np.int64))


def features_in_reverse(s):
    (node,) = (node for node in s.graph.node if "image_features" in node.output)
    node.output[0] = "true_features"
    bounds = (s.constant([each], np.int64) for each in (-1, -(2**62), 0, -1))
    s.add("Slice", "true_features", *bounds, output="image_features")


def rows_for_columns(s):
    reroute(s, "position_ids", "Gather", ([0, 2, 1], np.int64))


def causal_pictures(s):
    reroute(s, "token_type_ids", "Min", (0, np.int64))


def scaled(part):
    return lambda s: s.scale_weight(part, 1.05)


@pytest.mark.parametrize(
    ("task", "model_type", "stem", "plant", "scenario", "layer"),
    [
        (SEQ2SEQ, "t5", DECODER, stale_cross_state, "source", 1),
        pytest.param(SEQ2SEQ, "t5", "encoder_model", unmasked_encoder, "sources-padded", 0, marks=slow),
        pytest.param(VISION, "llava", "vision_encoder", scaled("layers.1.mlp.fc2.weight"), "picture", 1, marks=slow),
        pytest.param(SEQ2SEQ, "t5", DECODER, unmasked_cross_attention, "sources-padded", 1, marks=slow),
        pytest.param(SPEECH, "whisper", "encoder_model", scaled("layers.1.fc2.weight"), "sound", 1, marks=slow),
        pytest.param(VISION, "llava", "vision_encoder", features_in_reverse, "picture", None, marks=slow),
        pytest.param(VISION, "qwen2_5_vl", DECODER, rows_for_columns, "picture", 0, marks=slow),
        pytest.param(VISION, "gemma3", DECODER, causal_pictures, "picture", 1, marks=slow),
    ],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_a_planted_fault_is_found_and_placed(task, model_type, stem, plant, scenario, layer, whole, tmp_path):
    model, _, folder = whole(task, model_type)
    assert_all_passed(exportkit.check(folder, model, scenarios=scenario))
    (failure,) = exportkit.check(planted(folder, tmp_path, stem, plant), model, scenarios=scenario).failures
    assert (failure.divergence.component, failure.divergence.layer) == (stem, layer)
    assert f"{stem}, " in failure.explanation


@slow
def test_pictures_in_each_others_rows_are_found(whole, monkeypatch):
    model, _, folder = whole(VISION, "llava")
    split = encoder.split_items
    monkeypatch.setattr(encoder, "split_items", lambda *given: split(*given)[::-1])
    failure = exportkit.check(folder, model, scenarios="pictures-uneven").failures[0]
    assert (failure.divergence.component, failure.divergence.layer) == (DECODER, 0)
    assert "wrong rows: 0, 2" in failure.reason and "the encoder is right" in failure.reason


@slow
def test_a_cross_state_left_from_the_last_input_is_found(whole, monkeypatch):
    model, _, folder = whole(SPEECH, "whisper")
    first, context = {}, EncoderDecoderShell._context
    monkeypatch.setattr(EncoderDecoderShell, "_context", lambda *given: first.setdefault(given[-1], context(*given)))
    report = exportkit.check(folder, model, scenarios=["sound", "sound-call"])
    (failure,) = report.failures
    assert (failure.name, failure.divergence.tensor) == ("sound-call", "present.0.encoder.key")
