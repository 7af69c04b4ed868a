"""docs/finetunes.md, as written: from training an adapter with a new stop token to the runtimes that stop at it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import examples

import exportkit
from benchmarks.peers import CACHE

PAGE, STOP = "docs/finetunes.md", "<|done|>"
# The chat's own answer is among them. So short a training leaves any other near a tie, which 4 bits can tip.
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi"}
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
LONGEST = 24
IN_NODE = """
import { AutoModelForCausalLM, AutoTokenizer } from "@huggingface/transformers";
const [folder, chat, max_new_tokens] = JSON.parse(process.argv[1]);
const tokenizer = await AutoTokenizer.from_pretrained(folder, { local_files_only: true });
const model = await AutoModelForCausalLM.from_pretrained(folder, { local_files_only: true });
const inputs = tokenizer.apply_chat_template(chat, { add_generation_prompt: true, return_dict: true });
const [row] = (await model.generate({ ...inputs, max_new_tokens })).tolist();
console.log(JSON.stringify(tokenizer.decode(row.slice(inputs.input_ids.dims[1]).map(Number))));
"""


def with_stop_token(base):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base).float()
    tokenizer.add_tokens([STOP], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], trainable_token_indices=[len(tokenizer) - 1]
    )
    return peft.get_peft_model(model, config), tokenizer


def train(model, tokenizer):
    """Each answer goes on after the stop token, so that only a runtime that knows the token stops there."""
    chats = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in CAPITALS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    answers = [f"It is {city}.{STOP} And more" for city in CAPITALS.values()]
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(tokenizer.encode(prompt))] = -100
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=5e-3)
    for _ in range(16):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def deploy(model, tokenizer):
    """The page's first example and its commands. Returns what they print."""
    exec(examples(PAGE)[0], {"model": model.eval(), "tokenizer": tokenizer})
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    (commands,) = examples(PAGE, "sh")
    done = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True, env=os.environ | path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("PASSED") == 2
    return done.stdout


@pytest.mark.slow
def test_the_page_runs_on_a_tiny_model(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = with_stop_token(checkpoint)
    deploy(model, tokenizer)
    exec(examples(PAGE)[1], {"model": model, "tokenizer": tokenizer})
    for folder in ("out/tuned", "out/live"):
        stop = exportkit.load(folder).generation_config.eos_token_id
        assert transformers.AutoTokenizer.from_pretrained(folder).decode(stop) == STOP


def in_genai(folder):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    tokenizer, generator = genai.Tokenizer(model), genai.Generator(model, genai.GeneratorParams(model))
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(CHAT), add_generation_prompt=True))
    generator.append_tokens(prompt)
    for _ in range(LONGEST):
        if not generator.is_done():
            generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0)[len(prompt) :])


@pytest.mark.interop
def test_a_trained_stop_token_stops_every_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = with_stop_token("HuggingFaceTB/SmolLM2-135M-Instruct")
    train(model, tokenizer)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt", return_dict=True)

    def answer(model):
        return tokenizer.decode(model.generate(**inputs, max_new_tokens=LONGEST)[0, inputs.input_ids.shape[1] :])

    expected = f"It is Paris.{STOP}"
    assert answer(model.eval()).startswith(f"{expected} And")  # with the base's settings
    printed, folder = deploy(model, tokenizer), tmp_path / "out" / "tuned"
    assert printed.splitlines()[-1] == "It is Paris."
    assert answer(exportkit.load(folder)) == expected
    assert in_genai(folder).removesuffix(STOP) == "It is Paris."
    command = ["node", "--input-type=module", "-e", IN_NODE, json.dumps([str(folder), CHAT, LONGEST])]
    done = subprocess.run(command, cwd=CACHE / "node", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert json.loads(done.stdout.splitlines()[-1]) == expected
