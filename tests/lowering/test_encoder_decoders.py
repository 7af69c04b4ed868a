"""The passes that need a whole model with an encoder."""

import json

import onnx
import pytest
import torch
from helpers import assert_close

import exportkit
from models.seq2seq import tiny_seq2seq_model
from models.vision import tiny_vision_model

pytestmark = pytest.mark.slow

SOURCE = {"input_ids": torch.arange(5, 19).view(2, 7), "attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}
IDS = torch.tensor([[3, 9, 4], [3, 6, 8]])


@pytest.fixture(scope="module")
def t5():
    return tiny_seq2seq_model("t5")


@pytest.fixture(scope="module")
def fused(t5, tmp_path_factory):
    return exportkit.export(t5[0], tmp_path_factory.mktemp("t5") / "ort", tokenizer=t5[1], check=False)


@pytest.fixture(scope="module")
def web(t5, tmp_path_factory):
    return exportkit.export(t5[0], tmp_path_factory.mktemp("t5") / "web", tokenizer=t5[1], target="web", check=False)


def test_all_attention_is_fused(t5, fused):
    model, _ = t5
    assert fused.fusions["encoder attention"] == model.config.num_layers
    assert fused.fusions["cross-attention"] == fused.fusions["attention"] == model.config.num_decoder_layers
    assert_close(
        exportkit.load(fused.path)(**SOURCE, decoder_input_ids=IDS).logits,
        model(**SOURCE, decoder_input_ids=IDS).logits,
    )


def test_later_steps_neither_compute_nor_move_the_cross_state(t5, fused):
    exported = exportkit.load(fused.path)
    encoded = exported.get_encoder()(**SOURCE)
    mask = {"attention_mask": SOURCE["attention_mask"]}
    cache = exported(encoder_outputs=encoded, decoder_input_ids=IDS[:, :1], **mask).cache
    place = cache.cross_attention_cache.layers[0].keys.data_ptr()
    encoded.last_hidden_state.fill_(torch.nan)
    for step in (1, 2):
        logits = exported(encoder_outputs=encoded, decoder_input_ids=IDS[:, step, None], cache=cache, **mask).logits
    assert cache.cross_attention_cache.layers[0].keys.data_ptr() == place
    assert_close(logits[:, 0], t5[0](**SOURCE, decoder_input_ids=IDS).logits[:, 2])


def test_a_decoder_for_the_web_counts_its_own_tokens(t5, web):
    graph = onnx.load(web.path / "onnx" / "decoder_model_merged.onnx", load_external_data=False).graph
    assert not {"attention_mask", "position_ids"} & {each.name for each in graph.input}
    assert "encoder attention" not in web.fusions
    assert "configuration_files" not in json.loads((web.path / "config.json").read_text())
    settings = {"decoder_input_ids": IDS, "max_new_tokens": 5, "num_beams": 2}
    assert exportkit.load(web.path).generate(**SOURCE, **settings).equal(t5[0].generate(**SOURCE, **settings))


@pytest.mark.parametrize(
    "others", [{"decoder_attention_mask": torch.tensor([[1, 1, 1], [0, 1, 1]])}, {"decoder_position_ids": IDS}]
)
def test_it_refuses_padding_and_other_positions(web, others):
    with pytest.raises(exportkit.InputError, match="counts its own tokens"):
        exportkit.load(web.path)(**SOURCE, decoder_input_ids=IDS, **others)


def test_the_check_says_what_it_leaves_out(t5, web):
    report = exportkit.check(web.path, t5[0], scenarios=["left-pad-row1", "second-turn-batch"])
    padded, batch = report.scenarios
    assert (padded.status, batch.status) == ("not run", "passed")
    assert "takes no mask" in padded.reason


def test_for_the_web_a_pixel_mask_is_boolean(out):
    model, processor = tiny_vision_model("idefics3")
    settings = {"task": "image-text-to-text", "target": "web", "check": False}
    exportkit.export(model, out, processor=processor, **settings)
    graph = onnx.load(out / "onnx" / "vision_encoder.onnx", load_external_data=False).graph
    assert {each.name: each.type.tensor_type.elem_type for each in graph.input}[
        "pixel_attention_mask"
    ] == onnx.TensorProto.BOOL
    assert [each.status for each in exportkit.check(out, model, scenarios="pictures-uneven").scenarios] == ["passed"]
