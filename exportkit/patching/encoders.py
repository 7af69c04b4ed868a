"""Patches for the encoders of speech and text-to-text models."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch.nn import functional

from exportkit.compat.torch import Function
from exportkit.compat.transformers import (
    CAST_ROUTER,
    GLOBAL_BLOCK_IDS,
    OUTPUT_LENGTHS,
    SPLIT_INTO_BLOCKS,
    SPLITS_WHOLE_MODELS,
    SUMS_OF_BLOCKS,
)
from exportkit.contract.state import groups_in
from exportkit.patching.patch import MODELS, Patch, Replace, to

Tensor = torch.Tensor
_OTHERWISE = "whole models need transformers 5.27"


def _with_symbolic_int(original: Any) -> Function:
    """The same code, in which `int` leaves a traced size a symbol."""
    if not isinstance(original, types.FunctionType) or "int" not in original.__code__.co_names:
        return original
    names = original.__globals__ | {"int": torch.sym_int}
    return types.FunctionType(original.__code__, names, original.__name__, original.__defaults__, original.__closure__)


def _padded_to_blocks(tensor: Tensor, size: int, dim: int, value: int = 0) -> Tensor:
    missing = groups_in(tensor.shape[dim], size) * size - tensor.shape[dim]
    return functional.pad(tensor, (0, 0) * (tensor.ndim - dim - 1) + (0, missing), value=value)


def _split_into_blocks(x: Tensor, block_len: int, dim: int) -> Tensor:
    dim %= x.ndim
    return _padded_to_blocks(x, block_len, dim).unflatten(dim, (groups_in(x.shape[dim], block_len), block_len))


def _with_a_spare_block(original: Function) -> Function:
    """The stock code asks whether there is a whole block. One of padding changes nothing before it."""

    def block_ids(mask: Tensor, size: int) -> tuple[Tensor, Tensor]:
        by_token, by_block = original(functional.pad(mask, (0, size)), size)
        length = mask.shape[1]
        return by_token.index_select(1, torch.arange(length)), by_block.index_select(1, torch.arange(length // size))

    return block_ids


def _sums_of_blocks(hidden_states: Tensor, block_ids: Tensor, global_seq_len: int) -> Tensor:
    """Without `one_hot`, which fixes its number of classes."""
    is_member = block_ids[:, None, :] == torch.arange(global_seq_len)[:, None]
    return is_member.to(hidden_states.dtype) @ hidden_states


def _on_whole_blocks(original: Function) -> Function:
    """The encoder pads to whole blocks itself, and masks that padding, but only after asking whether it must."""

    def forward(self: Any, input_ids: Any = None, attention_mask: Tensor | None = None, **others: object) -> object:
        if input_ids is None:
            return original(self, input_ids, attention_mask, **others)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        padded = (_padded_to_blocks(each, self.config.block_size, 1) for each in (input_ids, mask))
        output = original(self, *padded, **others)
        output.last_hidden_state = output.last_hidden_state.index_select(1, torch.arange(input_ids.shape[1]))
        return output

    return forward


def _already_cast(original: Function) -> Function:
    """A router casts its own classifier in each call, which the tracer can't follow even where it changes nothing."""

    def method(self: Any, *args: object) -> object:
        classifier = self.classifier
        if classifier.weight.dtype != self.dtype:
            return original(self, *args)
        vars(classifier)["to"] = lambda _: classifier
        try:
            return original(self, *args)
        finally:
            del vars(classifier)["to"]

    return method


def _by_each_expert(experts: Any, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` is [rows, choices, experts], and `weights` [rows, choices]. An expert may get no rows."""
    total = torch.zeros_like(rows)
    for number in range(experts.num_experts):
        (own,) = chosen[..., number].any(1).nonzero().unbind(1)
        share = (chosen[..., number] * weights).sum(1, keepdim=True)
        total = total.index_add(0, own, experts[f"expert_{number}"](rows[own]) * share[own])
    return total


def _nllb_experts(self: Any, rows: Tensor, router_mask: Tensor, router_probs: Tensor) -> Tensor:
    chosen = functional.one_hot(router_mask, self.num_experts)
    return _by_each_expert(self, rows, chosen, router_probs) * (1 - self.moe_token_dropout)


PATCHES = (
    Patch(
        "output-lengths",
        "A speech encoder computes its mask's length with int(), which fixes the traced length.",
        (Replace(f"{MODELS}:Moonshine*.{OUTPUT_LENGTHS}", _with_symbolic_int),),
        applies=SPLITS_WHOLE_MODELS,
        otherwise=_OTHERWISE,
    ),
    Patch(
        "whole-blocks",
        "Local attention pads its input to whole blocks only if the traced length needed it.",
        (
            Replace(f"{MODELS}:{SPLIT_INTO_BLOCKS}", to(_split_into_blocks)),
            Replace(f"{MODELS}:{GLOBAL_BLOCK_IDS}", _with_a_spare_block),
            Replace(f"{MODELS}:{SUMS_OF_BLOCKS}", to(_sums_of_blocks)),
            Replace(f"{MODELS}:PegasusXEncoder.forward", _on_whole_blocks),
        ),
        applies=SPLITS_WHOLE_MODELS,
        otherwise=_OTHERWISE,
    ),
    Patch(
        "expert-modules",
        "Experts that are modules of their own run in a Python loop over those that the traced tokens chose.",
        (
            Replace(f"{MODELS}:SwitchTransformersTop1Router.forward", _already_cast),
            Replace(f"{MODELS}:SwitchTransformersExperts.forward", to(_by_each_expert)),
            Replace(f"{MODELS}:NllbMoeTop2Router.{CAST_ROUTER}", _already_cast),
            Replace(f"{MODELS}:NllbMoeExperts.forward", to(_nllb_experts)),
        ),
        applies=SPLITS_WHOLE_MODELS,
        otherwise=_OTHERWISE,
    ),
)
