"""A checkpoint's tensors while a scheme reads them. Each is taken once, with its type and shape checked."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import torch

from exportkit.errors import InputError
from exportkit.loading.schemes.matrices import Transposed
from exportkit.loading.stored import StoredTensor, leaf

FLOATS = ("F32", "BF16", "F16")
FP8 = ("F8_E4M3", "F8_E5M2")
_RUN_TIME_SCALES = {
    "activations": re.compile(r"((input|output|act|activation)(_global)?_(scale|zero_point)|\w+_activation_scale)"),
    "KV cache": re.compile(r"(q|k|v|kv|prob)_(scale|zero_point)"),
}


def _endings(path: str) -> list[str]:
    """The longest first."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


class Tensors:
    def __init__(self, name: str, scheme: str, stored: Mapping[str, StoredTensor], outline: torch.nn.Module) -> None:
        self._name, self._scheme = name, scheme
        self.unread = dict(stored)
        self.matrices: dict[str, StoredTensor] = {}
        self._own_leaves = set(map(leaf, outline.state_dict()))
        modules = dict(outline.named_modules(remove_duplicate=False))
        self._modules = {ending: module for path, module in modules.items() for ending in _endings(path)} | modules

    def damaged(self, problem: str, way_out: str = "Download it again, or correct its settings.") -> InputError:
        return InputError(f"{self._name} is quantized with {self._scheme}, but {problem}. {way_out}")

    def stems(self, ending: str) -> list[str]:
        return [key.removesuffix(ending) for key in self.unread if key.endswith(ending)]

    def take(self, key: str, dtypes: Collection[str], *shapes: tuple[int | None, ...]) -> StoredTensor:
        """It must have one of the shapes, if any is given. None is any size."""
        if key not in self.unread:
            raise self.damaged(f"{key} is missing")
        tensor = self.unread.pop(key)
        if tensor.dtype not in dtypes:
            raise self.damaged(f"{key} is stored as {tensor.dtype}, not as {' or '.join(dtypes)}")
        if 0 in tensor.shape or (shapes and not any(_fits(tensor.shape, shape) for shape in shapes)):
            wanted = ", ".join(str(size or "any") for size in (shapes[0] if shapes else [None]))
            raise self.damaged(f"{key} has the shape {list(tensor.shape)}, where its settings call for [{wanted}]")
        return tensor

    def put(self, matrix: StoredTensor) -> None:
        if matrix.key in self.unread:
            raise self.damaged(f"it holds {matrix.key} as well as its codes")
        self.matrices[matrix.key] = matrix

    def module(self, path: str) -> torch.nn.Module | None:
        """The model's module whose path ends most like this one. Loading may add a prefix, or rename one."""
        return next((self._modules[ending] for ending in _endings(path) if ending in self._modules), None)

    def put_linear(self, path: str, matrix: StoredTensor) -> None:
        """For codes that are [outputs, inputs] even where the plain layer, GPT-2's Conv1D, holds the transpose."""
        self.put(Transposed.of(matrix) if type(self.module(path)).__name__ == "Conv1D" else matrix)

    def drop_run_time_scales(self) -> set[str]:
        """Returns what they would have rounded."""
        rounded = set()
        for key in [key for key in self.unread if leaf(key) not in self._own_leaves]:
            for what, pattern in _RUN_TIME_SCALES.items():
                if pattern.fullmatch(leaf(key)):
                    del self.unread[key]
                    rounded.add(what)
        return rounded

    def refuse_unread(self, companions: str) -> None:
        for key, tensor in self.unread.items():
            if tensor.is_narrow_float:
                raise self.damaged(f"{key} is stored as {tensor.dtype}, and has no scales that exportkit can read")
            if re.search(companions, key) and leaf(key) not in self._own_leaves:
                raise self.damaged(f"{key} belongs to no matrix that exportkit can read")


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(each in (None, size) for size, each in zip(shape, wanted, strict=True))
