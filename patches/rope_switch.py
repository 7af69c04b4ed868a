"""A program traced below dynamic RoPE's threshold is right above it."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

scaling = {"rope_type": "dynamic", "factor": 4.0}
model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=8, rope_scaling=scaling)


def case():
    assert_round_trip(model, (2, 2, 3), (2, 3, 12))
