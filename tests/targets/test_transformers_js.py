"""transformers.js under Node gives eager's tokens for types that it knows, and for those that it does not."""

import json
import subprocess

import pytest
import torch
from helpers import tokens

import exportkit
from benchmarks.peers import CACHE
from exportkit.writing import onnx_files
from models.tiny import tiny_model

pytestmark = pytest.mark.interop

GENERATE = """
import { AutoModelForCausalLM, Tensor } from "@huggingface/transformers";
const [folder, ids, mask] = JSON.parse(process.argv[1]);
const tensor = (rows) => new Tensor("int64", BigInt64Array.from(rows.flat(), BigInt), [rows.length, rows[0].length]);
const model = await AutoModelForCausalLM.from_pretrained(folder, { local_files_only: true });
const { loadVerified } = await import(`${folder}/verify.mjs`);
const [{ verdict }] = (await loadVerified(() => model, Tensor)).reports;
const output = await model.generate({ input_ids: tensor(ids), attention_mask: tensor(mask), max_new_tokens: 8 });
console.log(JSON.stringify([verdict, output.tolist().map((row) => row.map(Number))]));
"""
IDS, MASK = tokens(2, 7), torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7])
KNOWN = ("llama", "gpt2", "bloom", "gemma3_text", "deepseek_v3")
UNKNOWN = ("mixtral", "falcon", "gpt_bigcode", "gemma3n_text")
HYBRIDS = ("lfm2", "qwen3_next", "falcon_h1", "jamba", "deepseek_v4", "qwen4_exp_text")


def generate(folder):
    command = ["node", "--input-type=module", "-e", GENERATE, json.dumps([str(folder), IDS.tolist(), MASK.tolist()])]
    return subprocess.run(command, cwd=CACHE / "node", capture_output=True, text=True)


def assert_eagers_tokens(model, folder):
    done = generate(folder)
    assert done.returncode == 0, done.stderr[-2000:]
    verdict, rows = json.loads(done.stdout.splitlines()[-1])
    assert verdict.startswith("PASSED on cpu")  # where it ran, although WebGPU was asked for first
    assert rows == model.generate(IDS, attention_mask=MASK, max_new_tokens=8).tolist()


@pytest.mark.parametrize("model_type", KNOWN + UNKNOWN + HYBRIDS)
def test_a_type_gives_eagers_tokens(model_type, out):
    model = tiny_model(model_type)
    if not getattr(model.config, "ple_layer_ids", None):  # whose n-grams start with that token
        model.generation_config.eos_token_id = model.config.eos_token_id = None
    exportkit.export(model, out, target="web", variant="fp32")
    assert_eagers_tokens(model, out)


@pytest.mark.parametrize("variant", ["q8", "q4"])
def test_quantized_experts_give_the_tokens_that_load_gives(variant, out):
    exportkit.export(tiny_model("mixtral", eos_token_id=None), out, target="web", variant=variant)
    assert_eagers_tokens(exportkit.load(out), out)


def test_the_default_target_does_not_load(folder):
    done = generate(folder)
    assert done.returncode != 0
    assert "GroupQueryAttention" in done.stderr


def test_split_data_files_are_all_loaded(monkeypatch, out):
    monkeypatch.setattr(onnx_files, "_BROWSER_FILE", 100_000)
    model = tiny_model("llama")
    assert "onnx/model.onnx_data_2" in exportkit.export(model, out, target="web").files
    assert_eagers_tokens(model, out)
