"""An adapter is exported as peft runs it."""

import copy
import json

import peft
import pytest
import torch
import transformers
from helpers import assert_all_passed, assert_close, edit_json, save_checkpoint, slow_if
from tuned import IDS, assert_loads_as, lora, small, trained, with_tokens

import exportkit
from exportkit import InputError
from exportkit.contract.manifest import Manifest
from exportkit.loading.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = ["embed_tokens", "lm_head"]
NEW_IDS = torch.tensor([[5, 128, 9, 129, 128, 40]])


def base_in(folder, model_type="llama", **settings):
    save_checkpoint(small(model_type, **settings), folder / "base")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "base")


def is_merged(model):
    return not any(type(module).__module__.startswith("peft") for module in model.modules())


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


NEW_TOKENS = {
    "saved modules": {"modules_to_save": BOTH},
    "saved modules, tied by peft": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding layers": {},
    "lora on the tables": {"target_modules": BOTH},
    "trainable tokens": {"trainable_token_indices": [128, 129]},
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("way", NEW_TOKENS)
def test_added_tokens_load_as_in_peft(way, tied, tmp_path):
    (model := base_in(tmp_path, tie_word_embeddings=tied)).resize_token_embeddings(130)
    (adapted := lora(model, **NEW_TOKENS[way])).save_pretrained(tmp_path / "adapter")
    with_tokens(130).save_pretrained(tmp_path / "adapter")
    source = open_source(tmp_path / "adapter")
    assert_loads_as(source, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), NEW_IDS)
    assert_loads_as(open_source(adapted), adapted, NEW_IDS)
    assert is_merged(source.merged())
    assert source.notes == ["The embedding table was resized from 128 to 130 rows for the adapter."]


@pytest.mark.parametrize("rows", [112, 192])
def test_a_table_that_was_cut_or_padded_takes_its_stored_size(rows, tmp_path):
    (model := base_in(tmp_path)).resize_token_embeddings(rows)
    (adapted := lora(model, modules_to_save=BOTH)).save_pretrained(tmp_path / "adapter", safe_serialization=False)
    source = open_source(tmp_path / "base", adapter=tmp_path / "adapter")
    assert_loads_as(source, adapted)
    assert source.config.vocab_size == rows
    assert any("no tokenizer of its own" in note for note in source.tokenizer.notes) == (rows > 128)


@pytest.mark.parametrize("settings", [{}, {"trainable_token_indices": [129]}], ids=str)
def test_rows_that_are_not_stored_are_the_same_at_each_load(settings, tmp_path):
    (model := base_in(tmp_path)).resize_token_embeddings(130)
    lora(model, **settings).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with_tokens(130).save_pretrained(tmp_path / "adapter")
    source = open_source(tmp_path / "adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(NEW_IDS).logits
    torch.testing.assert_close(source.merged()(NEW_IDS).logits, theirs, rtol=0, atol=0.02)  # theirs have noise
    torch.testing.assert_close(source.merged().state_dict(), source.merged().state_dict(), rtol=0, atol=0)
    assert "hold the mean of the old" in source.notes[0]


@pytest.mark.parametrize("options", slow_if([{}, {"quantize": "int8"}, {"format": "pt2"}], bool), ids=str)
def test_an_adapter_with_a_new_stop_token_is_exported_with_it(options, tmp_path, out):
    (model := base_in(tmp_path, tie_word_embeddings=True)).resize_token_embeddings(130)
    (adapted := lora(model, trainable_token_indices=[128, 129])).save_pretrained(adapter := tmp_path / "adapter")
    with_tokens(130).save_pretrained(adapter)
    transformers.GenerationConfig(eos_token_id=[2, 129]).save_pretrained(adapter)
    assert_all_passed(exportkit.export(adapter, out, **options).report)
    assert (Manifest.read(out).origin.source, Manifest.read(out).origin.adapter) == (
        str(tmp_path / "base"),
        str(adapter),
    )
    assert exportkit.check(out, prompts=["a<new129>"], scenarios="prompt-1").passed
    loaded = exportkit.load(out)
    assert (loaded.config.vocab_size, loaded.generation_config.eos_token_id) == (130, [2, 129])
    assert loaded.generation_config.bos_token_id == model.generation_config.bos_token_id == 1
    assert transformers.AutoTokenizer.from_pretrained(out).encode("<new129>") == [129]
    if not options:
        assert_close(loaded(NEW_IDS).logits, adapted(NEW_IDS).logits)
        assert json.loads((out / "genai_config.json").read_text())["model"]["eos_token_id"] == [2, 129]


@pytest.mark.parametrize("model_type", ["llama", "gemma"])
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], BOTH], ids=str)
def test_lora_on_a_tied_table_leaves_the_other_side_alone(targets, model_type, tmp_path):
    adapted = lora(base_in(tmp_path, model_type, tie_word_embeddings=True), target_modules=targets)
    adapted.save_pretrained(tmp_path / "adapter")
    before = copy.deepcopy(adapted.state_dict())
    for source in (open_source(adapted), open_source(tmp_path / "adapter")):
        assert_loads_as(source, adapted)
        assert is_merged(source.merged())
    torch.testing.assert_close(adapted.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{}, {"trainable_token_indices": [5, 9]}], ids=str)
