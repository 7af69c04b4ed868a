"""A DynamicCache goes into an exported program and comes out of it."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("llama", num_hidden_layers=1)


def case():
    assert_round_trip(model, (3, 4, 7))
