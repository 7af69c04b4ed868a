"""Shorten the import of transformers, in a process of our own.

It reads the source of every model for its `__all__`, and does so twice, since its cache is smaller than the number of
models. The result stays the same here.
"""

from __future__ import annotations

import functools
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from typing import Any

_SCANNER = "transformers.utils.import_utils"


def _from_first_mention(find: Callable[[str], list[str]], source: str) -> list[str]:
    """`find` splits all that it is given into lines, and reads none before `__all__`."""
    return find(source[source.rfind("\n", 0, max(source.find("__all__"), 0)) + 1 :])


def _shorten(scanner: Any) -> None:
    if find := getattr(scanner, "fetch__all__", None):
        scanner.fetch__all__ = functools.partial(_from_first_mention, find)
    if scan := getattr(scanner, "create_import_structure_from_path", None):
        scanner.create_import_structure_from_path = functools.cache(scan)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _shorten(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _SCANNER else None
        if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def shorten_transformers_import() -> None:
    """Call it before that import."""
    sys.meta_path.insert(0, _Finder())