def test_tables_that_stay_equal_stay_tied(settings):
    assert is_tied(open_source(lora(small(tie_word_embeddings=True), **settings)).merged())


def test_replicated_layers_are_merged_each_on_its_own(tmp_path):
    adapted = lora(base_in(tmp_path), layer_replication=[(0, 1), (0, 1)])
    adapted.save_pretrained(tmp_path / "adapter")
    source = open_source(tmp_path / "adapter")
    assert_loads_as(source, adapted)
    assert (is_merged(source.merged()), source.config.num_hidden_layers) == (True, 2)


def test_an_adapter_that_peft_cannot_merge_is_traced_apart(tmp_path, out):
    (adapted := lora(base_in(tmp_path), lora_bias=True)).save_pretrained(tmp_path / "adapter")  # q_proj has no bias
    exported = exportkit.export(tmp_path / "adapter", out)
    assert_all_passed(exported.report)
    assert "stays apart from the weights, which is slower, because peft can't merge it" in exported.notes[0]
    assert_close(exportkit.load(out)(IDS).logits, adapted(IDS).logits)


def test_a_merge_that_changes_the_logits_is_not_used():
    class Doubling(torch.nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    (model := small()).model.layers[0].self_attn.q_proj.__class__ = Doubling
    source = open_source(adapted := lora(model))
    assert_loads_as(source, adapted)
    assert "merging changes the model's logits" in source.notes[0]


def test_adapters_that_act_from_the_wrapper_are_refused(tmp_path):
    lora(base_in(tmp_path), alora_invocation_tokens=[90]).save_pretrained(tmp_path / "activated")
    with pytest.raises(InputError, match="peft steers it from outside the model"):
        open_source(tmp_path / "activated").eager()
    for name in "ab":
        lora(base_in(tmp_path)).save_pretrained(tmp_path / name)
    experts = {name: str(tmp_path / name) for name in "ab"}
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=64, adapters=experts)
    with pytest.raises(InputError, match="peft steers it from outside the model"):
        open_source(trained(base_in(tmp_path, use_cache=False), config))
    with pytest.raises(InputError, match="learns a prompt"):
        open_source(trained(small(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))


def test_an_adapter_that_loads_differently_each_time_is_refused(tmp_path):
    lora(base_in(tmp_path), init_lora_weights="pissa_niter_2").save_pretrained(tmp_path / "adapter")
    first, second = (peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(IDS).logits for _ in "ab")
    assert (first - second).abs().max() > 0.1
    with pytest.raises(InputError, match="randomized SVD"):
        open_source(tmp_path / "adapter")


def test_an_adapter_as_the_model_names_its_base(tmp_path):
    (adapted := lora(model := base_in(tmp_path))).save_pretrained(adapter := tmp_path / "adapter")
    assert open_source(adapter / "adapter_config.json").origin.source == str(tmp_path / "base")
    model.config.save_pretrained(adapter)  # as some trainers do
    assert_loads_as(source := open_source(adapter), adapted)
    assert source.notes == []
    for named, message in ((None, "names no base"), (str(tmp_path / "gone"), "gone does not exist.* as --adapter")):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=named)
        with pytest.raises(InputError, match=message):
            open_source(adapter)


def test_another_base_than_the_adapter_names_is_noted(tmp_path):
    lora(base_in(tmp_path)).save_pretrained(tmp_path / "adapter")
    other = save_checkpoint(small(seed=1), tmp_path / "other")
    assert open_source(tmp_path / "base", adapter=tmp_path / "adapter").notes == []
    (note,) = open_source(other, adapter=tmp_path / "adapter").notes
    assert f"names {tmp_path / 'base'} as its base, and it was applied to {other}" in note


def test_settings_on_a_live_wrapper_are_the_ones_that_peft_generates_with():
    (adapted := lora(small())).generation_config = transformers.GenerationConfig(eos_token_id=7)
    assert open_source(adapted).generation_config.eos_token_id == 7
