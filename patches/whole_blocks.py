"""An encoder with local attention, traced on a length that it had to pad, takes one of whole blocks."""

import torch

from models.seq2seq import tiny_seq2seq_model
from patches.support import assert_encodes

encoder = tiny_seq2seq_model("pegasus_x")[0].get_encoder()
del encoder.layers[1:]


def case():
    size = encoder.config.block_size
    assert_encodes(encoder, lambda length: torch.randint(3, 100, (2, length)), 2 * size + 1, 4 * size)
