"""Import code that asks transformers for names that it no longer has.

Most such names serve a part that an export never runs, such as pruning heads or a search of its own. A name is supplied
only once the import has failed on it, so code that has a fallback of its own takes that. It gets the thing itself if
that has only moved or is simple, and otherwise a class that raises as soon as it is used.
"""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import NoReturn, TypeVar

import transformers

from exportkit.compat.legacy import HOMES, REMOVED_NAMES
from exportkit.patching.patch import Replace, to

Result = TypeVar("Result")


class _Removed(type):
    def _refuse(cls, *_: object, **__: object) -> NoReturn:
        raise ImportError(f"transformers {transformers.__version__} has no {cls.__name__}")

    __call__ = __bool__ = __iter__ = __getitem__ = _refuse


def _in_place_of(name: str) -> object:
    if name in REMOVED_NAMES:
        return REMOVED_NAMES[name]
    for home in HOMES:
        with suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(f"transformers{home}"), name)
    return (lambda: False) if re.fullmatch(r"is_\w+_available", name) else _Removed(name, (), {})


def _supply(error: ImportError, undo: ExitStack) -> bool:
    """Whether the error was about something of transformers' that can be supplied, and now is."""
    module = error.name or ""
    if module.partition(".")[0] != "transformers":
        return False
    if module not in sys.modules:
        undo.callback(sys.modules.pop, module, None)
        sys.modules[module] = module_from_spec(ModuleSpec(module, None, is_package=True))
        return True
    wanted = re.match(r"cannot import name '(\w+)'", str(error))
    if wanted is None or wanted[1] in vars(sys.modules[module]):
        return False
    Replace(f"{module}:{wanted[1]}", to(_in_place_of(wanted[1])), new=True).apply(sys.modules[module], undo)
    return True


def with_removed_names(load: Callable[[], Result]) -> Result:
    """Call `load` until its imports succeed. Afterwards transformers is as it was."""
    with ExitStack() as undo:
        while True:
            try:
                return load()
            except ImportError as error:
                if not _supply(error, undo):
                    raise
