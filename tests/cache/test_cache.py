"""TraceableCache against transformers' own cache. Runs on every supported transformers."""

import copy
import random

import pytest
import torch
from helpers import assert_close, tokens
from transformers import DynamicCache

import exportkit
from exportkit import TraceableCache
from exportkit.cache.walk import state_of
from exportkit.compat.transformers import CACHE_NAME
from models.tiny import tiny_model


def filled(layers=2, batch=4, length=5):
    return TraceableCache.from_legacy_cache([tuple(torch.randn(2, batch, 2, length, 4)) for _ in range(layers)])


@pytest.mark.parametrize("seed", range(20))
def test_random_operations_give_what_the_stock_cache_gives(seed):
    chance, ours, stock, batch = random.Random(seed), TraceableCache(), DynamicCache(), 2
    torch.manual_seed(seed)
    for turn in range(25):
        operation = chance.choice(
            ["update", "crop", "batch_repeat_interleave", "batch_select_indices", "reorder_cache"]
        )
        if operation == "update" or turn == 0:
            length = chance.randint(2, 4)
            for layer in range(3):
                pair = torch.randn(2, batch, 2, length, 4)
                torch.testing.assert_close(ours.update(*pair, layer), stock.update(*pair, layer), rtol=0, atol=0)
        elif operation == "crop" and stock.get_seq_length() > 1:
            dropped = chance.randrange(1, stock.get_seq_length())
            ours.crop(chance.choice([-dropped, stock.get_seq_length() - dropped]))
            stock.crop(-dropped)
        elif operation != "crop":
            argument = 2 if "repeat" in operation else torch.randint(batch, (chance.randint(1, 3),))
            batch = 2 * batch if "repeat" in operation else len(argument)
            getattr(ours, operation)(argument)
            getattr(stock, operation)(argument)
        assert (len(ours), ours.get_seq_length(1), ours.get_usable_length(3)) == (3, *[stock.get_seq_length()] * 2)
        torch.testing.assert_close(state_of(ours), state_of(stock), rtol=0, atol=0)


def test_every_view_shows_the_same_tensors():
    cache = filled()
    assert not isinstance(cache, torch.nn.Module)
    assert cache.get_max_cache_shape() in (None, -1)
    for layer, (keys, values) in enumerate(cache):
        assert keys is cache[layer][0] is cache.key_cache[layer] is cache.to_legacy_cache()[layer][0]
        assert values is cache[layer][1] is cache.value_cache[layer]
    cache.key_cache[1] = replacement = torch.zeros(4, 2, 5, 4)
    assert cache[1][0] is replacement
    assert TraceableCache.from_legacy_cache(cache=cache).get_seq_length() == 5


def test_skipped_layers_stay_empty_through_every_operation():
    cache = TraceableCache()
    cache.update(*torch.randn(2, 2, 1, 3, 4), 2)
    cache.crop(-1)
    cache.reorder_cache(torch.tensor([1, 0]))
    cache = TraceableCache.from_batch_splits(cache.batch_split(2, 1))
    assert [cache.get_seq_length(layer) for layer in range(4)] == [0, 0, 2, 0]
    assert cache.update(*torch.randn(2, 2, 1, 1, 4), 0)[0].shape == (2, 1, 1, 4)


def test_splitting_and_joining_a_batch():
    cache = filled(batch=5)
    parts = cache.batch_split(5, 2)
    assert [len(part[0][0]) for part in parts] == [2, 2, 1]
    torch.testing.assert_close(state_of(TraceableCache.from_batch_splits(parts)), state_of(cache), rtol=0, atol=0)


def test_it_serves_a_model_and_deep_copies_with_gradients_on():
    model, ids, cache = tiny_model("llama"), tokens(1, 6), TraceableCache()
    with exportkit.patched():
        model(ids[:, :4], **{CACHE_NAME: cache})
        assert cache[0][0].requires_grad
        twin = copy.deepcopy(cache)
        logits = model(ids[:, 4:], **{CACHE_NAME: twin}).logits
    assert (cache.get_seq_length(), twin.get_seq_length()) == (4, 6)
    assert_close(logits.detach(), model(ids).logits[:, 4:])
