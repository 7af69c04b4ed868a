"""AWQ, as AutoAWQ and GPTQModel save it.

In version gemm, `qweight` is [inputs, outputs / 8], `qzeros` [groups, outputs / 8] and `scales` [groups, outputs]. A
word holds its four even outputs, and then its four odd ones. Version gemv has a row for each output, with its fields in
order, and pads its zero points and scales.
"""

from __future__ import annotations

import dataclasses

import torch

from exportkit.loading.schemes import tables
from exportkit.loading.schemes.gptq_family import GptqFamily
from exportkit.loading.schemes.matrices import Integers
from exportkit.loading.schemes.settings import FORMATS, Settings
from exportkit.loading.schemes.tensors import FLOATS, Tensors
from exportkit.loading.stored import FP32, StoredTensor

_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class Awq(GptqFamily):
    name = "AWQ"
    own_settings = ("version", "zero_point", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", *_OLD_NAMES)

    def __init__(self, settings: Settings) -> None:
        renamed = {new: settings.values[old] for old, new in _OLD_NAMES.items() if old in settings.values}
        super().__init__(dataclasses.replace(settings, values={**renamed, **settings.values}))

    def check(self, settings: Settings) -> None:
        super().check(settings)
        settings.choice("bits", [4], 4)
        settings.size("group_size", 128)
        if settings.values.get("backend") == "llm-awq":
            raise settings.refuse("backend")
        _version(settings)

    def read(self, tensors: Tensors) -> None:
        for path in tensors.stems(".qweight"):
            settings = self.settings_of(path)
            read = _gemm if _version(settings) == "gemm" else _gemv
            tensors.put_linear(path, read(path, settings.size("group_size", 128), tensors))
        for path in tensors.stems(".scales"):
            if len(tensors.unread[f"{path}.scales"].shape) == 1:
                raise self.settings.refusal(f"a scaled activation in {path}")


def _version(settings: Settings) -> str:
    found = {settings.choice(name, ("gemm", "gemv")) for name in ("version", *FORMATS) if settings.values.get(name)}
    if len(found) > 1:
        raise settings.refusal("a version and a format that differ")
    return found.pop() if found else "gemm"


def _interleaved(tensor: StoredTensor) -> tables.Table:
    def read(rows: slice, columns: slice) -> torch.Tensor:
        words, place = tables.covering(columns, 8)
        fields = tables.split(tensor.part((rows, words)), 4)
        return fields.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)[:, place]

    return tables.transposed(read)


def _gemm(path: str, size: int | None, tensors: Tensors) -> Integers:
    codes = tensors.take(f"{path}.qweight", ["I32"], (None, None))
    inputs, words = codes.shape
    block = min(size or inputs, inputs)
    blocks = tables.count(inputs, block)
    scales = tables.transposed(tables.stored(tensors.take(f"{path}.scales", FLOATS, (blocks, 8 * words))))
    zeros = _interleaved(tensors.take(f"{path}.qzeros", ["I32"], (blocks, words)))
    shape = (8 * words, inputs)
    return Integers(shape, FP32, f"{path}.weight", _interleaved(codes), scales, block, zeros, scheme=Awq.name, bits=4)


def _gemv(path: str, size: int | None, tensors: Tensors) -> Integers:
    stored = tensors.take(f"{path}.qweight", ["I32"], (None, None))
    outputs, inputs = stored.shape[0], 8 * stored.shape[1]
    block = min(size or inputs, inputs)
    multiple = max(1, 128 // block)
    words = tables.count(tables.count(inputs, block), 8 * multiple) * multiple
    scales = tensors.take(f"{path}.scales", FLOATS, (outputs, 8 * words))
    last = scales.part((slice(None), slice(tables.count(inputs, block) - 1, None))).any(0)
    if not last[0] or last[1:].any():  # the padding, of zeros, hides the number of groups from the shape
        raise tensors.damaged(f"{scales.key} is not for groups of {block}")
    zeros = tables.unpacked(tables.stored(tensors.take(f"{path}.qzeros", ["I32"], (outputs, words))), 4)
    codes, key = tables.unpacked(tables.stored(stored), 4), f"{path}.weight"
    return Integers((outputs, inputs), FP32, key, codes, tables.stored(scales), block, zeros, scheme=Awq.name, bits=4)
