"""What the cases share: a user's own torch.export call, compared with eager at other sizes."""

import copy
import importlib

import torch

import exportkit
from exportkit.cache.walk import is_state, rebuilt
from exportkit.compat.transformers import CACHE_HAS_LAYERS, CACHE_NAME, COUNTERS, new_cache, returned_cache
from exportkit.patching.engine import unpatched


def case_of(patch):
    """Importing a case builds its model, which has to exist before the patches are applied."""
    return importlib.import_module(f"patches.{patch.name.replace('-', '_')}").case


@torch.no_grad()
def step_inputs(model, batch, new, past):
    """Keyword arguments for `new` tokens onto a cache that the stock model has filled with `past`."""
    ids = torch.randint(3, 100, (batch, max(past, 1) + new), generator=torch.Generator().manual_seed(past))
    with unpatched():
        start = {} if CACHE_HAS_LAYERS else {CACHE_NAME: new_cache(model.config)}
        cache = returned_cache(model(ids[:, :-new], use_cache=True, **start))
    if not past:
        cache = rebuilt(
            cache, lambda path, leaf: leaf[:, :, :0] if is_state(leaf) else 0 if path[-1] in COUNTERS else leaf
        )
    return {
        "input_ids": ids[:, -new:].clone(),
        "attention_mask": torch.ones(batch, past + new, dtype=torch.long),
        "position_ids": torch.arange(past, past + new).repeat(batch, 1),
        CACHE_NAME: cache,
    }


@torch.no_grad()
def traced(model):
    example = step_inputs(model, 2, 3, 4)
    return torch.export.export(model, (), example, dynamic_shapes=exportkit.dynamic_shapes(example))


@torch.no_grad()
def assert_round_trip(model, *sizes):
    """Trace at (2, 3, 4), then run each (batch, new, past) and compare the logits with the stock model's."""
    program = traced(model).module()
    for size in sizes:
        inputs = step_inputs(model, *size)
        with unpatched():
            expected = model(**copy.deepcopy(inputs)).logits
        torch.testing.assert_close(program(**inputs).logits, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@torch.no_grad()
def assert_encodes(encoder, make, traced_length, length):
    """Trace an encoder on `make(traced_length)` and its mask, then compare it with the stock one at `length`."""

    def inputs(length):
        return (make(length),), {"attention_mask": torch.ones(2, length, dtype=torch.long)}

    program = torch.export.export(encoder, *inputs(traced_length), dynamic_shapes=[{1: torch.export.Dim.AUTO}] * 2)
    args, kwargs = inputs(length)
    with unpatched():
        expected = encoder(*args, **kwargs)[0]
    actual = program.module()(*args, **kwargs)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
