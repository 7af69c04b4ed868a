"""Vision encoders that pack their patches into one sequence, traced for one still picture of any size."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch
from torch.nn import functional as F

from exportkit.compat.tracer import assert_value, assume
from exportkit.errors import ExportError
from exportkit.patching.patch import MODELS, Patch, Replace

Tensor = torch.Tensor
_HELPERS = "transformers.vision_utils"
_BOUNDARIES = "cu_seqlens"


def _count(tensor: Tensor) -> Any:
    count = tensor.item()
    assume(count >= 1)
    return count


def _still(grid_thw: Tensor) -> tuple[Tensor, Tensor]:
    """The height and width, in patches."""
    frames, height, width = grid_thw[0].unbind()
    assert_value(frames == 1, "a picture of one frame")
    return height, width


def _boundaries(grid_thw: Tensor, merge_temporal: bool) -> Tensor:
    height, width = _still(grid_thw)
    return F.pad((height * width)[None], (1, 0)).int()


def _position_ids(grid_thw: Tensor, spatial_merge_size: int | Tensor, include_temporal: bool) -> Tensor:
    (height, width), side = _still(grid_thw), spatial_merge_size
    patches = torch.arange(_count(height * width), device=grid_thw.device)
    block, inside, across = patches // (side * side), patches % (side * side), width // side
    row, column = block // across * side + inside // side, block % across * side + inside % side
    return torch.stack([torch.zeros_like(row), row, column] if include_temporal else [row, column], dim=-1)


def _window_index(
    grid_thw: Tensor, spatial_merge_size: int, window_size: int, patch_size: int
) -> tuple[Tensor, Tensor]:
    height, width = (each // spatial_merge_size for each in _still(grid_thw))
    side = window_size // spatial_merge_size // patch_size
    down, across = (height + side - 1) // side, (width + side - 1) // side
    blocks = torch.arange(_count(height * width), device=grid_thw.device)
    window = blocks // width // side * across + blocks % width // side
    windows = torch.arange(_count(down * across), device=grid_thw.device)
    lengths = (height - windows // across * side).clamp(max=side) * (width - windows % across * side).clamp(max=side)
    return (window * (height * width) + blocks).argsort(), F.pad(
        lengths.cumsum(0) * spatial_merge_size**2, (1, 0)
    ).int()


def _for_one_picture(name: str, form: Callable[..., object]) -> tuple[Replace, Replace]:
    """Models import these helpers by name. A helper's `kwargs` may hold its result, which the caller has computed."""

    def make(original: Callable[..., object]) -> Callable[..., object]:
        signature = inspect.signature(original)
        if set(signature.parameters) != {*inspect.signature(form).parameters, "kwargs"}:
            return original  # a model's own, of the same name

        @wraps(original)
        def helper(*args: object, **kwargs: object) -> object:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            others = bound.arguments.pop("kwargs") or {}
            is_given = any(isinstance(each, Tensor) for each in others.values())
            if is_given or not torch.compiler.is_exporting() or not _is_one(bound.arguments["grid_thw"].shape[0]):
                return original(*args, **kwargs)
            return form(**bound.arguments)

        return helper

    return Replace(f"{_HELPERS}:{name}", make), Replace(f"{MODELS}:{name}", make)


def _as_symbol(number: Any) -> Any:
    """What `int` gives, without asking the tracer for a value."""
    number = number.item() if isinstance(number, Tensor) else number
    return torch.sym_ite(number, 1, 0) if isinstance(number, torch.SymBool) else torch.sym_int(number)


def _keeping_symbols(original: Any) -> Callable[..., object]:
    """For a helper that would trace but for its calls of `int`."""
    names = original.__globals__ | {"int": _as_symbol}
    return wraps(original)(FunctionType(original.__code__, names, None, original.__defaults__, original.__closure__))


def _is_one(size: object) -> bool:
    return isinstance(size, int) and size == 1


class _Windows:
    """The windows of a sequence as the rows of a batch, padded to the longest, so that the cost stays linear."""

    def __init__(self, boundaries: Tensor) -> None:
        starts, ends = boundaries[:-1, None].long(), boundaries[1:, None].long()
        places = starts + torch.arange(_count((ends - starts).max()), device=boundaries.device)
        self._is_padding, self._places = places >= ends, torch.minimum(places, ends - 1)
        self._kept = (places < ends).flatten().nonzero()[:, 0]
        self.is_used = False

    def attend(
        self, attention: Callable[..., Any], module: object, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> tuple[Tensor, None]:
        self.is_used = kwargs.get("attention_mask") is None
        windows = [each.squeeze(0).transpose(0, 1)[self._places].transpose(1, 2) for each in (query, key, value)]
        mask = self._is_padding[:, None, None].to(query.dtype) * torch.finfo(query.dtype).min
        output, _ = attention(module, *windows, **kwargs | {"attention_mask": mask})
        assume(self._kept.shape[0] == query.shape[2])
        return output.flatten(0, 1)[self._kept][None], None


_windows: ContextVar[_Windows | None] = ContextVar("windows", default=None)


def _within_windows(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def get_interface(*args: object, **kwargs: object) -> Any:
        attention, windows = (
            original(*args, **kwargs),
            _windows.get() if not torch.compiler.is_dynamo_compiling() else None,
        )
        return attention if windows is None else partial(windows.attend, attention)

    return get_interface


def _by_windows(original: Callable[..., object]) -> Callable[..., object]:
    signature = inspect.signature(original)
    if _BOUNDARIES not in signature.parameters:
        return original

    @wraps(original)
    def forward(*args: object, **kwargs: object) -> object:
        bound = signature.bind(*args, **kwargs)
        boundaries = bound.arguments.get(_BOUNDARIES)
        if not isinstance(boundaries, Tensor) or isinstance(boundaries.shape[0], int):
            return original(*args, **kwargs)
        bound.arguments[_BOUNDARIES] = F.pad(boundaries.max()[None], (1, 0))
        token = _windows.set(windows := _Windows(boundaries))
        try:
            output = original(*bound.args, **bound.kwargs)
        finally:
            _windows.reset(token)
        if not windows.is_used:
            raise ExportError(
                f"{type(args[0]).__name__} attends within a varying number of windows in a way of its own. "
                "Have it call transformers' attention interface, without a mask."
            )
        return output

    return forward


_HAS_HELPERS, _OTHERWISE = find_spec(_HELPERS) is not None, "this transformers has no vision_utils"

PATCHES = (
    Patch(
        "picture-grid",
        "The positions and windows of a picture's patches are made by Python loops over the values of its grid.",
        (
            *_for_one_picture("get_vision_cu_seqlens", _boundaries),
            *_for_one_picture("get_vision_position_ids", _position_ids),
            *_for_one_picture("get_vision_window_index", _window_index),
            *(
                Replace(f"{MODELS}:get_vision_{name}_index", _keeping_symbols)
                for name in ("frame", "temporal_merge", "pixel_shuffle")
            ),
            Replace(f"{MODELS}:*Attention.forward", _by_windows),
            Replace("transformers:AttentionInterface.get_interface", _within_windows),
        ),
        _HAS_HELPERS,
        _OTHERWISE,
    ),
)
