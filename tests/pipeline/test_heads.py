"""Classifiers and embedders, from the export to the loaded model."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from faults import rewrite
from helpers import assert_all_passed, assert_close, copy_of, edit_json, rope_model, save_checkpoint, tokens
from sentences import DENSE, add_modules
from tuned import lora

import exportkit
from exportkit import InputError
from models.heads import CLASSIFIER, EMBEDDER, LABELS, head_types, tiny_head_model

MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
IDS = tokens(3, 6) * MASK
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A checkpoint's model, and its unchecked export."""
    root, model = tmp_path_factory.mktemp("classifier"), tiny_head_model("llama", CLASSIFIER, num_hidden_layers=2)
    return model, exportkit.export(save_checkpoint(model, root / "source"), root / "export", check=False).path


def test_a_classifier_answers_as_its_class(classifier):
    model, folder = classifier
    loaded = exportkit.load(folder)
    assert loaded.config.id2label == dict(enumerate(LABELS))
    for inputs in ({"attention_mask": MASK}, {}):
        ours, theirs = (
            each(IDS, **inputs, labels=torch.tensor([2, 0, 1]), use_cache=False) for each in (loaded, model)
        )
        assert (type(ours), list(ours)) == (type(theirs), list(theirs))
        assert_close(ours.logits, theirs.logits)
        assert_close(ours.loss, theirs.loss)
    assert_close(loaded(IDS, MASK, return_dict=False)[0], model(IDS, MASK).logits)


def test_a_classifier_says_what_it_cannot_do(classifier):
    loaded = exportkit.load(classifier[1])
    with pytest.raises(exportkit.InputError, match="can't be moved or cast"):
        loaded.half()
    with pytest.warns(UserWarning, match="A row is all padding"):
        loaded(IDS, MASK * torch.tensor([[1], [0], [1]]))


def test_the_graph_has_the_promised_names(classifier):
    session = onnxruntime.InferenceSession(classifier[1] / "onnx" / "model.onnx")
    ports = [(each.name, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]
    by_token = ["batch_size", "sequence_length"]
    assert ports == [("input_ids", by_token), ("attention_mask", by_token), ("logits", ["batch_size", 3])]


def test_transformers_pipeline_takes_a_classifier(classifier):
    model, folder = classifier
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ours, theirs = (
        transformers.pipeline(CLASSIFIER, model=each, tokenizer=tokenizer)(
            ["Fine.", "Not at all what I asked for"], batch_size=2, return_token_type_ids=False
        )
        for each in (exportkit.load(folder), model)
    )
    assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in theirs]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"position_ids": torch.arange(6)[None]}, "takes no `position_ids`"),
        ({"output_hidden_states": True}, "takes no `output_hidden_states`"),
        ({"prompt_length": 2}, "takes no `prompt_length`"),
        ({"attention_mask": MASK[:, :4]}, r"attention_mask has shape \[3, 4\]"),
        ({"labels": torch.tensor([0, 1, 7])}, "labels do not fit"),
        ({"input_ids": IDS + 1000}, "outside the vocabulary"),
    ],
)
def test_a_bad_call_is_refused(arguments, message, classifier):
    with pytest.raises(InputError, match=message):
        exportkit.load(classifier[1])(**{"input_ids": IDS} | arguments)


def test_another_padding_token_is_refused(classifier, tmp_path):
    edit_json((folder := copy_of(classifier[1], tmp_path)) / "config.json", pad_token_id=2)
    with pytest.raises(InputError, match="pad_token_id is 2, and the graph was exported with 0"):
        exportkit.load(folder)(IDS)


def test_the_check_takes_its_options(classifier):
    report = exportkit.check(classifier[1], scenarios=["*-pad", "prompt-*"], skip="right-*", prompts=["Fine."])
    statuses = {each.name: each.status for each in report.scenarios}
    assert statuses == {"left-pad": "passed", "right-pad": "not run", "prompt-1": "passed"}
    assert not exportkit.check(classifier[1], scenarios="batch", tolerance=1e-12).passed
    with pytest.raises(InputError, match=r"logits of width 3, and .* logits of width 1"):
        exportkit.check(classifier[1], tiny_head_model("llama", CLASSIFIER, num_labels=1))


