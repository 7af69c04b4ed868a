"""Models whose pictures or sounds take the places of tokens: how they are split, and what their exports take."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import exportkit
from exportkit.errors import ExportError, InputError
from exportkit.loading.processor import ProcessorSource
from exportkit.tasks.prompted import Prompted
from exportkit.tasks.samples import Row, sample
from exportkit.writing.chat_template import keep_chat_template
from models.seq2seq import tiny_seq2seq_model
from models.vision import tiny_vision_model

PICTURES, SOUNDS = "image-text-to-text", "text2text-generation"
STEPS = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def exported(model, processor, task, folder):
    return exportkit.export(model, folder / "out", task=task, processor=processor, check=False)


def assert_generates_alike(ours, model, inputs):
    actual, expected = (torch.stack(each.generate(**inputs, **STEPS).logits) for each in (ours, model))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def refusal(model, processor, task, folder):
    with pytest.raises(ExportError) as raised:
        exported(model, processor, task, folder)
    assert not (folder / "out").exists()
    return str(raised.value)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda embeddings: embeddings.flip(1), "does not get the encoder's rows"),
        (lambda embeddings: embeddings[:, 1:], "one embedding for each token"),
        (lambda embeddings: torch.cat([embeddings[:, :-1], 2 * embeddings[:, -1:]], 1), "embeddings of the text"),
    ],
)
def test_a_model_that_does_more_than_replace_placeholders_is_refused(change, reason):
    model, processor = tiny_vision_model("llava")

    def changed(_, args, kwargs):
        return args, kwargs | {"inputs_embeds": change(kwargs["inputs_embeds"])}

    model.get_decoder().register_forward_pre_hook(changed, with_kwargs=True)

    with pytest.raises(ExportError, match=reason), torch.no_grad():
        Prompted.of(model, "image", [sample(processor, "image", [Row(5, ((56, 224),))], has_prompt=True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("git", "can't tell where the image goes"),
        ("mllama", "puts no rows of an encoder"),
        ("blip-2", "needs pixel_values in every call"),
        ("minicpmv4_6", "can't be taken apart"),
    ],
)
def test_a_model_of_another_build_is_refused_with_the_reason(model_type, reason, tmp_path):
    assert reason in refusal(*tiny_vision_model(model_type), PICTURES, tmp_path)


@pytest.mark.slow
def test_an_encoder_that_draws_random_numbers_is_refused(tmp_path):
    assert "draws random numbers" in refusal(*tiny_seq2seq_model("vibevoice_asr"), SOUNDS, tmp_path)


def test_a_processor_keeps_its_template_beside_the_tokenizers(tmp_path):
    _, processor = tiny_vision_model("llava")
    processor.tokenizer.chat_template = "the tokenizer's"
    processor.save_pretrained(tmp_path)
    processor.tokenizer.save_pretrained(tmp_path)

    keep_chat_template(ProcessorSource(given=processor), tmp_path)

    loaded = transformers.AutoProcessor.from_pretrained(tmp_path)
    assert (loaded.chat_template, loaded.tokenizer.chat_template) == (processor.chat_template, "the tokenizer's")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["idefics2", "llava_next"])
def test_pictures_of_any_size_count_and_colour(model_type, tmp_path):
    model, processor = tiny_vision_model(model_type)
    result = exported(model, processor, PICTURES, tmp_path)
    ours, processor = exportkit.load(tmp_path / "out"), transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    rows = [Row(2), Row(5, ((33, 47), (900, 1000), (64, 64), (150, 410))), Row(9, ((301, 97),))]
    black = {"images": [[Image.fromarray(np.zeros((70, 50, 3), np.uint8))]], "text": [f"{processor.image_token} a"]}

    assert not [note for note in result.notes if "chat templates" in note]
    assert_generates_alike(ours, model, sample(processor, "image", rows, has_prompt=True))
    assert_generates_alike(ours, model, processor(**black, return_tensors="pt"))
    assert_generates_alike(ours, model, processor(text=["No picture at all"], return_tensors="pt"))


@pytest.mark.slow
def test_a_prefix_attends_both_ways_in_the_first_call_alone(tmp_path):
    model, processor = tiny_vision_model("paligemma")
    exported(model, processor, PICTURES, tmp_path)
    inputs = sample(processor, "image", [Row(7, ((50, 60),))], has_prompt=True)
    more = {"input_ids": torch.tensor([[30, 31, 32]]), "token_type_ids": torch.zeros(1, 3, dtype=torch.long)}

    def both_calls(each):
        first = each(**inputs, use_cache=True)
        return first.logits, each(**more, cache=first.cache).logits

    with torch.no_grad():
        torch.testing.assert_close(both_calls(exportkit.load(tmp_path / "out")), both_calls(model), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2_audio", "musicflamingo", "moss_transcribe_diarize"])
def test_sounds_of_one_window_and_of_many(model_type, tmp_path):
    model, processor = tiny_seq2seq_model(model_type)
    exported(model, processor, SOUNDS, tmp_path)
    ours = exportkit.load(tmp_path / "out")
    short = sample(processor, "audio", [Row(3, seconds=0.4)], has_prompt=True)
    long = sample(processor, "audio", [Row(4, seconds=41.7), Row(12, seconds=3.1)], has_prompt=True)

    assert_generates_alike(ours, model, short)
    assert_generates_alike(ours, model, long)
    with pytest.raises(InputError):
        ours(**long | {name: short[name] for name in ("input_ids", "attention_mask")})
