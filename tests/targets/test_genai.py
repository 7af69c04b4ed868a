"""Tiny exports in the real onnxruntime-genai, against eager's generate."""

import ast
import json
import subprocess

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from helpers import CHAT, ROOT, assert_close, edit_json, examples, run_python, tokens
from tokenizers import decoders, pre_tokenizers

import exportkit
from benchmarks import peers
from exportkit.contract.manifest import Manifest
from exportkit.targets import TARGETS
from models.tiny import tiny_model

pytestmark = pytest.mark.interop
LONG, SHORT, EOS, NEW = [5, 9, 33, 71, 20, 11, 8, 50, 61], [7, 44, 90], 2, 10
RECURRENT = ("qwen3_next", "mamba2", "falcon_h1", "nemotron_h")
TEXTS = ["The capital of France is", "Once", "It's 2024 (or so)...  two  spaces\n\n 12|x", "é 你好\u3002世界\u3000a…b"]


@pytest.fixture(scope="module")
def genai():
    import onnxruntime_genai

    return onnxruntime_genai


@pytest.fixture
def start(genai):
    """A generator that has read the rows, padded as genai's tokenizer pads them."""

    def start(folder, rows, **search):
        model, length = genai.Model(str(folder)), max(map(len, rows))
        pad = json.loads((folder / "genai_config.json").read_bytes())["model"]["pad_token_id"]
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(batch_size=len(rows), **search)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array([row + [pad] * (length - len(row)) for row in rows], np.int32))
        return generator

    return start


def before_eos(answer):
    return answer[: answer.index(EOS)] if EOS in answer else answer


@pytest.fixture
def answers(start):
    def answers(folder, rows, **search):
        length = max(map(len, rows))
        generator = start(folder, rows, max_length=length + NEW, **search)
        while not generator.is_done():
            generator.generate_next_token()
        return [before_eos(generator.get_sequence(row)[length:].tolist()) for row in range(len(rows))]

    return answers


def test_a_second_turn_is_right_once_the_last_token_has_been_run(start, exported):
    model, folder = exported("llama")
    generator = start(folder, [LONG], max_length=32)
    generator.generate_next_token()
    generator.get_logits()
    generator.append_tokens(np.array(SHORT, np.int32))
    expected = model(torch.tensor([generator.get_sequence(0).tolist()])).logits[0, -1]
    assert_close(generator.get_logits()[0, -1], expected)


def eager(model, rows, **settings):
    """Each row alone."""

    def alone(ids):
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, **settings)
        return before_eos(output[0, ids.shape[1] :].tolist())

    return [alone(torch.tensor([row])) for row in rows]


def last_logits(model, row):
    return model(torch.tensor([row])).logits[0, -1].detach()


def notes_of(folder):
    return " ".join(Manifest.read(folder).notes)


def export_with(out, model=None, **settings):
    model = model or tiny_model("llama")
    vars(model.generation_config).update(settings, _from_model_config=False)
    exportkit.export(model, out, check=False)
    return model


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("model_type", ["llama", "gemma4_text", "lfm2", *RECURRENT])
def test_a_family_gives_eagers_tokens(model_type, target, exported, answers, start):
    model, folder = exported(model_type, target=target, dtype="fp32")
    for rows in ([LONG], [LONG[:1]], [LONG[:3], SHORT]):
        assert answers(folder, rows) == eager(model, rows)
    generator = start(folder, [LONG], max_length=64)
    generator.append_tokens(np.array(SHORT, np.int32))
    assert_close(generator.get_logits()[0, 0], last_logits(model, LONG + SHORT))


FEWER_BITS = {"fp16": {"dtype": "fp16"}, "int4": {"quantize": "int4"}, "both": {"dtype": "fp16", "quantize": "int4"}}


@pytest.mark.parametrize("options", FEWER_BITS.values(), ids=FEWER_BITS)
@pytest.mark.parametrize("model_type", ["llama", "lfm2", "qwen3_next"])
def test_fewer_bits_give_the_tokens_that_load_gives(model_type, options, exported, answers):
    _, folder = exported(model_type, **options)
    assert answers(folder, [LONG]) == eager(exportkit.load(folder), [LONG])


@pytest.mark.parametrize("model_type", ["llama", "lfm2", "qwen3_next"])
def test_the_first_variant_runs_under_its_own_names(model_type, exported, answers):
    model, folder = exported(model_type, target="web", variant=("fp16", "q4"))
    assert not (folder / "onnx" / "model.onnx").exists()
    assert answers(folder, [LONG]) == eager(model, [LONG])


