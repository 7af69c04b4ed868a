"""Where the tensors of any cache object live, found by walking it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig

from exportkit.compat.transformers import COUNTERS
from exportkit.contract.state import KEY, ROLE_IN_TRANSFORMERS, VALUE, Slot, state_key

Path = tuple[str | int, ...]
State = dict[str, torch.Tensor]  # by Slot.key

CROSS_CACHE = "cross_attention_cache"  # in an EncoderDecoderCache

_ENDLESS = 2**30
_LEAVES = (torch.Tensor, int, torch.SymInt, type, PretrainedConfig)  # to Dynamo, a traced size is an int


def _children(node: object) -> Mapping[Any, Any] | None:
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, _LEAVES) or not hasattr(node, "__dict__"):
        return None
    return None if callable(node) and not isinstance(node, torch.nn.Module) else vars(node)


def leaves(node: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    children = _children(node)
    if children is None:
        yield path, node
    for key, child in (children or {}).items():
        yield from leaves(child, (*path, key))


def rebuilt(node: object, change: Callable[[Path, Any], object], path: Path = ()) -> Any:
    """A copy of a cache's structure with every leaf passed through `change`."""
    children = _children(node)
    if children is None:
        return change(path, node)
    changed = {key: rebuilt(child, change, (*path, key)) for key, child in children.items()}
    if isinstance(node, list | tuple):
        return type(node)(changed.values())
    twin = node.copy() if isinstance(node, dict) else copy.copy(node)  # Dynamo can't `copy.copy` a dict
    (twin if isinstance(twin, dict) else vars(twin)).update(changed)
    return twin


def is_state(leaf: object) -> bool:
    """Whether a leaf holds state, unlike a counter or the flat placeholder of an unused layer."""
    return isinstance(leaf, torch.Tensor) and leaf.ndim >= 2


def slot_of(path: Path) -> tuple[int, str]:
    """The layer and the name of the state at a path, such as ("layers", 3, "conv_states", 1)."""
    layer = next((part for part in path if isinstance(part, int)), 0)
    if CROSS_CACHE in path:
        return layer, f"encoder.{slot_of(path[path.index(CROSS_CACHE) + 1 :])[1]}"
    rest = [part for part in path if part not in ("layers", "self_attention_cache")]
    if layer in rest:
        rest.remove(layer)
    if rest in ([0], [1]):  # a legacy tuple
        return layer, (KEY, VALUE)[int(rest[0])].name
    name, *suffix = [str(part) for part in rest if part != 0] or ["state"]
    role = ROLE_IN_TRANSFORMERS.get(name)
    return layer, "_".join([role.name if role else name, *suffix])


def state_of(cache: object) -> State:
    """The state tensors of a cache or of legacy tuples."""
    return {state_key(*slot_of(path)): leaf for path, leaf in leaves(cache) if is_state(leaf)}


def in_graph_order(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    """A state as the model keeps it, with its axes as a graph has them."""
    return tensor if slot.order is None else tensor.permute(slot.order)


def in_model_order(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    order = slot.order
    return tensor if order is None else tensor.permute([order.index(axis) for axis in range(len(order))])


def with_history(tensor: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """Put zeros where a sliding layer has forgotten its oldest entries. The window masks them."""
    missing = length - tensor.shape[axis]
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - axis - 1) + (missing, 0)) if missing > 0 else tensor


def counter(like: object, length: int) -> int | torch.Tensor:
    return torch.full((), length, dtype=like.dtype) if isinstance(like, torch.Tensor) else length


@dataclass(frozen=True)
class CacheTemplate:
    """A model's own kind of cache, and how to fill one with flat tensors."""

    template: transformers.Cache
    slots: dict[Path, Slot]

    def remembering(self) -> CacheTemplate:
        """The same kind of cache, with sliding layers that drop nothing. The model's mask still has its window."""

        def widen(path: Path, leaf: object) -> object:
            return _ENDLESS if path[-1] == "sliding_window" and leaf else leaf

        return CacheTemplate(rebuilt(self.template, widen), self.slots)

    def read(self, cache: object) -> State:
        """The states of such a cache, with their axes as a graph has them."""
        slots = {slot.key: slot for slot in self.slots.values()}
        return {
            key: in_graph_order(each, slots[key]) if key in slots else each for key, each in state_of(cache).items()
        }

    def fill(self, state: State, length: int, *, forget: bool = False) -> transformers.Cache:
        """A cache that holds `state` after `length` tokens. With `forget`, sliding layers keep only their window."""
        windows = {path[:-1]: leaf for path, leaf in leaves(self.template) if path[-1] == "sliding_window" and leaf}

        def change(path: Path, leaf: object) -> object:
            slot = self.slots.get(path)
            if slot is None:
                return counter(leaf, length) if path[-1] in COUNTERS else leaf
            tensor = state[slot.key]
            if forget and slot.role.is_attention and path[:-1] in windows:
                tensor = tensor[:, :, 1 - windows[path[:-1]] :]
            return in_model_order(tensor, slot)

        return rebuilt(self.template, change)


def without_cross_state(cache: transformers.Cache) -> transformers.Cache:
    """The same self-attention states, in a cache for which the model computes those of cross-attention anew."""
    if not hasattr(cache, CROSS_CACHE):
        return cache
    return transformers.EncoderDecoderCache(cache.self_attention_cache, transformers.DynamicCache())