def replace_input(name, *node):
    """Every node reads `node` of this input in its place."""

    def plant(s):
        for each in s.graph.node:
            each.input[:] = ["planted" if given == name else given for given in each.input]
        s.add(node[0], name, s.constant(node[1], np.int64), output="planted")

    return plant


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "scenario", "layer"),
    [
        (lambda s: s.scale_weight("layers.0.mlp.down_proj", 1.002), "one-row", 0),
        (lambda s: s.scale_weight("layers.1.mlp.down_proj", 1.002), "one-token", 1),
        (lambda s: s.scale_weight("layers.1.self_attn.o_proj", 1.002), "left-pad", 1),
        (replace_input("attention_mask", "Max", 1), "left-pad", 0),
    ],
)
def test_a_planted_fault_is_caught_at_its_layer(plant, scenario, layer, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("exportkit.pipeline.blame._new_export_passes", lambda *_: False)
    (failure,) = exportkit.check(rewrite(copy_of(classifier[1], tmp_path), plant), scenarios=scenario).failures
    assert (failure.divergence.tensor, failure.divergence.layer) == ("logits", layer)


@pytest.mark.slow
def test_a_reward_model_without_padding_takes_one_row_up_to_its_table(out):
    model = tiny_head_model("gpt2", CLASSIFIER, n_layer=1, num_labels=1, pad_token_id=None, n_positions=96)
    exported = exportkit.export(model, out)
    assert_all_passed(exported.report)
    assert "one row at a time" in exported.notes[0]
    loaded, labels = exportkit.load(out), torch.tensor([0.5])
    assert_close(loaded(tokens(1, 96), labels=labels).loss, model(tokens(1, 96), labels=labels).loss)
    for ids, message in ((IDS, "one row at a time, and got 3"), (tokens(1, 97), "can represent 96 tokens")):
        with pytest.raises(InputError, match=message):
            loaded(ids)
    with pytest.raises(Exception, match="the_model_needs"):
        loaded.encoder_runner.session.run(None, {"input_ids": IDS.numpy(), "attention_mask": MASK.numpy()})


@pytest.mark.slow
def test_a_sentence_model_that_attends_both_ways(tmp_path, out):
    model = tiny_head_model("gemma3_text", EMBEDDER, use_bidirectional_attention=True)
    folder = save_checkpoint(model, tmp_path / "source")
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    (weights,) = add_modules(folder, pooling, ("Dense", DENSE), ("Normalize", None))
    report = exportkit.export(folder, out).report
    assert_all_passed(report)
    assert "sliding-window-padded" in {each.name for each in report.scenarios}
    for name in ("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        assert (out / name).read_bytes() == (folder / name).read_bytes()
    ids = tokens(2, 20)
    states = transformers.AutoModel.from_pretrained(folder)(ids).last_hidden_state
    dense = (states[:, 3:].mean(1) @ weights["linear.weight"].T + weights["linear.bias"]).tanh()
    ours = exportkit.load(out)(ids, prompt_length=3)
    assert_close(ours.last_hidden_state, states)
    assert_close(ours.sentence_embedding, dense / dense.norm(dim=1, keepdim=True))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_an_embedder_follows_its_rope_past_the_switch(kind, out):
    report = exportkit.export(rope_model(kind), out, task=EMBEDDER).report
    assert_all_passed(report)
    assert {"rope-switch-reached", "rope-switch"} <= {each.name for each in report.scenarios}


@pytest.mark.slow
def test_a_buffer_that_is_assigned_to_itself_is_no_state(out):
    model = tiny_head_model("ctrl", EMBEDDER)
    exportkit.export(model, out, check=False)
    assert_close(exportkit.load(out)(IDS).last_hidden_state, model(IDS).last_hidden_state)


def test_the_types_with_a_head():
    assert {"llama", "gpt2"} <= set(head_types(CLASSIFIER)) <= set(head_types(EMBEDDER))
    assert "mamba" in set(head_types(EMBEDDER)) - set(head_types(CLASSIFIER))


@pytest.mark.real
def test_a_real_model_with_a_tuned_head(out):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        SMOL, num_labels=3, num_hidden_layers=6
    ).float()
    adapted, tokenizer = lora(model, task_type="SEQ_CLS"), transformers.AutoTokenizer.from_pretrained(SMOL)
    assert_all_passed(exportkit.export(adapted, out, tokenizer=tokenizer).report)
    texts = ["A fine film.", "I left before the end, and so did everyone else."]
    inputs = transformers.AutoTokenizer.from_pretrained(out)(texts, padding=True, return_tensors="pt")
    assert_close(exportkit.load(out)(**inputs).logits, adapted(**inputs).logits)
