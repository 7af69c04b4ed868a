"""Applies and undoes patches. They are global, so threads take turns between patched and stock libraries."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from exportkit.patching.catalog import PATCHES
from exportkit.patching.patch import Patch


class _Engine:
    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._wanted: dict[int, tuple[Patch, ...]] = {}  # by thread; empty for the stock libraries
        self._undo = ExitStack()
        self._done: set[tuple[int, int]] = set()

    @contextmanager
    def holding(self, patches: Sequence[Patch]) -> Iterator[None]:
        before = self._wanted.get(threading.get_ident())
        try:
            self._switch(tuple(patches))
            yield
        finally:
            self._switch(before)

    def _switch(self, patches: tuple[Patch, ...] | None) -> None:
        with self._turn:
            left = self._wanted.pop(threading.get_ident(), None)
            if not self._wanted and left != patches:
                self._done.clear()
                self._undo.close()
            self._turn.notify_all()
            if patches is None:
                return
            self._turn.wait_for(lambda: all(other == patches for other in self._wanted.values()))
            self._wanted[threading.get_ident()] = patches
            for edit in (edit for patch in patches if patch.applies for edit in patch.edits):
                # a nested block reaches modeling files that were imported since the outer one began
                for site in edit.sites():
                    if (id(edit), id(site)) not in self._done:
                        edit.apply(site, self._undo)
                        self._done.add((id(edit), id(site)))


holding = _Engine().holding


def patched() -> Any:
    """Make transformers traceable, inside a `with` block or a decorated function.

    Load the model first: modeling files that are imported inside the block stay as they are.
    """
    return holding(PATCHES)


def unpatched() -> AbstractContextManager[None]:
    """The stock libraries, even inside a `patched()` block. Waits for other threads to leave theirs."""
    return holding(())
