"""Keep caches, and other tensors that outlive a layer, in temporary files: memory then does not grow with depth."""

from __future__ import annotations

import mmap
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit.errors import InputError
from exportkit.system.mapped import mapped

Tensor = torch.Tensor
_LEAST = 2**14  # bytes
_FILE = 2**28  # bytes. A file goes when its last tensor does
_ALIGNMENT = 64
# The calls that make caches, and the copies that are kept for comparing.
_KEPT = ("cat", "clone", "to", "index_select", "__getitem__", "new_zeros", "pad")

_local = threading.local()


class Spill:
    """Temporary files that are filled one after the other."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._mapping: mmap.mmap | bytes = b""
        self._next = 0

    def _start_file(self, size: int) -> None:
        self.close()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it outlives this call)
        self._file.truncate(size)
        self._mapping, self._next = mapped(self._file, writable=True), 0

    def copy_of(self, tensor: Tensor) -> Tensor:
        try:
            if self._next + tensor.nbytes > len(self._mapping):
                self._start_file(max(_FILE, tensor.nbytes))
            assert self._file is not None
            self._file.seek(self._next)
            # not through the mapping, where a full disk would kill the process
            self._file.write(tensor.view(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"The check keeps its caches in {tempfile.gettempdir()}, and can't write there ({error.strerror}). "
                "Free some space, or set TMPDIR to another folder."
            ) from error
        copy = torch.frombuffer(self._mapping, dtype=tensor.dtype, count=tensor.numel(), offset=self._next)
        self._next += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return copy.view(tensor.shape)

    def close(self) -> None:
        """Its tensors stay."""
        if self._file:
            self._file.close()
        self._file, self._mapping = None, b""

    @contextmanager
    def taking(self) -> Iterator[None]:
        """Meanwhile, this thread's new caches go here."""
        with ExitStack() as stack:
            stack.callback(setattr, _local, "spill", getattr(_local, "spill", None))
            _local.spill = self
            stack.enter_context(_Spilling())
            yield


@contextmanager
def spilling() -> Iterator[None]:
    with closing(Spill()) as spill, spill.taking():
        yield


def spilled(tensor: Tensor) -> Tensor:
    """What to use in place of a new tensor: itself, unless this thread spills and it is large."""
    spill: Spill | None = getattr(_local, "spill", None)
    if spill is None or type(tensor) is not Tensor or tensor.nbytes < _LEAST or tensor.requires_grad:
        return tensor
    return spill.copy_of(tensor) if tensor.is_contiguous() else tensor


class _Spilling(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name not in _KEPT or type(result) is not Tensor or "out" in (kwargs or ()) or not args:
            return result
        return spilled(result) if name == "cat" or _is_copy(result, args[0]) else result


def _is_copy(result: Tensor, given: object) -> bool:
    return type(given) is Tensor and result.untyped_storage().data_ptr() != given.untyped_storage().data_ptr()
