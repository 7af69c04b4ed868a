"""The tensors in a checkpoint's files, read a part at a time."""

from __future__ import annotations

import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from exportkit.errors import InputError, brief

Index = tuple[slice, ...]
_LARGE = 2**11  # elements; low, so that the smallest model takes the path of the largest
_CHUNK = 2**23


def row_chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of rows that are small enough to hold in memory."""
    step = max(1, _CHUNK // max(1, math.prod(shape[1:])))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


@dataclass(frozen=True)
class Header:
    """What a weight file says about a tensor."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it, or torch for a .bin file

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("I", "U", "int", "uint"))

    @property
    def is_narrow_float(self) -> bool:
        return self.dtype.startswith(("F8", "F6_", "F4", "float8", "float4"))


@dataclass(frozen=True)
class StoredTensor(Header, ABC):
    key: str

    @property
    def is_float(self) -> bool:
        return "F" in self.dtype

    @property
    def is_large(self) -> bool:
        return self.is_float and len(self.shape) > 1 and math.prod(self.shape) >= _LARGE

    @abstractmethod
    def part(self, index: Index) -> torch.Tensor:
        """In its own type, and perhaps a view of the mapped file. The index has a slice for each leading axis."""

    def read(self, index: Index) -> torch.Tensor:
        """A part, in fp32. The file is mapped only meanwhile, so its pages don't pile up in memory."""
        return self.part(index).to(torch.float32, copy=True) if index else self.load()

    def load(self) -> torch.Tensor:
        if not self.is_large:
            tensor = self.part(())
            return tensor.to(torch.float32 if self.is_float else tensor.dtype, copy=True)
        values = torch.empty(self.shape, dtype=torch.float32)
        for rows in row_chunks(self.shape):
            values[rows] = self.part((rows,))
        return values


@dataclass(frozen=True)
class InSafetensors(StoredTensor):
    file: Path
    name: str  # in the file

    def part(self, index: Index) -> torch.Tensor:
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)


def stored_tensors(files: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    part = file.get_slice(key)
                    tensors[key] = InSafetensors(tuple(part.get_shape()), part.get_dtype(), key, path, key)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is truncated or damaged ({brief(error)}). Download it again.") from error
    return tensors


def pickled_headers(files: list[Path]) -> dict[str, Header]:
    headers = {}
    for path in files:
        try:
            tensors = dict(torch.load(path, map_location="meta", weights_only=True))
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} is damaged or holds more than weights, and loading the rest could run code. "
                "Use a safetensors copy."
            ) from error
        except Exception as error:
            raise InputError(f"{path} is truncated or damaged ({brief(error)}). Download it again.") from error
        for key, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor):
                headers[key] = Header(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    return headers
