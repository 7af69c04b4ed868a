"""A program traced while some experts are idle is right when all are used."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("mixtral", num_hidden_layers=1)
model.config._experts_implementation = "eager"


def case():
    assert_round_trip(model, (4, 20, 3))
