"""A program traced below the indexer's budget is right above it."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("deepseek_v32", num_hidden_layers=1, layer_types=["indexed_attention"], mlp_layer_types=["dense"])


def case():
    assert_round_trip(model, (2, 4, 12))
