"""What custom code asks of its model, and of the table of RoPE functions."""

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from models.tiny import tiny_model

MODEL = tiny_model("llama")


def case():
    assert MODEL.get_head_mask(None, 2) == [None, None]
    torch.testing.assert_close(ROPE_INIT_FUNCTIONS["default"](MODEL.config)[0], MODEL.model.rotary_emb.inv_freq)
