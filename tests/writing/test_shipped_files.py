"""The folder has the tokenizer, templates and settings that the model was used with, or the summary says so."""

import json
import re
from dataclasses import replace

import numpy as np
import peft
import pytest
import transformers
from helpers import cli, contents, copy_of, edit_json, save_checkpoint, tiny_tokenizer
from tuned import TEMPLATES, lora, save_own_tokenizer, shipped, small, with_tokens

import exportkit
from exportkit import InputError
from exportkit.contract.manifest import Manifest
from exportkit.contract.options import GraphOptions
from exportkit.loading.generation import given_generation_config
from exportkit.loading.source import open_source
from exportkit.loading.tokenizer import given_tokenizer, load_tokenizer
from exportkit.writing.configs import write_configs
from exportkit.writing.tokenizer import write_tokenizer
from exportkit.writing.tokenizer_notes import tokenizer_notes


def export(model, out, **options):
    """Returns the notes, as one text."""
    return "\n".join(exportkit.export(model, out, check=False, **options).notes)


@pytest.fixture
def base(tmp_path):
    return save_checkpoint(small(), tmp_path / "base")


@pytest.mark.parametrize("form", ["object", pytest.param("path", marks=pytest.mark.slow)])
def test_a_given_tokenizer_and_settings_are_shipped(form, base, tmp_path, out):
    tokenizer, settings = (
        with_tokens(105),
        transformers.GenerationConfig(eos_token_id=[2, 104], do_sample=True, top_k=7),
    )
    tokenizer.chat_template = TEMPLATES
    tokenizer.truncation_side = "left"
    if form == "path":
        tokenizer.save_pretrained(tokenizer := tmp_path / "tokenizer")
        settings.to_json_file(settings := tmp_path / "settings.json")
    model = transformers.AutoModelForCausalLM.from_pretrained(base) if form == "object" else base
    assert "The tokenizer" not in export(model, out, tokenizer=tokenizer, generation_config=settings)
    ours, generation = load_tokenizer(out), exportkit.load(out).generation_config
    assert (ours.encode("<new104>"), ours.chat_template) == ([104], TEMPLATES)
    assert form == "path" or ours.truncation_side == "left"
    assert {each["name"] for each in json.loads((out / "tokenizer_config.json").read_text())["chat_template"]} == {
        *TEMPLATES
    }
    assert (generation.eos_token_id, generation.top_k, generation.bos_token_id) == ([2, 104], 7, 1)
    assert json.loads((out / "genai_config.json").read_text())["search"]["top_k"] == 7


def test_a_bad_tokenizer_or_settings_are_refused(base, tmp_path, out):
    (tmp_path / "hot.json").write_text('{"temperature": "hot"}')
    refusals = [
        ({"tokenizer": tmp_path}, "holds no tokenizer"),
        ({"tokenizer": tmp_path / "absent"}, "does not exist. Pass a tokenizer's folder"),
        ({"tokenizer": tmp_path / "hot.json"}, "a tokenizer is a folder"),
        ({"tokenizer": tiny_tokenizer().backend_tokenizer}, "or a transformers tokenizer, not Tokenizer"),
        ({"generation_config": tmp_path}, "generation_config.json does not exist"),
        ({"generation_config": "absent.json"}, "absent.json does not exist"),
        ({"generation_config": tmp_path / "hot.json"}, "temperature must be a number"),
        ({"generation_config": {"top_k": 3}}, "or a GenerationConfig, not dict"),
    ]
    for options, message in refusals:
        with pytest.raises(InputError, match=message):
            export(base, out, **options)
    assert not out.exists()


def test_settings_may_be_named_by_their_folder(base):
    edit_json(base / "generation_config.json", repetition_penalty=1.5)
    assert given_generation_config(base, transformers.GenerationConfig()).repetition_penalty == 1.5


