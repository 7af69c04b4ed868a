"""A small decoder in the style of the Hub's custom code of late 2024.

It builds its mask with `_prepare_4d_causal_attention_mask`, has a sliding window and its own attention, and uses
cache methods that transformers 5 has removed.
"""

import math

import torch
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_attn_mask_utils import _prepare_4d_causal_attention_mask
from transformers.modeling_outputs import CausalLMOutputWithPast


class LanternConfig(PretrainedConfig):
    model_type = "lantern"


def rotate(x, position_ids):
    half = x.shape[-1] // 2
    angles = position_ids[:, None, :, None] * 1e4 ** (-torch.arange(half, device=x.device) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class LanternLayer(nn.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        width = config.hidden_size
        self.layer_idx, self.heads = layer_idx, config.num_attention_heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, hidden_states, attention_mask, position_ids, past_key_value):
        batch, length, width = hidden_states.size()
        parts = self.qkv(self.attention_norm(hidden_states)).chunk(3, dim=-1)
        query, key, value = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        query, key = rotate(query, position_ids), rotate(key, position_ids)
        total = length
        if past_key_value is not None:
            total += past_key_value.get_usable_length(length, self.layer_idx)
            key, value = past_key_value.update(key, value, self.layer_idx)
        if attention_mask.size() != (batch, 1, length, total):
            raise ValueError(f"The mask should have size {(batch, 1, length, total)}.")
        scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[-1]) + attention_mask
        mixed = (scores.softmax(dim=-1) @ value).transpose(1, 2).reshape(batch, length, width)
        hidden_states = hidden_states + self.out(mixed)
        return hidden_states + self.mlp(self.mlp_norm(hidden_states))


class LanternForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LanternConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(LanternLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.embed_tokens

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=True, **_):
        length, past = input_ids.shape[1], 0
        legacy = use_cache and not isinstance(past_key_values, Cache)
        if legacy:
            past_key_values = DynamicCache.from_legacy_cache(past_key_values)
        if use_cache:
            past = past_key_values.get_usable_length(length)
        if position_ids is None:
            position_ids = torch.arange(past, past + length, device=input_ids.device)[None]
        hidden_states = self.embed_tokens(input_ids)
        mask = _prepare_4d_causal_attention_mask(
            attention_mask, input_ids.shape, hidden_states, past, sliding_window=self.config.sliding_window
        )
        for layer in self.layers:
            hidden_states = layer(hidden_states, mask, position_ids, past_key_values)
        cache = past_key_values.to_legacy_cache() if legacy else past_key_values
        return CausalLMOutputWithPast(logits=self.lm_head(self.norm(hidden_states)), past_key_values=cache)
