"""Patches for vision encoders that cut a picture into tiles."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs
from exportkit.compat.tracer import assume
from exportkit.compat.transformers import SPLITS_WHOLE_MODELS
from exportkit.patching.patch import MODELS, Patch, Replace

Tensor = torch.Tensor
_OTHERWISE = "whole models need transformers 5.27"


def _count(tensor: Tensor) -> Any:
    count = tensor.item()
    assume(count >= 1)
    return count


def _best_resolution(size: Tensor, choices: list[list[int]]) -> Tensor:
    """The first that keeps most of the picture and wastes least. It rounds as the processor does, in float64."""
    resolutions = torch.stack([size.new_full((), side) for choice in choices for side in choice]).view(-1, 2)
    scales = resolutions.double() / size.double()
    scaled = (size.double() * torch.minimum(scales[:, :1], scales[:, 1:])).long()
    kept, areas = torch.minimum(scaled[:, 0] * scaled[:, 1], size[0] * size[1]), resolutions[:, 0] * resolutions[:, 1]
    merit = kept.double() * (1 + max(height * width for height, width in choices)) - areas.double()
    return resolutions.index_select(0, merit.argmax()[None])[0]


def _grid_shape(image_size: Tensor, grid_pinpoints: list[list[int]], patch_size: int) -> tuple[int, int]:
    down, across = (_best_resolution(image_size, grid_pinpoints) // patch_size).unbind()
    return _count(down), _count(across)


def _tile_count(image_size: Tensor, grid_pinpoints: list[list[int]], patch_size: int) -> int:
    """With the thumbnail."""
    down, across = ((_best_resolution(image_size, grid_pinpoints) + patch_size - 1) // patch_size).unbind()
    return _count(down * across) + 1


def _unpadded(tensor: Tensor, original_size: Tensor) -> Tensor:
    """`tensor` is [channels, height, width], with the picture in its middle."""
    own, room = original_size.unbind(), tensor.shape[1:]
    for axis, other in ((0, 1), (1, 0)):
        margin = (room[axis] - own[axis] * room[other] // own[other]).clamp(min=0) // 2
        kept = torch.arange(_count(room[axis] - 2 * margin), device=tensor.device) + margin
        tensor = tensor.index_select(1 + axis, kept)
    return tensor


def _in_tensors(name: str, form: Callable[..., object], size: str) -> Replace:
    """Each model has its own copy of these helpers. `size` names the argument with the picture's height and width."""

    def make(original: Callable[..., object]) -> Callable[..., object]:
        signature = inspect.signature(original)
        if list(signature.parameters) != list(inspect.signature(form).parameters):
            return original

        @wraps(original)
        def helper(*args: object, **kwargs: object) -> object:
            given = signature.bind(*args, **kwargs).arguments[size]
            is_traced = torch.compiler.is_exporting() and isinstance(given, Tensor)
            return (form if is_traced else original)(*args, **kwargs)

        return helper

    return Replace(f"{MODELS}:{name}", make)


class _Shape(tuple[Any, ...]):
    """A torch.Size whose `numel` leaves its sizes symbols."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _Shape(part) if isinstance(index, slice) else part

    def numel(self) -> Any:
        return math.prod(self)


class _Shapes(TorchFunctionMode):
    """Gives those to one function's own code."""

    def __init__(self, code: CodeType) -> None:
        super().__init__()
        self._code = code

    def __torch_function__(self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result, frame = func(*args, **kwargs or {}), inspect.currentframe()
        is_asker = frame and frame.f_back and frame.f_back.f_code is self._code
        return _Shape(result) if is_asker and isinstance(result, torch.Size) else result


def _counting_symbols(original: Callable[..., object]) -> Callable[..., object]:
    code = getattr(inspect.unwrap(original), "__code__", None)
    if code is None or "numel" not in code.co_names:
        return original

    @wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        with _Shapes(code) if torch.compiler.is_exporting() else nullcontext():
            return original(*args, **kwargs)

    return method


PATCHES = (
    Patch(
        "tile-grid",
        "The grid of a picture's tiles, and their margins, are chosen by Python branches on its height and width.",
        (
            _in_tensors("get_anyres_image_grid_shape", _grid_shape, "image_size"),
            _in_tensors("image_size_to_num_patches", _tile_count, "image_size"),
            _in_tensors("unpad_image", _unpadded, "original_size"),
        ),
        SPLITS_WHOLE_MODELS,
        _OTHERWISE,
    ),
    Patch(
        "pixel-count",
        "Blank tiles are told by `shape.numel()`, which would fix the picture's height and width.",
        (Replace(f"{MODELS}:*Model.get_image_features", _counting_symbols),),
        SPLITS_WHOLE_MODELS,
        _OTHERWISE,
    ),
)
