"""The cache methods that custom code calls."""

import torch
from transformers import DynamicCache


def case():
    keys = torch.randn(1, 2, 5, 8)
    cache = DynamicCache.from_legacy_cache(((keys, -keys),))
    assert cache.get_usable_length(3) == 5
    assert torch.equal(cache.to_legacy_cache()[0][1], -keys)
