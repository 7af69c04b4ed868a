"""A patch as data: what it replaces, with what, when, and why."""

from __future__ import annotations

import fnmatch
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from exportkit.compat.transformers import versions
from exportkit.errors import ExportError

MODELS = "<models>"  # in a target: every modeling file imported so far, custom code included
_MODELING_PACKAGES = ("transformers.models.", "transformers_modules.")


class Edit(Protocol):
    def sites(self) -> Iterator[object]:
        """The objects to change."""

    def apply(self, site: object, undo: ExitStack) -> None:
        """Arm the undo, then change one site."""


@dataclass(frozen=True, eq=False)
class Replace:
    """Set the attribute `module:Class.name` or `module:name` to `make(original)`.

    A class name may hold wildcards after MODELS. With `new`, the attribute need not exist, and `make` gets None.
    """

    target: str
    make: Callable[[Any], object]
    new: bool = False

    def sites(self) -> Iterator[object]:
        module, _, path = self.target.partition(":")
        owner, _, name = path.rpartition(".")
        if module == MODELS:
            yield from (site for site in _modeling_sites(owner) if name in vars(site))
            return
        try:
            site = importlib.import_module(module)
            site = getattr(site, owner) if owner else site
            if not self.new:
                getattr(site, name)
        except (ImportError, AttributeError) as error:
            installed = versions()
            raise ExportError(
                f"exportkit patches {self.target}, which transformers {installed['transformers']} with torch "
                f"{installed['torch']} does not have. Upgrade exportkit, or install a version from its constraints.txt."
            ) from error
        yield site

    def apply(self, site: object, undo: ExitStack) -> None:
        name = self.target.replace(":", ".").rpartition(".")[2]
        # vars() keeps a staticmethod what it is, and tells an inherited attribute from the owner's own
        if name in vars(site):
            undo.callback(setattr, site, name, vars(site)[name])
        else:
            undo.callback(lambda: delattr(site, name) if name in vars(site) else None)
        setattr(site, name, self.make(getattr(site, name, None)))


@dataclass(frozen=True, eq=False)
class Register:
    """A change that is no attribute: `change(site, undo)` arms its own undo."""

    targets: tuple[type, ...]
    change: Callable[[Any, ExitStack], None]

    def sites(self) -> Iterator[object]:
        return iter(self.targets)

    def apply(self, site: object, undo: ExitStack) -> None:
        self.change(site, undo)


@dataclass(frozen=True)
class Patch:
    name: str
    reason: str
    edits: tuple[Edit, ...]
    applies: bool = True
    otherwise: str = ""  # why it is skipped where it does not apply


def to(value: object) -> Callable[[Any], object]:
    """A replacement that has no use for the original."""
    return lambda _: value


def _modeling_sites(class_pattern: str) -> Iterator[object]:
    for name in [name for name in list(sys.modules) if name.startswith(_MODELING_PACKAGES)]:
        module = sys.modules.get(name)
        if module is None or not (".modeling_" in name or name.startswith("transformers_modules.")):
            continue
        if not class_pattern:
            yield module
        for class_name in fnmatch.filter(list(vars(module)), class_pattern):
            if isinstance(vars(module)[class_name], type):
                yield vars(module)[class_name]
