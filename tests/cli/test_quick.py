"""`exportkit generate` starts without torch where that gives the same text, and only there."""

import json
from dataclasses import replace

import pytest
import tokenizers
import transformers
from helpers import copy_of, edit_json, needs_v5, run_python, slow_if, tiny_tokenizer

import exportkit
from exportkit.cli.streaming import stream
from exportkit.contract.manifest import Manifest
from exportkit.loading.tokenizer import TokenizerSource
from exportkit.runtime.text import PlainTokenizer, still_holds
from exportkit.writing.tokenizer_record import record_tokenizer

TEXTS = ["Hi", " two  spaces , 12345\n\tand more . ", "<s>caf\xe9 \u4f60\u597d</s>x"]


def generate(folder, *arguments):
    """The finished process, and whether it did without torch and transformers."""
    done = run_python("-X", "importtime", "-m", "exportkit", "generate", folder, *arguments)
    return done, not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}


def by_transformers(folder, capsys, prompt, chat=False):
    stream(exportkit.load(folder), str(folder), prompt, chat, None, False)
    return capsys.readouterr().out


def test_it_prints_what_transformers_would_and_stops_there(folder, tmp_path, capsys):
    edit_json((copy := copy_of(folder, tmp_path)) / "generation_config.json", repetition_penalty=1.4)
    answer = exportkit.load(copy).generate(tiny_tokenizer()("[Hi]>", return_tensors="pt").input_ids, max_new_tokens=40)
    edit_json(copy / "generation_config.json", eos_token_id=[int(answer[0, -1])])
    for chat in (False, True):
        done, is_quick = generate(copy, "Hi", *["--chat"] * chat)
        assert (done.stdout, is_quick) == (by_transformers(copy, capsys, "Hi", chat).replace("\r", "\n"), True)
    assert 5 < len(done.stdout) <= 41


@pytest.mark.parametrize("name", ["model.onnx_data", "model.onnx"])
@pytest.mark.parametrize("damage", slow_if(["flipped", "cut", "missing"], lambda damage: damage != "flipped"))
def test_a_damaged_file_is_refused_before_any_text(folder, tmp_path, name, damage):
    data = bytearray((path := copy_of(folder, tmp_path) / "onnx" / name).read_bytes())
    data[-5] ^= 1
    path.write_bytes(data if damage == "flipped" else data[:100])
    if damage == "missing":
        path.unlink()
    done, is_quick = generate(path.parent.parent, "Hi")
    assert (done.returncode, done.stdout, is_quick) == (2, "", True)
    problem = {"flipped": "was altered after the export", "cut": "has 100 bytes", "missing": "is missing"}[damage]
    assert f"{name} {problem}" in done.stderr


@pytest.mark.slow
def test_an_edited_template_is_obeyed(folder, tmp_path, capsys):
    ((copy := copy_of(folder, tmp_path)) / "chat_template.jinja").write_text("{{ messages[0].content }}, he said")
    done, is_quick = generate(copy, "Hi", "--chat")
    assert (done.stdout, is_quick) == (by_transformers(copy, capsys, "Hi, he said").replace("\r", "\n"), False)


@pytest.mark.slow
def test_a_damaged_record_leaves_the_tokenizer_to_transformers(folder, tmp_path, capsys):
    path = (copy := copy_of(folder, tmp_path)) / "exportkit.json"
    edit_json(path, tokenizer_record=json.loads(path.read_text())["tokenizer_record"] | {"model": {"type": "none"}})
    done, is_quick = generate(copy, "Hi")
    assert (done.stdout, is_quick) == (by_transformers(copy, capsys, "Hi").replace("\r", "\n"), False)


def test_the_record_holds_only_for_its_files_and_its_transformers(folder, tmp_path):
    record = Manifest.read(folder).tokenizer_record
    assert still_holds(record, copy_of(folder, tmp_path))
    assert not still_holds(replace(record, transformers="4.0.0"), folder)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "added_tokens.json"):
        with (copy_of(folder, tmp_path, name) / name).open("a") as file:
            file.write(" ")
        assert not still_holds(record, tmp_path / name)


def saved(folder, **settings):
    """A trained tokenizer, whose pre-tokenizer most classes of transformers 5 replace."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [tokenizers.pre_tokenizers.Digits(individual_digits=True), tokenizers.pre_tokenizers.ByteLevel(False)]
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Sequence(steps), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=steps[1].alphabet(), show_progress=False
    )
    core.train_from_iterator(TEXTS, trainer)
    core.enable_truncation(3)
    core.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))
    return record_tokenizer(TokenizerSource(folder), folder)


TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if tools is none %}{% generation %}{{ message.content | trim }}{% endgeneration %}{% endif %}
    {% if 'Hi' in message.content %}{% break %}{% endif %}{{ strftime_now('%Y') }}
    {% if 'more' in message.content %}{{ raise_exception('No more') }}{% endif %}
{% endfor %}"""


@needs_v5
@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizer"])
def test_the_record_gives_what_the_class_makes_of_the_file(tmp_path, name):
    record = saved(tmp_path, tokenizer_class=name, chat_template=TEMPLATE, add_bos_token=True, pad_token="<new>")
    plain, own = PlainTokenizer.open(tmp_path, record), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in [*TEXTS, "a<new>"]:
        for special in (False, True):
            assert (ids := plain.encode(text, special)) == own(text, add_special_tokens=special).input_ids
            assert plain.decode(ids, special) == own.decode(ids, skip_special_tokens=special)
        chat = [{"role": "user", "content": text}]
        expected = None if "more" in text else own.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert plain.as_chat(text) == expected


@needs_v5
@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {
            "clean_up_tokenization_spaces": True,
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
        },
    ],
)
def test_a_tokenizer_with_work_of_its_own_has_no_record(tmp_path, settings):
    assert saved(tmp_path, **{"tokenizer_class": "GPT2Tokenizer"} | settings) is None
