"""A cache is no module, and a program that takes one runs at another batch size."""

import torch
from transformers import DynamicCache

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("llama", num_hidden_layers=1)


def case():
    assert_round_trip(model, (3, 4, 7))
    assert not isinstance(DynamicCache(), torch.nn.Module)