@pytest.mark.parametrize("model_type", ["deepseek_v2", "minimax", "inkling_text", "zaya"])
def test_a_cache_that_genai_lacks_gets_no_config(model_type, exported):
    _, folder = exported(model_type)
    assert not (folder / "genai_config.json").exists()
    assert "no config for onnxruntime-genai" in notes_of(folder)


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text", "lfm2", "qwen3_next"])
@pytest.mark.parametrize("target", TARGETS)
def test_uneven_batches_and_beams_are_right_or_noted(model_type, target, exported, answers):
    model, folder = exported(model_type, target=target, dtype="fp32")
    notes = notes_of(folder)
    if "one prompt at a time" in notes:
        with pytest.raises(RuntimeError, match="out of data bounds"):
            answers(folder, [LONG, SHORT])
    else:
        assert (answers(folder, [LONG, SHORT]) == eager(model, [LONG, SHORT])) == ("attention window" not in notes)
    is_right = answers(folder, [LONG], num_beams=3) == eager(model, [LONG], num_beams=3)
    assert is_right == ("beam search is wrong" not in notes)


def test_a_model_with_states_raises_once_a_row_has_ended(answers, out):
    model = tiny_model("lfm2")
    (stop, *_), other = eager(model, [LONG[:3], SHORT])
    assert stop not in other[:2]
    export_with(out, model, eos_token_id=stop)
    with pytest.raises(RuntimeError, match="out of data bounds"):
        answers(out, [LONG[:3], SHORT])


def test_a_model_that_counts_columns_is_noted(exported, start):
    model, folder = exported("mpt")
    generator = start(folder, [LONG, SHORT])
    generator.generate_next_token()
    rows = [[*row, token] for row, token in zip([LONG, SHORT], generator.get_next_tokens().tolist(), strict=True)]
    long, short = generator.get_logits()[:, 0]
    assert_close(long, last_logits(model, rows[0]))
    with pytest.raises(AssertionError):
        assert_close(short, last_logits(model, rows[1]))
    assert "ignores position_ids" in notes_of(folder)


@pytest.mark.parametrize("options", [{}, {"logits": "last", "hidden_states": True}, {"quantize": "int4"}], ids=str)
def test_a_prompt_may_end_in_eos_where_pad_is_eos(options, start, out):
    model = tiny_model("llama", pad_token_id=EOS)
    exportkit.export(model, out, check=False, **options)
    reference = exportkit.load(out) if "quantize" in options else model
    for rows in ([[*LONG, EOS]], [[*LONG, EOS], [*SHORT, EOS]]):
        for logits, row in zip(start(out, rows).get_logits(), rows, strict=True):
            assert_close(logits[0], last_logits(reference, row))


def test_a_long_context_is_not_allocated_and_can_be_used(start, out):
    model = export_with(out, tiny_model("llama", num_hidden_layers=1, max_position_embeddings=131072))
    assert start(out, [LONG]).get_output("present.0.key").shape[2] == 8192
    prompt = tokens(1, 8200)[0].tolist()
    with pytest.raises(RuntimeError, match="exceeds max length"):
        start(out, [prompt])
    generator = start(out, [prompt], max_length=131072, past_present_share_buffer=False)
    assert generator.get_output("present.0.key").shape[2] == len(prompt)
    model.set_attn_implementation("sdpa")
    expected = last_logits(model, prompt)
    torch.testing.assert_close(torch.tensor(generator.get_logits()[0, 0]), expected, rtol=0, atol=1e-2)
    generator = start(out, [LONG], max_length=131072)
    assert generator.get_output("present.0.key").shape[2] == 131072
    assert_close(generator.get_logits()[0, 0], last_logits(model, LONG))


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"num_beams": 3},
        {"num_beams": 3, "length_penalty": 0.0, "early_stopping": True},
    ],
    ids=str,
)
def test_a_setting_changes_the_tokens_as_in_eager(settings, answers, out):
    rows, model = tokens(4, 24).tolist(), export_with(out, **settings)
    expected = eager(model, rows)
    assert expected != eager(tiny_model("llama"), rows)
    assert [answers(out, [row])[0] for row in rows] == expected


def test_min_length_counts_the_prompt(start, out):
    stop = eager(tiny_model("llama"), [LONG])[0][0]
    model = export_with(out, eos_token_id=stop, min_length=len(LONG) + 1, max_length=len(LONG) + 4)
    generator = start(out, [LONG])
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == model.generate(torch.tensor([LONG]))[0].tolist()


