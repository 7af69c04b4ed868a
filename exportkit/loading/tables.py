"""Tables that a model's own modules build on first use and then grow, such as RoPE's sines and cosines.

A graph has no memory but its cache, so it has to compute such a table in each call. It does if it is traced from the
module as that was before its first use. So what a call leaves on a module is taken back, if a longer call changes it
again. What stays the same at every length is kept, and becomes a constant.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from exportkit.compat.torch import own_buffers, tree_leaves, unsaved_buffers
from exportkit.compat.transformers import LIBRARIES
from exportkit.loading.computed import constructed, plain_attributes, tensors_in

Module = torch.nn.Module
Run = Callable[[int], Any]  # a forward pass on this many tokens

_LONGEST = 4096  # no pass is made to outgrow a longer table. It stays as it is, and its length becomes a guard
_COMPARED = 16  # tokens


def own_modules(model: Module) -> list[Module]:
    return [module for module in model.modules() if type(module).__module__.partition(".")[0] not in LIBRARIES]


@dataclass(frozen=True)
class _Snapshot:
    """A module's buffers and plain attributes."""

    module: Module
    plain: dict[str, object]
    contents: dict[str, Any]  # of the lists and dicts among those
    buffers: dict[str, torch.Tensor | None]
    unsaved: frozenset[str]

    @classmethod
    def of(cls, module: Module) -> _Snapshot:
        buffers, unsaved = dict(own_buffers(module)), frozenset(unsaved_buffers(module))
        plain = plain_attributes(module)
        contents = {name: copy.copy(each) for name, each in plain.items() if type(each) in (list, dict)}
        return cls(module, plain, contents, buffers, unsaved)

    @property
    def attributes(self) -> dict[str, object]:
        return {**self.plain, **self.contents, **self.buffers}

    def new_tensors(self) -> list[torch.Tensor]:
        """Those that the module holds now, and did not then."""
        then = {id(tensor) for each in self.attributes.values() for tensor in tensors_in(each)}
        now = (tensor for each in _Snapshot.of(self.module).attributes.values() for tensor in tensors_in(each))
        return [tensor for tensor in now if id(tensor) not in then]

    def restore(self) -> None:
        for name in plain_attributes(self.module):
            del vars(self.module)[name]
        vars(self.module).update(self.plain)
        for name, contents in self.contents.items():
            container = vars(self.module)[name]
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
        own_buffers(self.module).clear()
        for name, buffer in self.buffers.items():
            self.module.register_buffer(name, buffer, persistent=name not in self.unsaved)


@contextmanager
def forgetting(modules: Iterable[Module]) -> Iterator[None]:
    """Afterwards, these modules hold what they held before."""
    snapshots = [_Snapshot.of(module) for module in modules]
    try:
        yield
    finally:
        for each in snapshots:
            each.restore()


def _outgrown(modules: list[Module], tables: list[torch.Tensor], run: Run) -> list[_Snapshot]:
    """The modules that replace a tensor in a pass longer than these tables, each as it was before that pass."""
    lengths = [length for table in tables if (length := max(table.shape, default=1)) < _LONGEST]
    if not lengths:
        return []
    snapshots = [_Snapshot.of(module) for module in modules]
    with suppress(Exception):  # the model takes no such length, so its tables don't grow to it
        run(max(lengths) + 1)
    return [each for each in snapshots if each.new_tensors()]


@contextmanager
def without_growing_tables(model: Module, run: Run) -> Iterator[list[Module]]:
    """Around a model's first passes. Afterwards the list has the modules whose tables grow, and those are as before."""
    first = {module: _Snapshot.of(module) for module in own_modules(model)}
    growing: list[Module] = []
    yield growing
    built = [tensor for each in first.values() for tensor in each.new_tensors()]
    growing += [each.module for each in _outgrown(list(first), built, run)]
    for module in growing:
        first[module].restore()


def _is_same(first: object, second: object) -> bool:
    leaves = tree_leaves(first), tree_leaves(second)
    return len(leaves[0]) == len(leaves[1]) and all(map(operator.is_, *leaves))


def _answers_as(snapshots: list[_Snapshot], run: Run) -> bool:
    """Whether the model gives the logits that it gave with its modules as in these. They are left as they are."""
    modules = [each.module for each in snapshots]
    with forgetting(modules):
        now = run(_COMPARED)
    with forgetting(modules):
        for each in snapshots:
            each.restore()
        return torch.allclose(run(_COMPARED), now, rtol=1e-5, atol=1e-5)


def shrink_grown_tables(model: Module, run: Run) -> None:
    """For a copy of a model that its owner has used: what growing changes goes back to what `__init__` gave it.

    Unless that changes the logits, which `run` gives: the table is then more than the first one made longer.
    """
    own = set(own_modules(model))
    held = {path: _Snapshot.of(module) for path, module in model.named_modules() if module in own}
    tensors = {(path, name): tensors_in(each) for path in held for name, each in held[path].attributes.items()}
    if not any(tensors.values()):
        return
    try:
        fresh = constructed(model)
    except Exception:  # its `__init__` takes more than a config
        return

    def shapes(value: object) -> list[torch.Size]:
        return [tensor.shape for tensor in tensors_in(value)]

    grown = [tensor for key, each in tensors.items() if shapes(each) != shapes(fresh.get(key)) for tensor in each]
    outgrown = {each.module for each in _outgrown(list(own), grown, run)}
    for path, before in held.items():
        after = _Snapshot.of(before.module).attributes
        before.restore()
        for name in after if before.module in outgrown else ():
            if _is_same(after[name], before.attributes.get(name)):
                continue
            if (path, name) in fresh:
                setattr(before.module, name, fresh[path, name])
            elif hasattr(before.module, name):
                delattr(before.module, name)
    if outgrown and not _answers_as(list(held.values()), run):
        for each in held.values():
            each.restore()
