"""Banning tokens by index gives what transformers' own processors give."""

import pytest
import torch
import transformers

from exportkit.runtime.suppression import banning_by_index

PROCESSORS = {
    "suppress": lambda: transformers.SuppressTokensLogitsProcessor([1, 7, 7, -1, 99]),
    "suppress none": lambda: transformers.SuppressTokensLogitsProcessor([]),
    "at the beginning": lambda: transformers.SuppressTokensAtBeginLogitsProcessor([2, 9], 3),
    "least length": lambda: transformers.MinLengthLogitsProcessor(4, [0, 5]),
    "least new tokens": lambda: transformers.MinNewTokensLengthLogitsProcessor(2, 3, torch.tensor(4)),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_scores_are_the_same(name):
    own, scores = PROCESSORS[name](), torch.arange(20.0).view(2, 10)
    (ours,) = banning_by_index(transformers.LogitsProcessorList([own]))
    assert ours is not own
    for length in range(1, 7):
        ids = torch.zeros(2, length, dtype=torch.long)
        assert ours(ids, scores).equal(own(ids, scores))
    assert scores.isfinite().all()
