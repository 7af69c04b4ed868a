"""Real checkpoints with an encoder."""

import numpy as np
import pytest
import torch
import transformers
from helpers import assert_all_passed
from PIL import Image, ImageDraw

import exportkit
from exportkit.tasks.samples import Row, sample

pytestmark = pytest.mark.real


def exported(name, out, auto_class, **options):
    assert_all_passed(exportkit.export(name, out, **options).report)
    eager = auto_class.from_pretrained(name, dtype=torch.float32)
    return exportkit.load(out), eager, transformers.AutoProcessor.from_pretrained(out)


def test_flan_t5_translates(out):
    ours, eager, tokenizer = exported("google/flan-t5-small", out, transformers.AutoModelForSeq2SeqLM)
    texts = ["Translate to German: The house is small.", "Answer yes or no. Is snow, as it falls in winter, white?"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    for beams in (1, 4):
        ids = ours.generate(**inputs, max_new_tokens=20, num_beams=beams)
        assert ids.equal(eager.generate(**inputs, max_new_tokens=20, num_beams=beams))
        assert "Haus" in tokenizer.decode(ids[0])


def test_whisper_gives_eagers_tokens_for_short_and_long_sounds(out):
    ours, eager, processor = exported("openai/whisper-tiny", out, transformers.AutoModelForSpeechSeq2Seq)
    short = sample(processor, "audio", [Row(1, seconds=4), Row(1, seconds=9)], False)
    time = np.arange(16000 * 45) / 16000
    melody = np.sin(2 * np.pi * 220 * time * (1 + time // 0.5 % 4 / 4)).astype(np.float32) / 4
    long = processor(melody, sampling_rate=16000, return_tensors="pt", truncation=False, padding="longest")
    for inputs, settings in ((short, {}), (short, {"return_timestamps": True}), (long, {"return_timestamps": True})):
        first, second = (each.generate(**inputs, **settings, max_new_tokens=24) for each in (ours, eager))
        assert first.equal(second)


def test_smolvlm_sees_a_picture(out):
    name, auto_class = "HuggingFaceTB/SmolVLM-256M-Instruct", transformers.AutoModelForImageTextToText
    ours, eager, processor = exported(name, out, auto_class, task="image-text-to-text")
    picture = Image.new("RGB", (300, 300), "white")
    ImageDraw.Draw(picture).ellipse((50, 50, 250, 250), fill="red")
    content = [{"type": "image"}, {"type": "text", "text": "What colour is the circle?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], do_image_splitting=False, return_tensors="pt")
    ids = ours.generate(**inputs, max_new_tokens=12)
    assert ids.equal(eager.generate(**inputs, max_new_tokens=12))
    assert "red" in processor.decode(ids[0, inputs.input_ids.shape[1] :]).lower()
