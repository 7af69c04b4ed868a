"""A program traced between the indexer's budget and its pool's size is right below the one and above the other."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

model = tiny_model("kolibri1_1", num_hidden_layers=1, layer_types=["indexed_attention"], kv_source_layers=[0])


def case():
    assert_round_trip(model, (2, 2, 3), (2, 4, 30))
