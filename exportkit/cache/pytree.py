"""Caches as pytrees, so that torch.export takes and returns them."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from exportkit.cache.walk import Path, counter, is_state, leaves, rebuilt, with_history
from exportkit.compat.torch import KeyEntry, MappingKey, register_pytree
from exportkit.compat.transformers import COUNTERS, USER_DEFINED, WINDOW_TENSOR
from exportkit.contract.state import KEY, ROLE_IN_TRANSFORMERS, UNKNOWN, Role

_UNDESCRIBED = {*vars(torch.nn.Module()), USER_DEFINED}
_TRANSIENT = ("device", "dtype", WINDOW_TENSOR, *COUNTERS)


def _role_at(path: Path) -> Role:
    return next((ROLE_IN_TRANSFORMERS[part] for part in map(str, path) if part in ROLE_IN_TRANSFORMERS), UNKNOWN)


def _with_full_history(cache: transformers.Cache) -> transformers.Cache:
    """The cache with the full length in its sliding layers too, as traced code expects."""
    seen = {path[:-1]: leaf for path, leaf in leaves(cache) if path[-1] == "cumulative_length"}

    def change(path: Path, leaf: torch.Tensor) -> object:
        length = seen.get(path[:-1])
        return with_history(leaf, 2, length) if is_state(leaf) and type(length) is int else leaf

    return rebuilt(cache, change)


def _describe(node: Any, name: object = None) -> list[object]:
    """The structure of a cache as JSON, without anything that changes from step to step."""
    if is_state(node):
        return ["state"]
    if name in _TRANSIENT:
        return ["transient", isinstance(node, torch.Tensor)]
    if isinstance(node, dict):
        return ["dict", [[key, _describe(node[key], key)] for key in sorted(node, key=str)]]
    if isinstance(node, list | tuple):
        return ["list", [_describe(child) for child in node]]
    if isinstance(node, type):
        return ["class", f"{node.__module__}:{node.__qualname__}"]
    if node is None or isinstance(node, int | float | str):
        return ["value", node]
    if isinstance(node, torch.Tensor):
        return ["value", None]
    fields = {key: value for key, value in vars(node).items() if key not in _UNDESCRIBED}
    return ["object", _describe(type(node)), _describe(fields)]


def _build(described: Any, tensors: list[Any]) -> Any:
    kind, *parts = described
    if kind == "state":
        return tensors.pop(0)
    if kind == "transient":
        return torch.zeros((), dtype=torch.long) if parts[0] else None
    if kind == "dict":
        return {key: _build(child, tensors) for key, child in parts[0]}
    if kind == "list":
        return [_build(child, tensors) for child in parts[0]]
    if kind == "class":
        return pkgutil.resolve_name(parts[0])
    if kind == "object":
        made = object.__new__(_build(parts[0], tensors))
        vars(made).update(_build(parts[1], tensors))
        return made
    return parts[0]


def _states(cache: transformers.Cache) -> list[tuple[Path, torch.Tensor]]:
    """The state tensors, in the order in which `_describe` lists them."""
    order = _build(_describe(cache), list(range(sum(is_state(leaf) for _, leaf in leaves(cache)))))
    tensors = dict(leaves(_with_full_history(cache)))
    return [(path, tensors[path]) for path, _ in leaves(order) if is_state(tensors.get(path))]


def _flatten(cache: transformers.Cache) -> tuple[list[torch.Tensor], str]:
    return [tensor for _, tensor in _states(cache)], json.dumps(_describe(cache))


def _flatten_with_keys(cache: transformers.Cache) -> tuple[list[tuple[KeyEntry, torch.Tensor]], str]:
    keyed: list[tuple[KeyEntry, torch.Tensor]] = [
        (MappingKey("_".join(map(str, path))), tensor) for path, tensor in _states(cache)
    ]
    return keyed, json.dumps(_describe(cache))


def _unflatten(tensors: Iterable[torch.Tensor], context: str) -> transformers.Cache:
    cache = _build(json.loads(context), list(tensors))
    keys = [leaf for path, leaf in leaves(cache) if is_state(leaf) and _role_at(path) is KEY]
    length = keys[0].shape[-2] if keys else 0
    return rebuilt(cache, lambda path, leaf: counter(leaf, length) if path[-1] in COUNTERS else leaf)


def register(kind: type, undo: ExitStack) -> None:
    """Make `kind` a pytree node until `undo` closes, setting aside any registration that it has."""
    register_pytree(kind, _flatten, _unflatten, _flatten_with_keys, undo)


def dynamic_shapes(inputs: object) -> Any:
    """The `dynamic_shapes` argument of torch.export.export for a decoder's inputs: a dict or a tuple.

    Batch and length are dynamic in every tensor and cache. Trace with at least two rows, two new tokens and
    two cached ones.
    """
    dynamic = torch.export.Dim.DYNAMIC

    def axes(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return {0: dynamic, 2: dynamic} if value.ndim == 4 else dict.fromkeys(range(min(value.ndim, 2)), dynamic)
        if isinstance(value, Mapping):
            return {name: axes(child) for name, child in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(axes(child) for child in value)
        if hasattr(value, "get_seq_length"):
            return [{0: dynamic, _role_at(path).sequence_axis or 0: dynamic} for path, _ in _states(value)]
        return None

    return axes(inputs)
