"""An encoder that was traced while some experts are idle is right when all are used."""

import torch

from models.seq2seq import tiny_seq2seq_model
from patches.support import assert_encodes

encoder = tiny_seq2seq_model("switch_transformers")[0].get_encoder()


def case():
    assert_encodes(encoder, lambda length: torch.randint(3, 100, (2, length)), 3, 40)
