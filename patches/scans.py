"""A program traced within one chunk is right over several."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("falcon_h1", num_hidden_layers=1)


def case():
    assert_round_trip(model, (2, 65, 4), (1, 200, 2))