@pytest.mark.parametrize("settings", [{}, {"top_k": 0}, {"top_k": 0, "top_p": 0.6, "temperature": 0.7}], ids=str)
def test_sampling_draws_from_eagers_distribution(settings, start, out):
    model = export_with(out, do_sample=True, **settings)
    output = model.generate(torch.tensor([SHORT]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    expected, drawn = output.scores[0][0].softmax(-1).numpy(), []
    for seed in range(100):
        generator = start(out, [SHORT] * 32, max_length=8, random_seed=seed)
        generator.generate_next_token()
        drawn += generator.get_next_tokens().tolist()
    found = np.bincount(drawn, minlength=len(expected)) / len(drawn)
    assert found[expected == 0].sum() == 0
    assert np.abs(found - expected).sum() / 2 < 0.1


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
PRE_TOKENIZERS = {
    "PreTrainedTokenizerFast": BYTES,
    "CohereTokenizerFast": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), BYTES]),
    "BloomTokenizerFast": pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(
                tokenizers.Regex(" ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"), "isolated"
            ),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    ),
}
TEMPLATES = {"default": CHAT, "tool_use": "tools: " + CHAT}
MESSAGES = [{"role": "user", "content": "Once"}]
IN_TRANSFORMERS_JS = """
import { AutoTokenizer } from "@huggingface/transformers";
const [folder, texts, messages] = JSON.parse(process.argv[1]);
const tokenizer = await AutoTokenizer.from_pretrained(folder, { local_files_only: true });
const chat = (chat_template) => tokenizer.apply_chat_template(messages, { chat_template, tokenize: false });
console.log(JSON.stringify([texts.map((text) => tokenizer.encode(text)), ["default", "tool_use"].map(chat)]));
"""


def byte_level_checkpoint(folder, class_name, bos="<s>"):
    """A trained tokenizer that adds BOS, pads with EOS and has two chat templates, beside a model of its size."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer, core.decoder = PRE_TOKENIZERS[class_name], decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=BYTES.alphabet(), show_progress=False
    )
    core.train_from_iterator([(ROOT / "exportkit/tasks/calibration.txt").read_text("utf-8"), *TEXTS * 50], trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
    )
    special = {"bos_token": bos, "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATES, **special)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=class_name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)  # a class may add tokens of its own
    model = tiny_model("llama", vocab_size=len(tokenizer), pad_token_id=EOS)
    model.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("class_name", PRE_TOKENIZERS)
def test_three_libraries_read_the_tokenizer_alike(class_name, genai, tmp_path, out):
    _, source = byte_level_checkpoint(tmp_path / "source", class_name)
    assert exportkit.export(tmp_path / "source", out, check=False).notes == []
    ids = [source.encode(text) for text in TEXTS]
    chats = [source.apply_chat_template(MESSAGES, chat_template=name, tokenize=False) for name in TEMPLATES]

    theirs = genai.Tokenizer(genai.Model(str(out)))
    theirs.update_options(add_special_tokens="true")
    assert [theirs.encode(text).tolist() for text in TEXTS] == ids
    assert [theirs.decode(row) for row in theirs.encode_batch(TEXTS).as_numpy()] == TEXTS
    assert theirs.apply_chat_template(json.dumps(MESSAGES), add_generation_prompt=False) == chats[0]

    again = transformers.AutoTokenizer.from_pretrained(out)
    assert (type(again), again.chat_template, [again.encode(text) for text in TEXTS]) == (type(source), TEMPLATES, ids)

    command = ["node", "--input-type=module", "-e", IN_TRANSFORMERS_JS, json.dumps([str(out), TEXTS, MESSAGES])]
    done = subprocess.run(command, cwd=peers.CACHE / "node", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [ids, chats]


@pytest.mark.parametrize("bos", ["<s>", "</s>"])
def test_the_manuals_example_adds_bos(bos, tmp_path):
    model, tokenizer = byte_level_checkpoint(tmp_path / "source", "PreTrainedTokenizerFast", bos)
    exportkit.export(tmp_path / "source", tmp_path / "out" / "smollm2", check=False)
    (code,) = examples("docs/genai.md")
    code += "print([generator.get_sequence(row).tolist() for row in range(len(prompts))])"
    done = run_python("-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    prompts = [tokenizer.encode(text) for text in TEXTS[:2]]
    rows, length = ast.literal_eval(done.stdout.splitlines()[-1]), max(map(len, prompts))
    for prompt, row, answer in zip(prompts, rows, eager(model, prompts), strict=True):
        assert row[0] == tokenizer.bos_token_id
        assert (row[: len(prompt)], before_eos(row[length : length + NEW])) == (prompt, answer)


@pytest.mark.parametrize("target", TARGETS)
def test_the_manuals_example_gives_smollm2s_answers(target, tmp_path):
    exportkit.export(peers.SMOLLM2, tmp_path / "out" / "smollm2", target=target, check=False)
    done = run_python("-c", *examples("docs/genai.md"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    tokenizer = transformers.AutoTokenizer.from_pretrained(peers.checkpoint())
    model = transformers.AutoModelForCausalLM.from_pretrained(peers.checkpoint(), dtype=torch.float32)
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS[:2]]
    expected = [tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :]) for ids in prompts]
    assert [ast.literal_eval(line) for line in done.stdout.splitlines()] == expected
