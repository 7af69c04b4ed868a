"""A program traced within one chunk is right over several."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("qwen3_next", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])


def case():
    assert_round_trip(model, (2, 65, 4), (1, 200, 2))
