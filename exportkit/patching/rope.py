"""Patches for rotary embeddings that change their frequencies with the positions they see."""

from __future__ import annotations

from typing import Any

import torch

from exportkit.compat.torch import Function, with_attributes
from exportkit.compat.transformers import CACHE_HAS_LAYERS, IS_V5, longrope_switch, rope_frequencies, rope_settings
from exportkit.patching.patch import MODELS, Patch, Replace


def _dynamic_frequencies(module: Any, length: torch.Tensor, layer_type: str | None) -> torch.Tensor:
    floor = module.config.max_position_embeddings
    if CACHE_HAS_LAYERS:
        return rope_frequencies(module, length, layer_type)
    return rope_frequencies(module, _Unordered(length.clamp(min=floor)), layer_type)


class _Unordered:
    """A traced length that passes the `length > maximum` test of transformers 4.47 without a branch on data."""

    def __init__(self, length: torch.Tensor) -> None:
        self.length = length

    def __gt__(self, other: int) -> bool:
        return True

    def __rmul__(self, factor: float) -> torch.Tensor:
        return factor * self.length


def _selecting(original: Function) -> Function:
    """Runs a copy of the module with fixed frequencies, so that tracing leaves nothing behind on the module."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> object:
        layer_type = kwargs.get("layer_type", args[2] if len(args) > 2 else None)
        kind = getattr(self, "rope_type", "")
        layer_type = layer_type if isinstance(kind, dict) else None
        kind = kind if layer_type is None else kind[layer_type]
        if kind != "longrope" and "dynamic" not in str(kind):
            return original(self, *args, **kwargs)
        length = (kwargs["position_ids"] if "position_ids" in kwargs else args[1]).max() + 1
        if kind == "longrope":
            settings = next(each for each in rope_settings(self.config) if each["rope_type"] == kind)
            switch = longrope_switch(self.config, settings)
            short, long = (rope_frequencies(self, size, layer_type) for size in (switch, switch + 1))
            frequencies = torch.where(length > switch, long, short)
        else:
            frequencies = _dynamic_frequencies(self, length, layer_type)
        name = "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"
        fixed = "default" if layer_type is None else {layer_type: "default"}
        return original(
            with_attributes(self, rope_type=fixed, **{name: frequencies.to(length.device)}), *args, **kwargs
        )

    return forward


def _both_sides(original: Function) -> Function:
    def forward(
        self: Any, x: torch.Tensor, position_ids: torch.Tensor, seq_len: int | None = None
    ) -> tuple[torch.Tensor, ...]:
        switch = self.original_max_position_embeddings
        length = position_ids.max() + 1 if seq_len is None else position_ids.new_zeros(()) + seq_len
        short, long = (original(with_attributes(self), x, position_ids, seq_len=size) for size in (switch, switch + 1))
        return tuple(torch.where(length > switch, after, before) for before, after in zip(short, long, strict=True))

    return forward


def _scaled_by_side(original: Function) -> Function:
    """PhiMoE keeps its first frequencies at every length, and switches only the scale."""

    def forward(self: Any, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        settings = self.config.rope_parameters
        if settings["rope_type"] == "default":
            return original(self, x, position_ids)
        is_long = position_ids.max() + 1 > settings["original_max_position_embeddings"]
        scale = torch.where(is_long, float(settings["long_mscale"]), float(settings["short_mscale"]))
        angles = position_ids[..., None].float() * self.rope_init_fn(self.config)[0].to(x.device, torch.float)
        angles = torch.cat((angles, angles), dim=-1)
        return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)

    return forward


PATCHES = (
    Patch(
        "rope-switch",
        "LongRoPE and dynamic RoPE pick their frequencies with an `if` on the positions, and store them on the module.",
        (
            Replace(f"{MODELS}:*RotaryEmbedding.forward", _selecting),
            Replace(f"{MODELS}:*LongRoPEScaledRotaryEmbedding.forward", _both_sides),
            *([Replace(f"{MODELS}:PhimoeRotaryEmbedding.forward", _scaled_by_side)] if IS_V5 else []),
        ),
    ),
)
