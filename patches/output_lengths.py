"""A speech encoder that was traced on one length of sound takes another."""

import torch

from models.seq2seq import tiny_speech_model
from patches.support import assert_encodes

encoder = tiny_speech_model("moonshine")[0].get_encoder()


def case():
    assert_encodes(encoder, lambda length: torch.randn(2, length), 4000, 9000)
