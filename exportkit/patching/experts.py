"""Patches for mixtures of experts: each token's experts are gathered by index, with no Python loop over them.

The ONNX lowering turns "gather a matrix, then multiply" into one loop over the experts that were chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from exportkit.compat.transformers import IS_V5
from exportkit.patching.patch import MODELS, Patch, Replace, to

Tensor = torch.Tensor


def _project(rows: Tensor, weights: Tensor, experts: Tensor, transposed: bool = False) -> Tensor:
    """rows [R, K] by weights [E, N, K], or [E, K, N] if transposed, each row by its own expert."""
    if transposed:
        return torch.bmm(rows.unsqueeze(1), weights[experts]).squeeze(1)
    return torch.bmm(weights[experts], rows.unsqueeze(-1)).squeeze(-1)


def _mixed(hidden: Tensor, index: Tensor, weights: Tensor, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    tokens = hidden.reshape(-1, hidden.shape[-1])
    outputs = run(tokens.repeat_interleave(index.shape[-1], dim=0), index.reshape(-1))
    return (outputs.view(*index.shape, -1) * weights[..., None]).sum(dim=-2).view(hidden.shape)


def _gated(self: Any, rows: Tensor, experts: Tensor, transposed: bool) -> Tensor:
    gate, up = _project(rows, self.gate_up_proj, experts, transposed).chunk(2, dim=-1)
    return _project(self.act_fn(gate) * up, self.down_proj, experts, transposed)


def _batched(self: Mapping[str, object], *_: object) -> object:
    return self["batched_mm"]


def _dbrx(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def run(rows: Tensor, experts: Tensor) -> Tensor:
        shape = (-1, self.ffn_hidden_size, self.hidden_size)
        gate, up, down = (matrix.view(shape) for matrix in (self.mlp.w1, self.mlp.v1, self.mlp.w2))
        inner = self.mlp.activation_fn(_project(rows, gate, experts)) * _project(rows, up, experts)
        return _project(inner, down, experts, transposed=True)

    return _mixed(hidden_states, top_k_index, top_k_weights, run)


def _llama4(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.reshape(-1, self.hidden_dim)
    scores, logits = self.router(tokens)
    index = logits.topk(self.top_k, dim=1).indices
    rows = (tokens[:, None] * scores.gather(1, index)[..., None]).flatten(0, 1)  # Llama 4 weights the inputs
    routed = _gated(self.experts, rows, index.reshape(-1), transposed=True)
    return self.shared_expert(tokens) + routed.view(*index.shape, -1).sum(dim=1), logits


def _jetmoe_gating(self: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """Rows stay in token order, and each row's expert stands where the stock code has a list of counts."""
    logits = self.layer(hidden_states).float()
    top, experts = logits.topk(self.top_k, dim=1)
    order = torch.arange(experts.numel(), device=experts.device)
    return order, order // self.top_k, top.softmax(dim=1).type_as(hidden_states).flatten(), experts.flatten(), logits


def _jetmoe_experts(self: Any, inputs: Tensor, experts: Tensor) -> Tensor:
    return _project(inputs, self.weight, experts)


PATCHES = (
    Patch(
        "experts",
        "Experts run in a Python loop over the ones that the traced tokens happened to choose.",
        (
            Replace("transformers.integrations.moe:ExpertsInterface.get_interface", to(_batched)),
            Replace(f"{MODELS}:DbrxExperts.forward", to(_dbrx)),
            Replace(f"{MODELS}:Llama4TextMoe.forward", to(_llama4)),
            Replace(f"{MODELS}:JetMoeTopKGating.forward", to(_jetmoe_gating)),
            Replace(f"{MODELS}:JetMoeParallelExperts.forward", to(_jetmoe_experts)),
        ),
        applies=IS_V5,
        otherwise="mixtures of experts need transformers 5",
    ),
)
