"""The memory and the disk. Work that they can't hold is refused before it starts."""

from __future__ import annotations

import ctypes
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from exportkit.errors import InputError

CHECK_PEAK = 1.3  # of the model's fp32 size
STRETCH = 2**29  # bytes of quantized weights that the check of a large model has packed at a time
_LARGE_MODEL = 2e8  # parameters
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_BETWEEN_RELEASES = 2**25  # elements

_unreleased = 0


def size_text(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        available = min(available, int(_CONTAINER_LIMIT.read_text(encoding="ascii")))
    return available


def fits_comfortably(size: float) -> bool:
    """Whether weights of this many bytes can be held, with room to spare."""
    return 2 * size * CHECK_PEAK <= available_memory()


def is_large(parameters: int) -> bool:
    """Whether its check leaves the weights in their files. That is slower than holding them."""
    return parameters >= _LARGE_MODEL or not fits_comfortably(4 * parameters)


def require_memory_for_check(needed: float) -> None:
    if needed > (available := available_memory()):
        raise InputError(
            f"The check needs about {size_text(needed)} of memory besides the libraries, and {size_text(available)} "
            "is available. Export with --no-check, then run `exportkit check` on a larger machine."
        )


def require_disk(folder: Path, needed: float) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The export needs about {size_text(needed)} on disk, and {size_text(free)} is free there. "
            "Free some space, or choose another destination."
        )


def release_after(read: int) -> None:
    """Count this many elements as read, and release memory once many have been. New pages are slow."""
    global _unreleased
    if (_unreleased := _unreleased + read) >= _BETWEEN_RELEASES:
        _unreleased = 0
        release_freed_memory()


def release_freed_memory() -> None:
    """glibc keeps the freed chunks that lie between live activations, gigabytes in a large model, unless asked."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(ctypes.c_size_t(0))
