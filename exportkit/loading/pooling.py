"""The modules that sentence-transformers runs after a transformer: pooling, dense layers and the norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from exportkit.errors import InputError

Tensor = torch.Tensor

_LEAST = 1e-9  # stands for a count of no tokens


class Tokens(NamedTuple):
    states: Tensor  # [B, S, H]
    kept: Tensor  # [B, S]: those to pool
    places: Tensor  # [B, S]: from 1 at each row's first token, be that the prompt's


def _weighted_sum(tokens: Tokens, weights: Tensor) -> tuple[Tensor, Tensor]:
    """With the sum of the weights. Padding's states may be anything."""
    states = torch.where(tokens.kept[..., None], tokens.states, 0.0)
    weights = (weights * tokens.kept).to(states.dtype)
    return (states * weights[..., None]).sum(1), weights.sum(1, keepdim=True).clamp(min=_LEAST)


def _at(tokens: Tokens, index: Tensor) -> Tensor:
    return tokens.states.gather(1, index[:, None, None].expand(-1, 1, tokens.states.shape[2]))[:, 0]


def _first(tokens: Tokens) -> Tensor:
    return _at(tokens, tokens.kept.int().argmax(1))


def _last(tokens: Tokens) -> Tensor:
    index = (tokens.kept * torch.arange(tokens.kept.shape[1])).amax(1)
    return torch.where(tokens.kept.int().amax(1, keepdim=True) > 0, _at(tokens, index), 0.0)


def _largest(tokens: Tokens) -> Tensor:
    return torch.where(tokens.kept[..., None], tokens.states, -torch.inf).amax(1)


def _mean(tokens: Tokens) -> Tensor:
    total, count = _weighted_sum(tokens, torch.ones_like(tokens.places))
    return total / count


def _over_root_of_length(tokens: Tokens) -> Tensor:
    total, count = _weighted_sum(tokens, torch.ones_like(tokens.places))
    return total / count.sqrt()


def _weighted_mean(tokens: Tokens) -> Tensor:
    total, weight = _weighted_sum(tokens, tokens.places)
    return total / weight


POOLINGS: dict[str, Callable[[Tokens], Tensor]] = {
    "cls": _first,
    "max": _largest,
    "mean": _mean,
    "mean_sqrt_len_tokens": _over_root_of_length,
    "weightedmean": _weighted_mean,
    "lasttoken": _last,
}


class Dense(torch.nn.Module):
    """Its tensors have the names that sentence-transformers saves."""

    def __init__(self, sizes: tuple[int, int], bias: bool, activation: torch.nn.Module, use_residual: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = torch.nn.Linear(*sizes, bias=bias), activation
        self.residual: torch.nn.Module | None = None
        if use_residual:
            self.residual = torch.nn.Identity() if sizes[0] == sizes[1] else torch.nn.Linear(*sizes, bias=False)

    def forward(self, embedding: Tensor) -> Tensor:
        if embedding.shape[-1] != self.linear.in_features:
            raise InputError(
                f"A Dense module takes {self.linear.in_features} features, and the module before it gives "
                f"{embedding.shape[-1]}. Correct the model's sentence-transformers files."
            )
        projected = self.activation_function(self.linear(embedding))
        return projected if self.residual is None else projected + self.residual(embedding)


class Normalize(torch.nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return functional.normalize(embedding, dim=-1)


class SentenceHead(torch.nn.Module):
    """The poolings of `modes` side by side, then the layers, then the first `truncate_dim` columns."""

    def __init__(
        self, modes: Sequence[str], include_prompt: bool, layers: Sequence[torch.nn.Module], truncate_dim: int | None
    ) -> None:
        super().__init__()
        self.modes, self.include_prompt, self.truncate_dim = tuple(modes), include_prompt, truncate_dim
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, states: Tensor, attention_mask: Tensor, prompt_length: Tensor | None) -> Tensor:
        kept = attention_mask != 0
        places = torch.arange(1, kept.shape[1] + 1) - kept.int().argmax(1, keepdim=True)
        if prompt_length is not None and not self.include_prompt:
            kept = kept & (places > prompt_length[:, None])
        pooled = torch.cat([POOLINGS[mode](Tokens(states, kept, places)) for mode in self.modes], dim=-1)
        return self.layers(pooled)[:, : self.truncate_dim]
