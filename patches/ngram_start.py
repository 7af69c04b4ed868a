"""A cache of zeros that has counted no token gives the n-gram embeddings of no cache at all."""

import torch

from models.tiny import tiny_model

model = tiny_model("qwen4_exp_text")


@torch.no_grad()
def case():
    ids, embedding = torch.tensor([[5, 6, 7]]), model.model.layers[0].ple.ple_embedding
    cache = model(ids).cache
    cache.layers[0].conv_states[2].zero_()
    cache.layers[0].cumulative_length_linear.zero_()
    assert torch.equal(embedding(ids, cache), embedding(ids, None)), "the first n-grams hold token 0"
