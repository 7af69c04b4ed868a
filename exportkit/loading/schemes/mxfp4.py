"""MXFP4, as gpt-oss's experts are saved.

`NAME_blocks` is [experts, outputs, inputs / 32, 16], with two floats in each byte. `NAME_scales` holds a power of two
for each block. The plain NAME is [experts, inputs, outputs].
"""

from __future__ import annotations

import torch

from exportkit.loading.arranged import stacked, unstacked
from exportkit.loading.schemes import tables
from exportkit.loading.schemes.matrices import Scaled, Transposed
from exportkit.loading.schemes.scheme import Scheme
from exportkit.loading.schemes.settings import Settings
from exportkit.loading.schemes.tensors import Tensors
from exportkit.loading.stored import FP32, StoredTensor

_BLOCK, _BYTES = 32, 16


class Mxfp4(Scheme):
    name = "MXFP4"
    companions = r"[._](blocks|scales)$"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_any(*settings.unknown(["modules_to_not_convert", "dequantize"]))

    def read(self, tensors: Tensors) -> None:
        for key in tensors.stems("_blocks"):
            blocks = tensors.take(f"{key}_blocks", ["U8"], (None, None, None, _BYTES))
            scales = tensors.take(f"{key}_scales", ["U8", "F8_E8M0"], blocks.shape[:3])
            experts = zip(unstacked(blocks), unstacked(scales), strict=True)
            tensors.put(stacked([Transposed.of(_expert(key, *each)) for each in experts], 0))


def _expert(key: str, blocks: StoredTensor, scales: StoredTensor) -> Scaled:
    def data(rows: slice, columns: slice) -> torch.Tensor:
        needed, place = tables.covering(columns, _BYTES)
        return blocks.part((rows, needed)).flatten(1)[:, place]

    shape = (blocks.shape[0], blocks.shape[1] * _BLOCK)
    return Scaled(shape, FP32, key, tables.fp4(data), tables.shared(scales, 1), _BLOCK)