def test_sampling_settings_in_the_models_config_are_kept(base, out):
    (base / "generation_config.json").unlink()
    settings = {"do_sample": True, "temperature": 0.3, "top_p": 0.8, "repetition_penalty": 1.2, "eos_token_id": [2, 9]}
    edit_json(base / "config.json", **settings)
    shipped(base, out)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base).generation_config
    for config in (theirs, transformers.GenerationConfig.from_pretrained(out)):
        assert {name: getattr(config, name) for name in settings} == settings


@pytest.mark.parametrize(
    ("size", "rows", "stop", "note"),
    [
        (103, 128, 2, None),
        (130, 128, 2, "has 130 tokens, and the embedding table only 128 rows: .* '<new129>'"),
        (103, 105, 2, "has 105 rows, and the tokenizer only 103 tokens"),
        (103, 1024, 2, "has 1,024 rows, and the tokenizer only 103 tokens"),
        (103, 128, [2, 110], "stops at token 110, and the tokenizer has only 103"),
        (103, 128, 7, r"ends a text with '</s>' \(2\), at which the generation settings don't stop"),
    ],
)
def test_a_tokenizer_that_disagrees_with_the_model_is_noted(size, rows, stop, note, folder, tmp_path):
    source = open_source(small(eos_token_id=stop))
    source.tokenizer = given_tokenizer(with_tokens(size), False)
    write_tokenizer(source, tmp_path)
    write_configs(source, (manifest := Manifest.read(folder)).options, tmp_path)
    notes = tokenizer_notes(source, replace(manifest.spec, token_count=rows), tmp_path)
    assert len(notes) == bool(note)
    assert not note or re.search(note, notes[0])


def test_what_saving_a_tokenizer_loses_is_noted(out):
    (tokenizer := tiny_tokenizer()).split_special_tokens = True
    assert "differs from its source in its ids for a sample text" in export(small(), out, tokenizer=tokenizer)


