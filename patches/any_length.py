"""A program runs at batch 1, one new token and an empty past."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("llama", num_hidden_layers=1)


def case():
    assert_round_trip(model, (1, 1, 0), (1, 1, 4), (2, 5, 0))
