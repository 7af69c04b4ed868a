"""TraceableCache with convolution, recurrent and compressed states, against transformers' own cache."""

import copy

import pytest
import torch
from helpers import assert_close, needs_v5, slow_if, tokens

import exportkit
from exportkit import InputError, TraceableCache
from exportkit.cache.walk import state_of
from models.tiny import tiny_model

pytestmark = needs_v5
# Recurrent before attention; both in one layer; skipped layers; several states in a layer; no attention; compressed.
TYPES = ["qwen3_next", "falcon_h1", "nemotron_h", "inkling_text", "mamba2", "qwen4_text"]
IDS = tokens(3, 9)


def after(model, length=6):
    with torch.no_grad():
        return model(IDS[:, :length], cache=TraceableCache()).cache


def assert_continues(model, cache, rows=slice(None)):
    """After 6 tokens: one more, which models run in place, and then two."""
    with torch.no_grad():
        logits = [model(part, cache=cache).logits for part in IDS[rows, 6:].split([1, 2], dim=1)]
        assert_close(torch.cat(logits, dim=1), model(IDS[rows]).logits[:, 6:])
    assert cache.get_seq_length() == 9


@pytest.mark.parametrize("model_type", TYPES)
def test_generate_gives_what_it_gives_with_the_stock_cache(model_type):
    model, mask = tiny_model(model_type), torch.ones_like(IDS)
    mask[0, :2] = 0
    for call in (
        {"input_ids": IDS, "attention_mask": mask},
        {"input_ids": IDS, "attention_mask": mask, "num_beams": 2},
        {"input_ids": IDS[:1].repeat(1, 2), "prompt_lookup_num_tokens": 2},  # crops
    ):
        call |= {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        ours, stock = model.generate(**call, cache=TraceableCache()), model.generate(**call)
        assert ours.sequences.equal(stock.sequences)
        assert_close(torch.stack(ours.logits), torch.stack(stock.logits))


@pytest.mark.parametrize("model_type", TYPES)
def test_copies_and_parts_go_on_apart(model_type):
    model = tiny_model(model_type)
    cache = after(model)
    first, second = cache.batch_split(3, 2)
    copies = [copy.deepcopy(cache), TraceableCache.from_batch_splits([first, second])]
    copies += [TraceableCache.from_legacy_cache(each) for each in (cache, model(IDS[:, :6], use_cache=True).cache)]
    assert_continues(model, first, slice(2))
    assert_continues(model, second, slice(2, 3))
    for each in copies:
        assert_continues(model, each)
    cache.reorder_cache(torch.tensor([2, 0, 1]))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([0, 1, 5]))
    assert_continues(model, cache, [2, 2, 1])


def test_a_recurrent_state_is_cropped_only_with_its_past_recorded():
    model = tiny_model("qwen3_next")
    cache = after(model)
    with pytest.raises(InputError, match="can't be cropped to 5"):
        cache.crop(-1)
    with pytest.raises(InputError, match="no place for"):
        cache.to_legacy_cache()
    cache.crop(6)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    with torch.no_grad():
        model(tokens(3, 3, seed=1), cache=cache)
    cache.crop(6)
    assert_continues(model, cache)


@pytest.mark.slow
def test_it_goes_through_an_exported_program():
    model = tiny_model("qwen3_next")

    def inputs(rows, past, end):
        cache = model(IDS[:rows, :past], cache=TraceableCache()).cache
        return {
            "input_ids": IDS[:rows, past:end].clone(),
            "attention_mask": torch.ones(rows, end).long(),
            "cache": cache,
        }

    with exportkit.patched(), torch.no_grad():
        example = inputs(2, 4, 7)
        program = torch.export.export(model, (), example, dynamic_shapes=exportkit.dynamic_shapes(example))
        cache = program.module()(**inputs(3, 1, 6)).cache
    assert type(cache) is TraceableCache
    assert_continues(model, cache)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("model_type", slow_if(TYPES, lambda name: name != "qwen3_next"))
def test_a_loaded_export_reads_it_and_writes_it_back(model_type, exported):
    model, folder = exported(model_type)
    lm, cache = exportkit.load(folder), TraceableCache()
    lm(IDS[:, :2], cache=cache)
    with torch.no_grad():
        model(IDS[:, 2:4], cache=cache)
    own = lm(IDS[:, 4:6], cache=cache).cache
    assert state_of(cache).keys() == own.state.keys()
    assert_continues(model, cache)
    assert_continues(model, TraceableCache.from_legacy_cache(own))


@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
def test_a_cache_that_is_past_its_window_keeps_its_length(model_type):
    model = tiny_model(model_type, sliding_window=4)
    with torch.no_grad():
        assert_continues(model, TraceableCache.from_legacy_cache(model(IDS[:, :6]).cache))
