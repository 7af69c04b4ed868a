"""A padded batch's mask traces to plain tensor operations."""

import inspect

import torch
from transformers import masking_utils

import exportkit


class Mask(torch.nn.Module):
    def forward(self, padding):
        batch, length = padding.shape
        sizes = {"q_length": length, "use_vmap": True}
        if "q_length" not in inspect.signature(masking_utils.sdpa_mask).parameters:
            sizes = {"cache_position": torch.arange(length)}
        return masking_utils.sdpa_mask(
            batch, kv_length=length, attention_mask=padding, allow_is_causal_skip=False, **sizes
        )


def case():
    example = (torch.ones(2, 3, dtype=torch.bool),)
    program = torch.export.export(Mask(), example, dynamic_shapes=exportkit.dynamic_shapes(example))
    assert not any(word in program.graph_module.code for word in ("vmap", "flat_apply")), "the graph uses vmap"
    assert program.module()(torch.tensor([[False, True]])).tolist() == [[[[False, False], [False, True]]]]
