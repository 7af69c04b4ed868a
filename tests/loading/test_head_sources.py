"""A classifier or an embedder is read as its user reads it, or refused by name."""

import json

import peft
import pytest
import torch
import transformers
from helpers import assert_close, edit_json, tokens
from sentences import DENSE, add_modules, write
from tuned import lora, small

import exportkit
from exportkit import InputError
from exportkit.loading.source import open_source
from exportkit.tasks.heads import HeadSource
from models.heads import CLASSIFIER, EMBEDDER, tiny_head_model

IDS = tokens(3, 6)
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
POOLED = {
    "cls": lambda states, places: states[0],
    "max": lambda states, places: states.amax(0),
    "mean": lambda states, places: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, places: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, places: places @ states / places.sum(),
    "lasttoken": lambda states, places: states[-1],
}
OLD_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def classifier(**settings):
    return tiny_head_model("llama", CLASSIFIER, num_hidden_layers=1, **settings)


def answers(source, **inputs):
    """Of the reference, and of the model that would be traced."""
    heads = HeadSource(source)
    return [
        each.encode({"input_ids": IDS, "attention_mask": MASK, **inputs}) for each in (heads.eager(), heads.merged())
    ]


def assert_answers_as(source, model, name):
    for answer in answers(source):
        assert_close(answer[name], model(IDS, attention_mask=MASK)[name])


def pooled(model, modes, prompt=0):
    """Row by row, of the tokens alone."""
    rows = [states[kept != 0] for states, kept in zip(model(IDS, MASK).last_hidden_state, MASK, strict=True)]
    places = [torch.arange(1.0, len(row) + 1) for row in rows]
    pairs = zip(rows, places, strict=True)
    return torch.stack([torch.cat([POOLED[mode](a[prompt:], b[prompt:]) for mode in modes]) for a, b in pairs])


@pytest.fixture(scope="module")
def base():
    return small().model


@pytest.fixture
def embedder(base, tmp_path):
    return saved(base, tmp_path / "embedder")


def test_a_classifier_names_its_task(tmp_path):
    for given in (model := classifier(), saved(model, tmp_path)):
        source = open_source(given)
        assert source.task == CLASSIFIER
        assert_answers_as(source, model, "logits")


def test_a_live_base_model_is_an_embedder(base):
    assert open_source(base).task == EMBEDDER


@pytest.mark.parametrize("make", [small, lambda: small(tie_word_embeddings=True), classifier, lambda: small().model])
def test_any_decoder_gives_its_base_model(make, tmp_path):
    for given in (model := make(), saved(model, tmp_path)):
        assert_answers_as(source := open_source(given, task=EMBEDDER), model.base_model, "last_hidden_state")
        assert not any("does not use" in note for note in source.notes)


def test_a_part_of_the_base_model_is_never_dropped(tmp_path):
    model = small()
    model.model.embed_positions = torch.nn.Embedding(4, 64)
    with pytest.raises(InputError, match=r"embed_positions\.weight, .* part of the decoder"):
        open_source(saved(model, tmp_path), task=EMBEDDER).eager()


def test_an_untied_base_model_is_told_its_task(embedder):
    with pytest.raises(InputError, match=r"missing weights.* --task feature-extraction"):
        open_source(embedder).eager()


def test_a_head_is_never_random(tmp_path, out):
    base = saved(model := small(), tmp_path / "base")
    lora(small()).save_pretrained(adapter := tmp_path / "adapter")
    for given, tuned in ((model, None), (model.model, None), (base, None), (base, adapter)):
        with pytest.raises(InputError, match="no trained classification head"):
            exportkit.export(given, out, task=CLASSIFIER, adapter=tuned)


@pytest.mark.parametrize("name", ["LlamaForTokenClassification", "LlamaForSequenceClassificationWithGates"])
def test_another_class_is_no_classifier(name, tmp_path):
    edit_json(saved(classifier(), tmp_path) / "config.json", architectures=[name])
    with pytest.raises(InputError, match=f"is a {name}, and the task text-classification takes"):
        open_source(tmp_path, task=CLASSIFIER)


def test_an_encoder_is_refused(tmp_path):
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9, intermediate_size=8)
    model = transformers.BertForSequenceClassification(config)
    for given in (model, model.bert, saved(model, tmp_path)):
        for task in (None, EMBEDDER):
            with pytest.raises(InputError, match="is an encoder"):
                open_source(given, task=task)


def test_an_adapter_brings_its_head_and_its_labels(tmp_path):
    base = saved(small(), tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=5, attn_implementation="eager"
    )
    (adapted := lora(model, task_type="SEQ_CLS")).save_pretrained(adapter := tmp_path / "adapter")
    for source in map(open_source, (adapted, adapter)):
        assert (source.task, source.config.num_labels) == (CLASSIFIER, 5)
        assert_answers_as(source, adapted, "logits")
    assert_answers_as(open_source(adapter, task=EMBEDDER), model.model, "last_hidden_state")
    write(adapter / "config.json", {"id2label": dict(enumerate("abcde")), "pad_token_id": 7})
    config = open_source(base, adapter=adapter).config
    assert (config.id2label[4], config.pad_token_id) == ("e", 7)