@pytest.mark.parametrize("change", ["resized", "a stop token in a spare row"])
def test_a_live_model_with_new_tokens_does_not_get_the_old_tokenizer(change, base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert len(open_source(model).tokenizer.loaded) == 103
    if change == "resized":
        model.resize_token_embeddings(136)
    else:
        model.generation_config.eos_token_id = [2, 103]
    chosen = open_source(model).tokenizer
    assert chosen.loaded is None
    assert re.search("has no tokenizer: .* Pass yours as `tokenizer=`", chosen.notes[0])


def test_an_adapters_template_without_a_vocabulary_is_missed_aloud(base, tmp_path):
    lora(small()).save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter" / "chat_template.jinja").write_text("new")
    assert "no vocabulary, so they were left out" in open_source(base, adapter=tmp_path / "adapter").tokenizer.notes[0]


@pytest.mark.parametrize("first", ["shipped one", pytest.param("had none", marks=pytest.mark.slow)])
def test_a_tokenizer_saved_into_the_folder_outlives_force(first, base, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(base) if first == "shipped one" else small()
    export(model, out)
    (mine := with_tokens(105)).chat_template = TEMPLATES
    mine.save_pretrained(out)
    for _ in range(2):
        assert "the one that you saved into" in export(model, out, force=True)
        assert (len(load_tokenizer(out)), load_tokenizer(out).chat_template) == (105, TEMPLATES)
    export(model, out, force=True, tokenizer=base)
    assert len(load_tokenizer(out)) == 103
    assert not (out / "additional_chat_templates").exists()


@pytest.mark.slow
def test_force_never_hands_a_saved_tokenizer_to_another_model(base, folder, tmp_path):
    out = copy_of(folder, tmp_path)
    (out / "chat_template.jinja").write_text("mine")
    before = contents(out)
    with pytest.raises(InputError, match=f"Choose with --tokenizer {re.escape(str(out))} or"):
        export(base, out, force=True)
    assert contents(out) == before
    export(base, out, force=True, tokenizer=out)
    assert load_tokenizer(out).chat_template == "mine"
    export(base, out, force=True)  # that one was exportkit's to replace
    assert load_tokenizer(out).chat_template == tiny_tokenizer().chat_template


@pytest.mark.parametrize("name", [pytest.param("tokenizer.json", marks=pytest.mark.slow), "tokenizer_config.json"])
def test_force_mends_a_damaged_tokenizer(name, base, folder, tmp_path):
    ((out := copy_of(folder, tmp_path)) / name).write_text("{")
    export(base, out, force=True)
    assert len(load_tokenizer(out)) == 103


@pytest.mark.parametrize("vocabulary", ["letters.tiktoken", "tokenizer.model", "letters.ranks"])
def test_a_tokenizer_with_its_own_code_loads_from_the_folder(vocabulary, tmp_path, out):
    small().save_pretrained(source := save_own_tokenizer(tmp_path / "source", vocabulary))
    with pytest.raises(InputError, match="Pass --trust-remote-code"):
        shipped(source, tmp_path / "untrusted")
    assert shipped(source, out, trust_remote_code=True).encode("Cab") == [2, 0, 1]
    live = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert shipped(live, tmp_path / "live", trust_remote_code=True).encode("Cab") == [2, 0, 1]


def test_a_tokenizer_whose_code_cannot_run_here_is_shipped_with_the_reason(tmp_path, out):
    small().save_pretrained(source := save_own_tokenizer(tmp_path / "source"))
    (source / "ranks.py").write_text("import a_library_of_ranks\n")
    assert "a_library_of_ranks" in export(source, out, trust_remote_code=True)
    assert {"letters.tiktoken", "ranks.py", "tokenization_rank.py"} <= set(contents(out))


@pytest.mark.slow
def test_a_tokenizer_with_its_own_code_serves_every_command(tmp_path, out):
    small().save_pretrained(source := save_own_tokenizer(tmp_path / "source"))
    assert exportkit.export(source, out, quantize="int4", trust_remote_code=True).report.passed
    assert exportkit.check(out, prompts=["a cab"], scenarios="prompt-1", trust_remote_code=True).passed
    export(source, out, force=True, trust_remote_code=True)
    done = cli("generate", out, "a cab", "--max-new-tokens", 1, "--trust-remote-code")
    assert (done.returncode, len(done.stdout.strip())) == (0, 1)


@pytest.mark.slow
def test_a_tokenizer_larger_than_the_table_is_no_obstacle_to_calibration(base, out):
    (tokenizer := with_tokens(128)).add_tokens(["the"])
    assert "the model can't read a text with the others" in export(base, out, tokenizer=tokenizer, quantize="int4")


def test_a_named_adapter_has_the_files_that_were_saved_with_it(base, tmp_path):
    model, tuned = transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "tuned"
    peft.get_peft_model(model, peft.LoraConfig(), adapter_name="sft").save_pretrained(tuned)
    with_tokens(130).save_pretrained(tuned)
    transformers.GenerationConfig(eos_token_id=[2, 129]).save_pretrained(tuned)
    with pytest.raises(InputError, match="has its adapters in subfolders: sft"):
        open_source(tuned)
    source = open_source(tuned / "sft")
    assert (source.generation_config.eos_token_id, len(source.tokenizer.loaded)) == ([2, 129], 130)
    assert source.config.vocab_size == 130
    assert any(f"looked for in {tuned}." in note for note in source.notes)


def test_an_adapter_that_displaces_the_bases_own_is_noted(base, tmp_path):
    for folder in (tmp_path / "other", base):
        lora(transformers.AutoModelForCausalLM.from_pretrained(base)).save_pretrained(folder)
    assert any("itself was left out" in note for note in open_source(base, adapter=tmp_path / "other").notes)


def test_live_settings_that_json_has_no_form_for(tmp_path):
    model = small()
    model.generation_config.eos_token_id, model.generation_config.sequence_bias = [np.int64(5)], {(7, 8): 9.0}
    write_configs(open_source(model), GraphOptions(), tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())
    assert (saved["eos_token_id"], saved["sequence_bias"]) == ([5], [[[7, 8], 9.0]])
    assert model.generation_config.sequence_bias == {(7, 8): 9.0}
