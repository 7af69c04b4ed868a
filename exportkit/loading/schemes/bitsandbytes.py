"""bitsandbytes' 4 bits: nf4 and fp4.

`weight` holds the flattened matrix, two codes in each byte and the first in its high half, under any `quant_storage`
type. Each `blocksize` codes share an `absmax`. With double quantization those are 8-bit codes themselves. The shape and
the sizes are JSON, in a tensor of bytes.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

import torch

from exportkit.loading.codes import Codes, Coding, Levels
from exportkit.loading.schemes import tables
from exportkit.loading.schemes.matrices import Scaled
from exportkit.loading.schemes.scheme import Scheme
from exportkit.loading.schemes.settings import Settings
from exportkit.loading.schemes.tensors import Tensors
from exportkit.loading.stored import FP32, StoredTensor

_FP4 = (0, 0.0625, 8, 12, 4, 6, 2, 3)
LEVELS: dict[Levels, tuple[float, ...]] = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": tuple(sign * each / 12 for sign in (1, -1) for each in _FP4),
}
_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}
_HARMLESS = (
    *("load_in_4bit", "_load_in_4bit", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
    *("llm_int8_skip_modules", "llm_int8_threshold", "bnb_4bit_compute_dtype"),
    *("bnb_4bit_quant_storage", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"),  # each matrix says these itself
)


@dataclass(frozen=True, kw_only=True)
class Leveled(Scaled):
    """A `Coded` matrix."""

    levels: Levels
    places: tables.Table  # in the levels

    @property
    def coding(self) -> Coding:
        return Coding(BitsAndBytes.name, self.levels, 4, self.block)

    def codes(self, rows: slice) -> Codes:
        rows, inputs = slice(*rows.indices(self.shape[0])[:2]), self.shape[1]
        codes, scales = self.places(rows, slice(0, inputs)), self.scales(rows, slice(0, inputs // self.block))
        return Codes(codes.contiguous(), scales, None)


class BitsAndBytes(Scheme):
    name = "bitsandbytes"
    companions = r"(absmax|quant_map|\.quant_state\..*|\.SCB|\.weight_format)$"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_any("load_in_8bit", *settings.unknown(_HARMLESS))

    def read(self, tensors: Tensors) -> None:
        for levels in LEVELS:
            for key in tensors.stems(f".quant_state.bitsandbytes__{levels}"):
                tensors.put_linear(key.rpartition(".")[0], _matrix(key, levels, tensors))


def _state(key: str, levels: Levels, tensors: Tensors) -> dict[str, Any]:
    stored = tensors.take(f"{key}.quant_state.bitsandbytes__{levels}", ["U8"], (None,))
    try:
        state = json.loads(stored.part(()).numpy().tobytes())
        (outputs, inputs), is_nested = state["shape"], f"{key}.nested_absmax" in tensors.unread
        sizes = (outputs, inputs, state["blocksize"], state["nested_blocksize"] if is_nested else 1)
        is_valid = all(type(each) is int and each > 0 for each in sizes) and state["quant_type"] == levels
        is_valid = is_valid and inputs % 2 == 0 and (not is_nested or math.isfinite(state["nested_offset"]))
    except (ValueError, KeyError, TypeError):
        is_valid = False
    if not is_valid:
        raise tensors.damaged(f"{stored.key} describes no matrix of {levels} codes with an even number of inputs")
    return state


def _matrix(key: str, levels: Levels, tensors: Tensors) -> Leveled:
    state = _state(key, levels, tensors)
    outputs, inputs = state["shape"]
    stored = tensors.take(key, _STORAGE_BYTES, (None, 1))
    if (size := stored.shape[0] * _STORAGE_BYTES[stored.dtype]) != outputs * inputs // 2:
        raise tensors.damaged(f"{key} has {size:,} bytes, for a matrix of the shape {state['shape']}")
    saved_levels = tensors.take(f"{key}.quant_map", ["F32"], (16,))
    if not torch.allclose(saved_levels.part(()), torch.tensor(LEVELS[levels], dtype=torch.float32)):
        raise tensors.damaged(f"{saved_levels.key} does not hold the levels of {levels}")
    places = _places(stored, inputs)
    block = math.gcd(state["blocksize"], inputs)  # bitsandbytes' own blocks run on from one row into the next
    numbers, scales = tables.looked_up(places, LEVELS[levels]), _scales(key, state, block, tensors)
    return Leveled((outputs, inputs), FP32, key, numbers, scales, block, levels=levels, places=places)


def _places(stored: StoredTensor, inputs: int) -> tables.Table:
    def data(rows: slice, columns: slice) -> torch.Tensor:
        span = slice(rows.start * inputs // 2, rows.stop * inputs // 2)
        items, place = tables.covering(span, _STORAGE_BYTES[stored.dtype])
        pairs = stored.part((items,)).flatten().view(torch.uint8)[place].view(-1, inputs // 2)[:, columns]
        return pairs << 4 | pairs >> 4

    return tables.unpacked(data, 4, word_bits=8)


def _scales(key: str, state: dict[str, Any], block: int, tensors: Tensors) -> tables.Table:
    (outputs, inputs), size = state["shape"], state["blocksize"]
    count, is_nested = tables.count(outputs * inputs, size), f"{key}.nested_absmax" in tensors.unread
    absmax = tensors.take(f"{key}.absmax", ["U8" if is_nested else "F32"], (count,))
    if is_nested:
        outer = tensors.take(f"{key}.nested_absmax", ["F32"], (tables.count(count, state["nested_blocksize"]),))
        levels = tensors.take(f"{key}.nested_quant_map", ["F32"], (256,))

    def read(rows: slice, blocks: slice) -> torch.Tensor:
        starts = torch.arange(rows.start, rows.stop)[:, None] * inputs + torch.arange(blocks.start, blocks.stop) * block
        places = starts // size
        first = int(places[0, 0])
        values = absmax.part((slice(first, int(places[-1, -1]) + 1),))[places - first]
        if not is_nested:
            return values
        values = levels.part(())[values.long()] * outer.part(())[places // state["nested_blocksize"]]
        return values + state["nested_offset"]

    return read
