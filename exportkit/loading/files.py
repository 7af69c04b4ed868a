"""The tensors in a checkpoint's files: safetensors, or what `torch.save` wrote."""

from __future__ import annotations

import math
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from exportkit.errors import InputError, brief
from exportkit.loading.stored import Header, Index, StoredTensor

_MOST_MAPPED = 2**25  # elements
_SPELLINGS = (("bfloat", "BF"), ("float", "F"), ("uint", "U"), ("int", "I"))


def _is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors"


class _Files:
    """Opening a file parses all its headers, so it stays open for many reads. But the pages that are read count as our
    memory for as long as it is mapped, so all are closed now and then."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._mapped = 0

    def part(self, path: Path, name: str, index: Index, span: int) -> torch.Tensor:
        """`span` counts the elements from the part's first to its last."""
        if self._mapped > _MOST_MAPPED:
            self._open, self._mapped = {}, 0
        self._mapped += span
        file: Any = self._open.get(path)
        if file is None:
            file = self._open[path] = safe_open(path, "pt") if _is_safetensors(path) else _unpickled(path, mmap=True)
        if not _is_safetensors(path):
            return file[name].detach()[index]
        return file.get_slice(name)[index] if index else file.get_tensor(name)


@dataclass(frozen=True)
class InFile(StoredTensor):
    file: Path
    name: str  # in the file
    files: _Files

    def part(self, index: Index) -> torch.Tensor:
        rows = len(range(self.shape[0])[index[0]]) if index else math.prod(self.shape[:1])
        return self.files.part(self.file, self.name, index, rows * math.prod(self.shape[1:]))


def _unpickled(path: Path, *, mmap: bool) -> dict[str, torch.Tensor]:
    """Mapped, or else without their values."""
    try:
        contents = dict(torch.load(path, map_location="cpu" if mmap else "meta", weights_only=True, mmap=mmap))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged or holds more than weights, and loading the rest could run code. "
            "Use a safetensors copy."
        ) from error
    except Exception as error:
        raise InputError(f"{path} is truncated or damaged ({brief(error)}). Download it again.") from error
    tensors = {str(key): tensor for key, tensor in contents.items() if isinstance(tensor, torch.Tensor)}
    for key, tensor in tensors.items():
        if tensor.layout != torch.strided or (mmap and tensor.is_meta):
            raise InputError(
                f"{path} holds no plain values for {key}, as when a model is saved while it is offloaded. Save it "
                "again, with all its weights loaded and dense."
            )
    return tensors


def _spelt(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.").removesuffix("fn")
    for theirs, ours in _SPELLINGS:
        name = name.replace(theirs, ours)
    return name.upper()


def _headers(path: Path) -> dict[str, Header]:
    if not _is_safetensors(path):
        tensors = _unpickled(path, mmap=can_be_mapped(path))
        return {key: Header(tuple(tensor.shape), _spelt(tensor.dtype)) for key, tensor in tensors.items()}
    try:
        with safe_open(path, "pt") as file:
            parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            return {key: Header(tuple(part.get_shape()), part.get_dtype()) for key, part in parts.items()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is truncated or damaged ({brief(error)}). Download it again.") from error


def can_be_mapped(path: Path) -> bool:
    """The format of torch before 1.6 can only be read whole."""
    return _is_safetensors(path) or zipfile.is_zipfile(path)


def stored_tensors(paths: list[Path]) -> dict[str, StoredTensor]:
    """Their values can be read only from files that can be mapped."""
    files = _Files()
    return {
        key: InFile(header.shape, header.dtype, key, path, key, files)
        for path in paths
        for key, header in _headers(path).items()
    }