@pytest.mark.parametrize("task_type", ["CAUSAL_LM", "FEATURE_EXTRACTION"])
def test_an_embedder_takes_an_adapter_of_either_layout(task_type, tmp_path):
    base = saved(model := small(), tmp_path / "base")
    adapted = lora(model if task_type == "CAUSAL_LM" else model.model, task_type=task_type)
    adapted.save_pretrained(tmp_path / "adapter")
    for source in (open_source(base, adapter=tmp_path / "adapter", task=EMBEDDER), open_source(adapted, task=EMBEDDER)):
        assert_answers_as(source, model.model, "last_hidden_state")


def test_a_token_classifiers_adapter_is_refused():
    model = transformers.LlamaForTokenClassification(small().config)
    with pytest.raises(InputError, match="is a TOKEN_CLS adapter"):
        open_source(peft.get_peft_model(model, peft.LoraConfig(task_type="TOKEN_CLS")), task=EMBEDDER)


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        ({"embedding_dimension": 64, "pooling_mode": "lasttoken"}, ["lasttoken"]),
        ({"pooling_mode": list(reversed(POOLED))}, list(reversed(POOLED))),
        ({"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False}, ["mean"]),
        ({f"pooling_mode_{flag}": True for flag in reversed(OLD_FLAGS)}, list(POOLED)),
    ],
)
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_is_as_the_files_state(pooling, modes, include_prompt, base, embedder):
    add_modules(embedder, pooling | {"include_prompt": include_prompt})
    for answer in answers(open_source(embedder), prompt_length=torch.tensor([2, 2, 2])):
        assert_close(answer["sentence_embedding"], pooled(base, modes, 0 if include_prompt else 2))


def test_the_modules_after_the_pooling(base, embedder):
    second = {"in_features": 8, "out_features": 6, "bias": False, "activation_function": "torch.nn.Identity"}
    modules = ("Dense", DENSE), ("Dropout", {"dropout": 0.5}), ("Dense", second | {"use_residual": True})
    one, two = add_modules(embedder, {"pooling_mode": "mean"}, *modules, ("Normalize", None))
    write(embedder / "config_sentence_transformers.json", {"truncate_dim": 4, "prompts": {"query": "Find: "}})
    write(embedder / "sentence_bert_config.json", {"max_seq_length": 32, "do_lower_case": False})
    dense = (pooled(base, ["mean"]) @ one["linear.weight"].T + one["linear.bias"]).tanh()
    dense = dense @ (two["linear.weight"] + two["residual.weight"]).T
    source = open_source(embedder)
    assert_close(answers(source)[0]["sentence_embedding"], (dense / dense.norm(dim=1, keepdim=True))[:, :4])
    assert source.notes[0].endswith("max_seq_length 32; prompts {'query': 'Find: '}.")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode to 'median'"),
        ("1_Pooling/config.json", {"temperature": 2}, "temperature to 2"),
        ("1_Pooling/config.json", {"include_prompt": "false"}, "include_prompt to 'false'"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "activation_function to 'mine.Tanh'"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"out_features": 9}, "does not fit its config.json"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, "takes 64 features, .* gives 128"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "config_args"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type to 'SparseEncoder'"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(file, change, message, embedder, out):
    add_modules(embedder, {"pooling_mode": "mean"}, ("Dense", DENSE))
    (edit_json if (embedder / file).exists() else lambda path, **data: write(path, data))(embedder / file, **change)
    with pytest.raises(InputError, match=message):
        exportkit.export(embedder, out)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.LSTM", "pylate.models.Dense"])
def test_an_unknown_module_is_refused(kind, embedder):
    add_modules(embedder, {"pooling_mode": "mean"})
    listed = json.loads((embedder / "modules.json").read_text())
    write(embedder / "modules.json", [*listed, {"path": "2", "type": kind}])
    with pytest.raises(InputError, match=f"with {kind} as module 2"):
        open_source(embedder)


def test_a_language_model_with_modules_stays_one_by_default(tmp_path):
    add_modules(saved(model := small(), tmp_path), {"pooling_mode": "lasttoken"})
    source = open_source(tmp_path)
    assert source.task == "text-generation"
    assert "--task feature-extraction" in source.notes[0]
    assert_close(
        answers(open_source(tmp_path, task=EMBEDDER))[0]["sentence_embedding"], pooled(model.model, ["lasttoken"])
    )


@pytest.mark.parametrize("task", ["text-generation", CLASSIFIER, EMBEDDER])
def test_an_encoder_decoder_is_no_decoder(task, tmp_path):
    write(tmp_path / "config.json", {"model_type": "t5"})
    with pytest.raises(InputError, match="is an encoder-decoder"):
        open_source(tmp_path, task=task)
