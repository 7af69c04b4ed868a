"""transformers.js under Node gives eager's tokens for models with an encoder."""

import json
import subprocess

import numpy as np
import pytest
import torch
import transformers
from helpers import assert_close

import exportkit
from benchmarks.peers import CACHE
from exportkit.tasks.pictures import picture
from exportkit.tasks.samples import Row, sample
from models.heads import CLASSIFIER, tiny_head_model
from models.seq2seq import tiny_seq2seq_model

pytestmark = pytest.mark.interop

GENERATE = """
import { readFileSync } from "node:fs";
import * as library from "@huggingface/transformers";
const { folder, kind, tensors, settings, source } = JSON.parse(readFileSync(0, "utf8"));
const arrays = { int64: (data) => BigInt64Array.from(data, BigInt), float32: (data) => Float32Array.from(data) };
const inputs = {};
for (const [name, [type, data, dims]] of Object.entries(tensors)) {
  inputs[name] = new library.Tensor(type, arrays[type](data), dims);
}
if (source) {
  const processor = await library.AutoProcessor.from_pretrained(folder, { local_files_only: true });
  const image = new library.RawImage(Uint8ClampedArray.from(source.pixels), source.width, source.height, 3);
  const prompt = processor.apply_chat_template(source.messages, { add_generation_prompt: true });
  // Its resizing differs from Pillow's, so the pixels stay those that eager got.
  const { pixel_values, ...others } = await processor(prompt, [image], { do_image_splitting: false });
  Object.assign(inputs, others);
}
const model = await library[kind].from_pretrained(folder, { local_files_only: true });
const output = model.can_generate ? await model.generate({ ...inputs, ...settings }) : (await model(inputs)).logits;
console.log(JSON.stringify(output.tolist().map((row) => row.map(Number))));
"""
SETTINGS = {"max_new_tokens": 10, "do_sample": False}


def generated(folder, kind, inputs, source=None, **settings):
    tensors = {
        name: [str(each.dtype).removeprefix("torch."), each.flatten().tolist(), each.shape]
        for name, each in inputs.items()
    }
    job = {"folder": str(folder), "kind": kind, "tensors": tensors, "settings": SETTINGS | settings, "source": source}
    command = ["node", "--input-type=module", "-e", GENERATE]
    done = subprocess.run(command, input=json.dumps(job), cwd=CACHE / "node", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def for_the_web(hub_id, out, kind, **options):
    """The eager model, and the processor in the export's folder."""
    exportkit.export(hub_id, out, target="web", check=False, **options)
    eager = getattr(transformers, kind).from_pretrained(hub_id, dtype=torch.float32)
    return eager, transformers.AutoProcessor.from_pretrained(out)


def test_whisper(out):
    kind, settings = "AutoModelForSpeechSeq2Seq", {"language": "en", "task": "transcribe"}
    eager, processor = for_the_web("openai/whisper-tiny", out, kind)
    features = sample(processor, "audio", [Row(1, seconds=4.0)], has_prompt=False)["input_features"]
    expected = eager.generate(features, return_dict_in_generate=True, **SETTINGS, **settings).sequences
    assert expected.shape[1] > 6
    assert generated(out, kind, {"input_features": features}, **settings) == expected.tolist()


def test_flan_t5_in_a_padded_batch(out):
    kind = "AutoModelForSeq2SeqLM"
    eager, tokenizer = for_the_web("google/flan-t5-small", out, kind)
    texts = [
        "translate to German: The old house at the end of our street has a wonderful garden, and we go there often."
    ]
    inputs = tokenizer([*texts, "Write a long story about a dog."], padding=True, return_tensors="pt")
    assert generated(out, kind, inputs) == eager.generate(**inputs, **SETTINGS).tolist()


def test_smolvlm_with_its_own_processor(out):
    kind = "AutoModelForImageTextToText"
    eager, processor = for_the_web("HuggingFaceTB/SmolVLM-256M-Instruct", out, kind, task="image-text-to-text")
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]}]
    image, prompt = (
        picture(96, 96, np.random.default_rng(0)),
        processor.apply_chat_template(messages, add_generation_prompt=True),
    )
    inputs = processor(text=prompt, images=[image], do_image_splitting=False, return_tensors="pt")
    source = {"messages": messages, "pixels": np.asarray(image).ravel().tolist(), "width": 96, "height": 96}
    found = generated(out, kind, {"pixel_values": inputs["pixel_values"]}, source)
    assert found == eager.generate(**inputs, **SETTINGS).tolist()


def test_a_type_that_it_does_not_know_as_a_variant(out):
    model, tokenizer = tiny_seq2seq_model("pegasus")
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    model.generation_config.forced_eos_token_id = model.config.forced_eos_token_id = None
    exportkit.export(model, out, tokenizer=tokenizer, target="web", variant="fp32", check=False)
    inputs = {"input_ids": torch.arange(5, 19).view(2, 7), "attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}
    expected = model.generate(**inputs, **SETTINGS, num_beams=1)
    assert json.loads((out / "config.json").read_text())["model_type"] == "t5"
    assert generated(out, "AutoModelForSeq2SeqLM", inputs) == expected.tolist()
    assert exportkit.load(out).generate(**inputs, **SETTINGS, num_beams=1).equal(expected)


def test_a_classifier(out):
    model = tiny_head_model("llama", CLASSIFIER)
    exportkit.export(model, out, task=CLASSIFIER, target="web", check=False)
    inputs = {"input_ids": torch.tensor([[5, 9, 7], [8, 6, 0]]), "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}
    expected = model(**inputs).logits
    assert_close(torch.tensor(generated(out, "AutoModelForSequenceClassification", inputs)), expected)
    assert_close(exportkit.load(out)(**inputs).logits, expected)
    assert transformers.AutoConfig.from_pretrained(out).model_type == "llama"
