"""A program traced with one new group is right with several, and with none."""

from models.tiny import tiny_model
from patches.support import assert_round_trip

layers = {"layer_types": ["heavily_compressed_attention"], "mlp_layer_types": ["moe"], "num_hidden_layers": 1}
rates = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3}
model = tiny_model("deepseek_v4", **layers, compress_rates=rates)


def case():
    assert_round_trip(model, (2, 10, 5), (1, 1, 1))
