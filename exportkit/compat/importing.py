"""Shorten the imports of torch and transformers, in a process of our own. What they come to stays the same."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any


def _from_first_mention(find: Callable[[str], list[str]], source: str) -> list[str]:
    """`find` splits all that it is given into lines, and reads none before `__all__`."""
    return find(source[source.rfind("\n", 0, max(source.find("__all__"), 0)) + 1 :])


def _scan_once(module: Any) -> None:
    """transformers reads every model's source for its `__all__`: twice, since the models outnumber its cache."""
    if find := getattr(module, "fetch__all__", None):
        module.fetch__all__ = functools.partial(_from_first_mention, find)
    if scan := getattr(module, "create_import_structure_from_path", None):
        module.create_import_structure_from_path = functools.cache(scan)


def _caller(stacklevel: int) -> str:
    frame = sys._getframe(stacklevel)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _read_no_source(module: Any) -> None:
    """To note the line that registers an operator, torch has `inspect` resolve the path of every imported module."""
    module.get_source = _caller


_CHANGES = {"transformers.utils.import_utils": _scan_once, "torch._library.utils": _read_no_source}


class _Loader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _CHANGES[self.name](module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _CHANGES else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def shorten_imports() -> None:
    """Call it before them."""
    sys.meta_path.insert(0, _Finder())
