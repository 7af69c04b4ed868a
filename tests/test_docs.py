"""The manual's examples run, and what it lists is what the code has."""

import re

import pytest
import torch
import transformers
import typer
from helpers import ROOT, examples, tiny_tokenizer

import exportkit
from exportkit.cli import app
from exportkit.loading.config import LIMITS
from exportkit.patching.catalog import PATCHES
from models.seq2seq import tiny_seq2seq_model


@pytest.fixture
def run(checkpoint, folder, tmp_path, monkeypatch):
    """Runs an example with the tiny model in place of SmolLM2."""
    monkeypatch.chdir(tmp_path)

    def run(code, names):
        code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", checkpoint.as_posix())
        exec(code.replace("out/smollm2", folder.as_posix()), names)
        return names

    return run


def test_the_plain_onnxruntime_loop_gives_eagers_tokens(run, checkpoint):
    ids = tiny_tokenizer()("The capital of France is", return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    expected = model.generate(ids, max_new_tokens=12, eos_token_id=None)[0].tolist()
    assert run(examples("docs/runtimes.md")[0], {})["ids"] == expected


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/patches.md", "docs/parity.md"])
def test_the_examples_of_a_page_run_in_order(page, run):
    names, blocks = {}, examples(page)
    assert blocks
    for code in blocks:
        run(code, names)


def test_the_loop_for_a_static_cache_gives_eagers_tokens(exported):
    model, folder = exported("mistral", cache="static", max_length=40, target="portable")
    exec(examples("docs/caches.md")[0].replace("out/smollm2-static", folder.as_posix()), names := {})
    assert names["ids"] == model.generate(torch.tensor([[1, 50, 60]]), max_new_tokens=8, eos_token_id=None)[0].tolist()


@pytest.mark.slow
def test_the_example_of_a_whole_model_runs(run, tmp_path):
    for each in tiny_seq2seq_model("t5"):
        each.save_pretrained(tmp_path / "t5")
    (code,) = examples("docs/whole-models.md")
    assert run(code.replace("google/flan-t5-small", "t5"), {})["model"].config.is_encoder_decoder


def test_the_manual_lists_every_option_name_patch_and_limit():
    manual = {path.stem: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}
    commands = typer.main.get_command(app).commands.values()
    options = {name for command in commands for parameter in command.params for name in parameter.opts if "--" in name}
    assert [name for name in options if name not in manual["cli"]] == []
    assert [name for name in exportkit.__all__ if name not in manual["python"]] == []
    assert [patch.name for patch in PATCHES if f"`{patch.name}`" not in manual["patches"]] == []
    assert [limit for limit in LIMITS.values() if f"{limit:,}" not in manual["cli"]] == []


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
