"""Applies and undoes patches. They are global, so threads take turns between patched and stock libraries.

A thread that is inside exportkit or one of torch's exporters finishes by itself, so others wait for it however long it
takes. A thread that is anywhere else in a `patched()` block may be waiting for the very thread that waits for it. That
can't be seen from here, so such time is limited, and then the waiting thread raises.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from exportkit.errors import ExportError, InputError
from exportkit.patching import legacy
from exportkit.patching.catalog import PATCHES
from exportkit.patching.patch import Patch

_PATIENCE, _TICK = 20.0, 0.1  # seconds
_EXPORTERS = ("exportkit.", "torch.export.", "torch.onnx.")


def _is_exporting(thread: int) -> bool:
    innermost = sys._current_frames().get(thread)
    frames = traceback.walk_stack(innermost) if innermost else ()
    return any(f"{frame.f_globals.get('__name__')}.".startswith(_EXPORTERS) for frame, _ in frames)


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

    def holds(self, patches: Sequence[Patch]) -> bool:
        return self._wanted.get(threading.get_ident()) == tuple(patches)

    def _switch(self, patches: tuple[Patch, ...] | None) -> None:
        with self._turn:
            left = self._wanted.pop(threading.get_ident(), None)
            if not self._wanted and left != patches:
                self._done.clear()
                self._undo.close()
            self._turn.notify_all()
            if patches is None:
                return
            self._wait_for_turn(patches)
            self._wanted[threading.get_ident()] = patches
            for edit in (edit for patch in patches if patch.applies for edit in patch.edits):
                # a nested block reaches modeling files that were imported since the outer one began
                for site in edit.sites():
                    if (id(edit), id(site)) not in self._done:
                        edit.apply(site, self._undo)
                        self._done.add((id(edit), id(site)))

    def _wait_for_turn(self, patches: tuple[Patch, ...]) -> None:
        stalled = 0.0
        while others := [thread for thread, wanted in self._wanted.items() if wanted != patches]:
            if stalled > _PATIENCE:
                raise ExportError(
                    f"Another thread has stayed inside `exportkit.patched()` for {_PATIENCE:.0f} s, and this one needs "
                    "the stock libraries. Leave that block first, or export from the thread that entered it."
                )
            if not self._turn.wait(_TICK) and not all(map(_is_exporting, others)):
                stalled += _TICK


_engine = _Engine()
holding = _engine.holding


def patched() -> Any:
    """Make transformers traceable, inside a `with` block or a decorated function.

    Load the model first: modeling files that are imported inside the block stay as they are.
    """
    return holding(PATCHES)


@torch.compiler.assume_constant_result
def _is_patched() -> bool:
    return _engine.holds(PATCHES)


def patched_for_tracing() -> AbstractContextManager[None]:
    """`patched()` for code that Dynamo may trace. Dynamo can't apply patches, so there the caller must have."""
    if torch.compiler.is_dynamo_compiling():
        if _is_patched():
            return nullcontext()
        if torch.compiler.is_exporting():
            raise InputError("With strict=True, call torch.export.export inside `with exportkit.patched():`.")
    return patched()


def unpatched() -> AbstractContextManager[None]:
    """The stock libraries, even inside a `patched()` block. Waits for other threads to leave theirs."""
    return holding(())


def restored() -> AbstractContextManager[None]:
    """The stock libraries, and what code that was written for transformers 4 misses in them."""
    return holding(legacy.RUNNING)


def for_loading() -> AbstractContextManager[None]:
    """The same, and what such code needs to be built and loaded."""
    return holding((*legacy.RUNNING, *legacy.LOADING))
