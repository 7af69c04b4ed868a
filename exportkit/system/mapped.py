"""Map files whose pages leave the process again soon after they are used.

The system keeps such pages in its cache, and takes them back when it needs the room. But for as long as they are mapped
they count as ours, and a job's memory limit may go by that count. So a thread unmaps them whenever the process has
grown. That changes no byte: every mapping here is a shared one, and the next use brings a page back.
"""

from __future__ import annotations

import mmap
import threading
import time
import weakref
from typing import IO

import psutil

from exportkit.system.resources import release_freed_memory

_GLANCE = 0.005  # seconds
_LEAST_GROWTH, _MOST_GROWTH = 2**26, 2**29  # bytes
_SHARE = 64  # of all that is mapped may stay too, since unmapping takes longer the more there is

_lock = threading.Lock()
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_watcher: threading.Thread | None = None


def _release(growth: int) -> bool:
    """False if that is not yet worth it."""
    if growth < _LEAST_GROWTH:
        return False
    with _lock:
        mappings = list(_mappings)
    if growth < min(sum(map(len, mappings)) // _SHARE, _MOST_GROWTH):
        return False
    for mapping in mappings:
        mapping.madvise(mmap.MADV_DONTNEED)
    return True


def _has_work() -> bool:
    global _watcher
    with _lock:
        _watcher = _watcher if _mappings else None
        return _watcher is not None


def _watch() -> None:
    process = psutil.Process()
    lowest = trimmed = process.memory_info().rss
    while _has_work():
        time.sleep(_GLANCE)
        size = process.memory_info().rss
        if _release(size - lowest):
            lowest = size = process.memory_info().rss
        if lowest - trimmed > _LEAST_GROWTH:  # what is left is the heap's
            release_freed_memory()
            trimmed = size = process.memory_info().rss
        lowest, trimmed = min(lowest, size), min(trimmed, size)


def mapped(file: IO[bytes], *, writable: bool = False) -> mmap.mmap:
    """The whole file, for as long as the result or a view of it lives."""
    global _watcher
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_DONTNEED"):
        with _lock:
            _mappings.add(mapping)
            if _watcher is None or not _watcher.is_alive():
                _watcher = threading.Thread(target=_watch, daemon=True)
                _watcher.start()
    return mapping
