"""Patches for recurrent layers, whose PyTorch kernels loop over the traced number of chunks or tokens.

transformers copies these kernels, under the same names, into each modeling file that needs them.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch.nn import functional

from exportkit.compat.torch import Function
from exportkit.compat.transformers import CACHE_HAS_LINEAR_LAYERS, returned_cache
from exportkit.patching.patch import MODELS, Patch, Replace, to
from exportkit.patching.scan import linear_scan

Tensor = torch.Tensor

_NGRAM_CONTEXT = 2  # among a layer's convolution states: the last few token ids


def _of_length(vectors: Tensor, length: float) -> Tensor:
    """vectors / sqrt(their sum of squares + 1e-6) * length, written as an RMS norm, for which there is a kernel."""
    size = int(vectors.shape[-1])
    normed = vectors * torch.rsqrt(vectors.pow(2).mean(dim=-1, keepdim=True) + 1e-6 / size)
    return normed * vectors.new_full((size,), length * size**-0.5)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    dtype, repeats = query.dtype, value.shape[2] // key.shape[2]
    query, key, value, g, beta = (each.float() for each in (query, key, value, g, beta))
    scale = int(query.shape[-1]) ** -0.5
    if options.get("use_qk_l2norm_in_kernel"):
        query, key = _of_length(query, scale), _of_length(key, 1.0)
    else:
        query = query * scale
    if repeats > 1:
        query, key = query.repeat_interleave(repeats, dim=2), key.repeat_interleave(repeats, dim=2)
    decay = g if g.ndim == 4 else g[..., None]
    output, state = linear_scan(query, key, value, decay, beta[..., None], options.get("initial_state"))
    return output.to(dtype), state if options.get("output_final_state") else None


def _mamba2(
    module: Any, hidden_states: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: transformers.Cache | None, **_: object
) -> Tensor:
    heads, groups = module.num_heads, module.n_groups
    x = hidden_states.float().unflatten(-1, (heads, -1))
    b, c = (each.float().unflatten(-1, (groups, -1)).repeat_interleave(heads // groups, dim=2) for each in (b, c))
    dt = functional.softplus(dt + module.dt_bias).float()
    state = None if cache is None else cache.get_recurrent_state(module.layer_idx)
    limited = dt.clamp(*module.time_step_limit)
    if state is not None and tuple(module.time_step_limit) != (0, float("inf")):
        # transformers limits the time step everywhere but in a single-token step
        limited = torch.where(torch.full((), dt.shape[1], device=dt.device) == 1, dt, limited)
    dt = limited[..., None]
    decay = dt * -module.A_log.float().exp()[:, None]
    output, state = linear_scan(c, b, x * dt, decay, None, None if state is None else state.transpose(2, 3))
    if cache is not None:
        cache.update_recurrent_state(state.transpose(2, 3), module.layer_idx)
    return (output + x * module.D[:, None]).flatten(2)


def _mamba(
    module: Any,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    cache: transformers.Cache | None,
    **_: object,
) -> Tensor:
    """x, dt and gate are [B, channels, S]. Each channel is a head whose values have width 1."""
    x, dt = x.transpose(1, 2).float(), dt.transpose(1, 2).float()
    dt = functional.softplus(dt if module.dt_proj.bias is None else dt + module.dt_proj.bias)[..., None]
    decay = dt * -module.A_log.float().exp()
    b, c = (each.float()[:, :, None].expand_as(decay) for each in (b, c))
    state = None if cache is None else cache.get_recurrent_state(module.layer_idx)
    output, state = linear_scan(c, b, x[..., None] * dt, decay, None, None if state is None else state[..., None])
    if cache is not None:
        cache.update_recurrent_state(state[..., 0], module.layer_idx)
    return (output[..., 0] + x * module.D).transpose(1, 2) * functional.silu(gate)


def _lightning(
    self: Any, hidden_states: Tensor, position_embeddings: object, attention_mask: Tensor | None, **kwargs: object
) -> tuple[Tensor, Tensor]:
    cache = returned_cache(kwargs)
    projected = self.act_fn(self.qkv_proj(hidden_states))
    if attention_mask is not None:
        projected = projected * attention_mask[:, :, None]
    query, key, value = projected.unflatten(-1, (self.num_attention_heads, -1)).chunk(3, dim=-1)
    decay = -self.slope_rate.view(-1, 1).expand(*query.shape[:3], 1)
    state = None if cache is None else cache.get_linear_cache(self.layer_idx)
    output, state = linear_scan(query, key, value, decay, None, state)
    if cache is not None:
        cache.set_linear_cache(self.layer_idx, state)
    return self.out_proj(self.output_gate(hidden_states).sigmoid() * self.norm(output.flatten(2))), state


def _starting_with_eos(original: Function) -> Function:
    def forward(self: Any, input_ids: Tensor, cache: transformers.Cache | None, **kwargs: object) -> Tensor:
        held = None if cache is None else cache.get_conv_state(self.layer_idx, state_idx=_NGRAM_CONTEXT)
        if cache is not None and held is not None:
            layer = cache.layers[self.layer_idx]
            layer.conv_states[_NGRAM_CONTEXT] = held.masked_fill(layer.cumulative_length_linear == 0, self.eos_token_id)
        return original(self, input_ids, cache, **kwargs)

    return forward


PATCHES = (
    Patch(
        "scans",
        "Recurrent layers loop in Python over chunks or tokens, so the loop is unrolled at the traced length.",
        (
            Replace(f"{MODELS}:torch_chunk_gated_delta_rule", to(_delta_rule)),
            Replace(f"{MODELS}:chunk_kimi_delta_attention", to(_delta_rule)),
            Replace(f"{MODELS}:mamba_scan_forward", to(_mamba)),
            Replace(f"{MODELS}:mamba2_scan_forward", to(_mamba2)),
            Replace(f"{MODELS}:MiniMaxLightningAttention.forward", to(_lightning)),
        ),
        applies=CACHE_HAS_LINEAR_LAYERS,
        otherwise="recurrent layers need transformers 5",
    ),
    Patch(
        "ngram-start",
        "Before the first token, n-gram embeddings read end-of-text ids, and an empty state holds zeros.",
        (Replace(f"{MODELS}:Qwen4*NGramEmbedding.forward", _starting_with_eos),),
        applies=CACHE_HAS_LINEAR_LAYERS,
        otherwise="recurrent layers need transformers 5",
    ),
)
