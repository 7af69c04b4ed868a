"""Load a model around zeros that stand for its stored matrices, and establish that nothing used them.

Streaming is right only if each placeholder ends up in the model as it went in, and nothing else was computed from it.
Its values can't show that, since twice zero is zero. So every torch call on a placeholder is watched while the model
loads. transformers may rearrange them, as it does to stack experts, and gets a placeholder for the result. Anything
else but handing one on or reading its shape rules streaming out. So does a first forward pass that writes to one, or
keeps anything. The model is then loaded whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs, tree_leaves, tree_map_only
from exportkit.errors import InputError
from exportkit.loading.computed import attributes, is_custom, is_in_place, tensors_in
from exportkit.loading.custom import run_once
from exportkit.loading.lazy import JoinableWeight, LazyWeight
from exportkit.loading.stored import StoredTensor, row_chunks
from exportkit.loading.tables import without_growing_tables
from exportkit.loading.weights import Skeleton
from exportkit.loading.zeros import Placeholders

Tensor = torch.Tensor
HANDING_ON = (
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "stride", "element_size"),
    *("data_ptr", "is_contiguous", "is_floating_point", "is_complex", "is_inference"),
    *("requires_grad_", "__getitem__", "to", "cpu", "float", "contiguous", "detach"),  # if they return it whole
)
_REARRANGING = (
    *("stack", "cat", "chunk", "split", "unbind", "__getitem__", "transpose", "permute", "t"),
    *("view", "reshape", "unsqueeze"),
)


def _memory(tensor: Tensor) -> int:
    return 0 if tensor.is_meta or tensor.is_sparse else tensor.untyped_storage().data_ptr()


class _Watch(TorchFunctionMode):
    """Notes whether a call misuses a placeholder. A forward pass may read one, and loading may not."""

    def __init__(self, placeholders: Placeholders, small: Iterable[Tensor]) -> None:
        super().__init__()
        self._placeholders = placeholders
        self._sound = {_memory(tensor): tensor for tensor in small}  # held, so that no other takes their memory
        self.may_read = self.misused = self.has_rearranged = False

    def is_sound(self, tensor: Tensor) -> bool:
        """Whether it is known to owe nothing to the zeros. The watch can't see the loader's own threads."""
        return tensor.is_meta or _memory(tensor) in self._sound

    def _without_placeholders(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        are_sound = all(self.is_sound(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        result = func(*args, **kwargs)
        for tensor in (each for each in tree_leaves(result) if isinstance(each, Tensor)):
            if are_sound:
                self._sound.setdefault(_memory(tensor), tensor)
            elif is_in_place(func):
                self._sound.pop(_memory(tensor), None)
        return result

    def _rearranged(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        zeros, self.has_rearranged = self._placeholders, True

        def lazy(tensor: Tensor) -> Tensor:
            return JoinableWeight.of(source) if (source := zeros.source_of(tensor)) else tensor

        args, kwargs = tree_map_only(Tensor, lazy, (args, kwargs))
        return tree_map_only(LazyWeight, lambda each: zeros.add(each.source), func(*args, **kwargs))

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, zeros = kwargs or {}, self._placeholders
        if not any(map(zeros.overlaps, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs) if self.may_read else self._without_placeholders(func, args, kwargs)
        name = getattr(func, "__name__", "")
        if name == "equal" and len(args) == 2:  # transformers ties two stored weights only if they are equal
            first, second = map(zeros.source_of, args)
            if first and second:
                return _equal(first, second)
        if self.may_read:
            self.misused |= is_in_place(func) or "out" in kwargs
            return zeros.call(func, args, kwargs)
        if name in HANDING_ON:
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) or zeros.source_of(result):
                return result
        if name in _REARRANGING and "out" not in kwargs:
            return self._rearranged(func, args, kwargs)
        self.misused = True
        return func(*args, **kwargs)


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.shape == second.shape and all(
        torch.equal(first.read((rows,)), second.read((rows,))) for rows in row_chunks(first.shape)
    )


def _runs_unchanged(model: torch.nn.Module) -> bool:
    """Whether a forward pass keeps nothing. RWKV rescales its weights on first use, and Baichuan 2 its head."""

    def contents() -> list[object]:
        return [each for value in attributes(model).values() for each in (value, *tensors_in(value))]

    if getattr(model, "main_input_name", "input_ids") != "input_ids" and not is_custom(type(model)):
        return True  # transformers' own speech models take no ids. Their first pass is left to the check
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
    zeros = Placeholders()
    state = {key: zeros.add(tensor) if tensor.is_large else tensor.load() for key, tensor in stored.items()}
    if not zeros:
        return None
    watch = _Watch(zeros, (tensor for tensor in state.values() if not zeros.overlaps(tensor)))
    with watch:
        try:
            model = load(state)
        except InputError:
            if watch.misused:  # the zeros may be the cause
                return None
            raise
        watch.may_read = True
        if watch.has_rearranged and is_custom(type(model)):  # its code may count on a view's staying one
            return None
        if watch.misused or not all(
            zeros.source_of(each) or watch.is_sound(each) for each in model.state_dict().values()
        ):
            return None
        if not _runs_unchanged(model):
            return None
    return None if watch.misused else Skeleton(model, zeros)
