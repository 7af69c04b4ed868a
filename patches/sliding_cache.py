"""A program traced within the window is right beyond it."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("mistral", num_hidden_layers=1, sliding_window=8)


def case():
    assert_round_trip(model, (2, 2, 3), (2, 3, 12), (1, 1, 20))
