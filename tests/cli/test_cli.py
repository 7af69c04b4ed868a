"""The commands, as a shell sees them."""

import json
from xml.etree import ElementTree

import pytest
import transformers
from helpers import cli, contents, copy_of, edit_json, run_python, save_checkpoint, tiny_tokenizer

from exportkit.patching.catalog import PATCHES
from models.tiny import tiny_model


@pytest.mark.parametrize("arguments", [["--help"], ["export", "--help"], ["check", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    done = run_python("-X", "importtime", "-m", "exportkit", *arguments)
    assert "Usage: exportkit" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {
        "torch",
        "numpy",
        "transformers",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quantize", "int4", "--target", "portable"], "Drop one"),
        (["--format", "pt2", "--dtype", "fp16"], "apply to ONNX only"),
        (["--max-kl", "0.1"], "Add --quantize"),
        (["--quantize", "int4", "--max-kl", "nan"], "positive number"),
        (["--target", "tpu"], "tpu"),
    ],
)
def test_conflicting_options_are_exit_2(options, message, checkpoint, out):
    done = cli("export", checkpoint, "-o", out, *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_traceback_shows_only_when_verbose(tmp_path):
    assert "Traceback" not in cli("check", tmp_path / "nothing").stderr
    assert "Traceback" in cli("check", tmp_path / "nothing", "--verbose").stderr


@pytest.mark.slow
def test_a_model_that_cannot_be_exported_is_exit_3(tmp_path, out):
    done = cli("export", save_checkpoint(tiny_model("openai-gpt"), tmp_path / "source"), "-o", out)
    assert (done.returncode, done.stderr.splitlines()[-1][:33]) == (3, "Error: The model returns no cache")


def test_check_writes_every_report(folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("First prompt\nSecond <b>prompt</b>\n")
    files = [word for kind in ("json", "junit", "markdown", "html") for word in (f"--{kind}", tmp_path / "new" / kind)]
    done = cli("check", folder, "--prompts", tmp_path / "prompts.txt", "--skip", "long-*", *files)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("PASSED: 15 passed, 1 not run\n")
    assert len(json.loads((tmp_path / "new" / "json").read_text())["prompts"]) == 2
    assert ElementTree.parse(tmp_path / "new" / "junit").getroot()[0].get("tests") == "16"
    assert all("<b>prompt" not in (tmp_path / "new" / kind).read_text() for kind in ("markdown", "html"))


def test_generate_streams_eagers_answer_to_a_chat(folder, checkpoint):
    tokenizer, model = tiny_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    ids = tokenizer("[Hi]>", return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :], skip_special_tokens=True)
    assert expected.strip()
    assert cli("generate", folder, "Hi", "--chat", "--max-new-tokens", 8).stdout.split() == expected.split()


@pytest.mark.slow
def test_generate_follows_the_folders_beams_and_stop_strings(folder, checkpoint, tmp_path):
    settings = {"num_beams": 3, "num_return_sequences": 2, "stop_strings": ["zz"]}
    edit_json((edited := copy_of(folder, tmp_path)) / "generation_config.json", **settings)
    tokenizer, model = tiny_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    best = model.generate(tokenizer("Hi", return_tensors="pt").input_ids, max_new_tokens=8, num_beams=3)[0, 2:]
    done = cli("generate", edited, "Hi", "--max-new-tokens", 8)
    assert done.stdout.split() == tokenizer.decode(best, skip_special_tokens=True).split(), done.stderr
    assert cli("bench", edited, "--prompt-tokens", 4, "--new-tokens", 2, "--rounds", 1).returncode == 0


def test_a_report_never_overwrites_what_is_checked(folder, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("A prompt")
    copy = copy_of(folder, tmp_path)
    before = contents(tmp_path)
    for target in (prompts, copy / "exportkit.json", copy / "config.json", copy / "onnx" / "model.onnx_data"):
        done = cli("check", copy, "--prompts", prompts, "--json", target)
        assert (done.returncode, "would overwrite" in done.stderr) == (2, True)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_bench_reports_both_sides(folder):
    done = cli("bench", folder, "--prompt-tokens", 12, "--new-tokens", 3, "--rounds", 1)
    assert done.stdout.count("tokens/s") == 2, done.stderr
    assert "cache reused" in done.stdout


def test_patches_lists_each_one_and_whether_it_applies():
    found = {line.split()[0]: line.split()[1] for line in cli("patches").stdout.splitlines() if len(line.split()) > 1}
    assert all(found[patch.name] == ("applies" if patch.applies else "skipped") for patch in PATCHES)


def test_the_tokenizer_and_the_settings_that_are_named_ship(checkpoint, tmp_path, out):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<done>"])
    tokenizer.save_pretrained(tmp_path / "given")
    transformers.GenerationConfig(eos_token_id=len(tokenizer) - 1).save_pretrained(tmp_path / "given")
    options = ["--tokenizer", tmp_path / "given", "--generation-config", tmp_path / "given" / "generation_config.json"]
    assert cli("export", checkpoint, "-o", out, "--no-check", *options).returncode == 0
    stop = json.loads((out / "generation_config.json").read_text())["eos_token_id"]
    assert transformers.AutoTokenizer.from_pretrained(out).decode(stop) == "<done>"
