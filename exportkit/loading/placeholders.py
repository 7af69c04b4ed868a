"""Load a model around zeros that stand for its stored matrices, and establish that nothing used them.

Streaming is right only if each placeholder ends up in the model as it went in, and nothing else was computed from it.
Its values can't show that, since twice zero is zero. So every torch call on a placeholder is watched while the model
loads, and anything but handing it on or reading its shape rules streaming out. So does a first forward
pass that writes to one, or keeps anything. The model is then loaded whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs, tree_leaves
from exportkit.errors import InputError
from exportkit.loading.computed import attributes, is_in_place, tensors_in
from exportkit.loading.custom import run_once
from exportkit.loading.stored import StoredTensor, row_chunks
from exportkit.loading.tables import without_growing_tables
from exportkit.loading.weights import Skeleton

_SPACING = 16
_HARMLESS = (
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "stride", "element_size"),
    *("data_ptr", "is_contiguous", "is_floating_point", "is_complex"),
    *("requires_grad_", "__getitem__", "to", "cpu", "float", "contiguous", "detach"),  # if they return it whole
)


class _Placeholders:
    """They overlap in one buffer, so they cost no memory. Each has an address of its own, which outlasts renaming."""

    def __init__(self, stored: Sequence[StoredTensor]) -> None:
        size = max(math.prod(tensor.shape) for tensor in stored) + _SPACING * len(stored)
        buffer = np.zeros(size, np.float32)
        self._addresses = range(buffer.ctypes.data, buffer.ctypes.data + buffer.nbytes)
        self.by_key = {
            tensor.key: torch.from_numpy(buffer[_SPACING * index :][: math.prod(tensor.shape)]).view(tensor.shape)
            for index, tensor in enumerate(stored)
        }
        self.sources = {self.by_key[tensor.key].data_ptr(): tensor for tensor in stored}

    def overlaps(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_sparse and value.data_ptr() in self._addresses

    def source_of(self, value: object) -> StoredTensor | None:
        """None for anything but a whole placeholder, as it was made."""
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32 or not value.is_contiguous():
            return None
        source = self.sources.get(value.data_ptr())
        return source if source and source.shape == tuple(value.shape) else None


class _Watch(TorchFunctionMode):
    """Notes whether a call misuses a placeholder. A forward pass may read one, and loading may not."""

    def __init__(self, placeholders: _Placeholders) -> None:
        super().__init__()
        self._placeholders = placeholders
        self.may_read = self.misused = False

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, zeros = kwargs or {}, self._placeholders
        if not any(map(zeros.overlaps, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "equal" and len(args) == 2:  # transformers ties two stored weights only if they are equal
            first, second = map(zeros.source_of, args)
            if first and second:
                return _equal(first, second)
        if self.may_read:
            self.misused |= is_in_place(func) or "out" in kwargs
            return func(*args, **kwargs)
        self.misused |= name not in _HARMLESS
        result = func(*args, **kwargs)
        self.misused |= isinstance(result, torch.Tensor) and zeros.source_of(result) is None
        return result


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.shape == second.shape and all(
        torch.equal(first.read((rows,)), second.read((rows,))) for rows in row_chunks(first.shape)
    )


def _only_renamed(model: torch.nn.Module, zeros: _Placeholders, small: Mapping[str, torch.Tensor]) -> bool:
    """Whether the model holds the very tensors that it was given. The watch can't see the loader's own threads."""
    given = {tensor.data_ptr(): tensor.shape for tensor in small.values()}
    return all(
        zeros.source_of(tensor) or given.get(tensor.data_ptr()) == tensor.shape
        for tensor in model.state_dict().values()
    )


def _runs_unchanged(model: torch.nn.Module) -> bool:
    """Whether a forward pass keeps nothing. RWKV rescales its weights on first use, and Baichuan 2 its head."""

    def contents() -> list[object]:
        return [each for value in attributes(model).values() for each in (value, *tensors_in(value))]

    before = contents()
    try:
        with without_growing_tables(model, partial(run_once, model)):  # the graph computes those by itself
            run_once(model, 2)
    except Exception:  # nothing is established; if the whole model fails too, probing it says why
        return False
    return list(map(id, contents())) == list(map(id, before))


def streamed(
    stored: Mapping[str, StoredTensor], load: Callable[[dict[str, torch.Tensor]], torch.nn.Module]
) -> Skeleton | None:
    """The model that `load` makes of a state dict, with its matrices left in their files. None if they can't be."""
    large = [tensor for tensor in stored.values() if tensor.is_large]
    if not large:
        return None
    zeros = _Placeholders(large)
    small = {key: tensor.load() for key, tensor in stored.items() if not tensor.is_large}
    watch = _Watch(zeros)
    with watch:
        try:
            model = load(zeros.by_key | small)
        except InputError:
            if watch.misused:  # the zeros may be the cause
                return None
            raise
        if watch.misused or not _only_renamed(model, zeros, small):
            return None
        watch.may_read = True
        if not _runs_unchanged(model):
            return None
    return None if watch.misused else Skeleton(model, zeros.sources)
