"""A mask traced at three new tokens onto four is right for one token, and for an empty past."""

import torch
from transformers.modeling_attn_mask_utils import _prepare_4d_causal_attention_mask

import exportkit
from exportkit.patching.engine import unpatched


class Mask(torch.nn.Module):
    def forward(self, embeddings, padding):
        past = padding.shape[1] - embeddings.shape[1]
        return _prepare_4d_causal_attention_mask(padding, embeddings.shape[:2], embeddings, past, sliding_window=2)


def inputs(new, past):
    return torch.zeros(2, new, 8), torch.ones(2, past + new)


def case():
    program = torch.export.export(Mask(), inputs(3, 4), dynamic_shapes=exportkit.dynamic_shapes(inputs(3, 4))).module()
    for size in ((1, 5), (4, 0), (1, 0)):
        with unpatched():
            expected = Mask()(*inputs(*size))
        assert torch.equal(program(*inputs(*size)), expected)
