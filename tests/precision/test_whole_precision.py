"""fp16, int8 and int4 reach every graph of a whole model or a head, and the check sees each of them."""

import onnx
import pytest
import torch
from helpers import copy_of

import exportkit
from exportkit.contract.manifest import Digest, Manifest
from models.seq2seq import tiny_seq2seq_model
from models.tasks import SEQ2SEQ, SPEECH, VISION, export_tiny

DECODER, ENCODER = "decoder_model_merged", "encoder_model"


def initializers(folder, stem):
    graph = onnx.load(folder / "onnx" / f"{stem}.onnx", load_external_data=False).graph
    return {each.name: each for each in graph.initializer}


def place(tensor):
    return {entry.key: entry.value for entry in tensor.external_data}


def float_matrices(folder, stem):
    tensors = initializers(folder, stem).values()
    floats = (each for each in tensors if each.data_type == onnx.TensorProto.FLOAT and "scales" not in each.name)
    return [each.name for each in floats if "weight" in each.name and len(each.dims) == 2 and min(each.dims) >= 32]


@pytest.mark.slow
def test_both_graphs_are_quantized_and_their_table_is_stored_once(whole):
    _, _, folder = whole(SEQ2SEQ, "t5", quantize="int8")
    assert float_matrices(folder, ENCODER) == float_matrices(folder, DECODER) == []
    first, second = (initializers(folder, stem)["shared.weight.codes"] for stem in (ENCODER, DECODER))
    assert place(first) == place(second) != {}


@pytest.mark.slow
@pytest.mark.parametrize(("stem", "part"), [(ENCODER, "SelfAttention.o"), (DECODER, "EncDecAttention.k")])
def test_wrong_codes_are_found_in_the_encoder_and_in_the_first_steps_branch(stem, part, whole, tmp_path):
    model, _, folder = whole(SEQ2SEQ, "t5", quantize="int8")
    copy = copy_of(folder, tmp_path)
    codes = next(each for name, each in initializers(copy, stem).items() if part in name and name.endswith(".codes"))
    name = f"onnx/{place(codes)['location']}"
    with (copy / name).open("r+b") as file:
        file.seek(int(place(codes)["offset"]))
        file.write(bytes(32))
    manifest = Manifest.read(copy)
    manifest.graph_files[name] = Digest.of(copy / name)
    manifest.write(copy)
    (failure,) = exportkit.check(copy, model, scenarios="source-short").failures
    assert failure.name == "weights"
    assert part in failure.reason


@pytest.mark.slow
def test_what_overflows_fp16_in_the_encoder_stays_in_fp32(out):
    model, tokenizer = tiny_seq2seq_model("t5")
    with torch.no_grad():
        model.encoder.block[-1].layer[1].DenseReluDense.wo.weight.mul_(1e5)
    exported = exportkit.export(model, out, tokenizer=tokenizer, dtype="fp16", check=False)
    name = f"encoder.block.{len(model.encoder.block) - 1}.layer.1.DenseReluDense.wo.weight"
    assert float_matrices(out, ENCODER) == [f"{name}.T"]
    assert any(note.startswith(f"{name} stays in fp32") for note in exported.notes)
    assert exportkit.check(out, model, scenarios="source-short").passed


@pytest.mark.slow
def test_a_budget_holds_for_the_whole_on_inputs_of_its_kind(out):
    model, _, exported = export_tiny(SPEECH, "whisper", out, quantize="int4", max_kl=0.002, check=False)
    report = exportkit.check(out, model, scenarios="sound")
    assert report.passed
    assert report.quality.text == "held-out English prose after synthetic sounds"
    assert 0.0001 < report.quality.kl <= 0.002
    quantized = Manifest.read(out).graph.quantized
    assert {each.bits for name, each in quantized.items() if ".encoder." in name} >= {4}
    assert not any("calibration saw no product" in note for note in exported.notes)


@pytest.mark.slow
def test_a_variant_rounds_the_vision_encoder_too(out):
    model, _, exported = export_tiny(VISION, "llava", out, target="web", variant="q4f16", check=False)
    assert float_matrices(out, "vision_encoder_q4f16") == []
    assert not any("calibration saw no product" in note for note in exported.notes)
    report = exportkit.check(out, model, scenarios="picture")
    assert report.passed
    assert report.quality.text == "held-out English prose after synthetic pictures"


@pytest.mark.slow
def test_a_budget_holds_for_a_classifier(out):
    _, _, exported = export_tiny("text-classification", "llama", out, quantize="int4", max_kl=0.005)
    assert 0 < exported.report.quality.kl <= 0.005
    assert {each.bits for each in Manifest.read(out).graph.quantized.values()} == {4, 8}


@pytest.mark.slow
def test_the_cuda_target_packs_the_rows_of_a_prompt_with_pictures(whole):
    model, _, folder = whole(VISION, "llava", target="cuda")
    assert Manifest.read(folder).graph.packs_rows
    assert exportkit.check(folder, model, scenarios=["pictures-uneven", "pictures-beams"]).passed
