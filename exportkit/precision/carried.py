"""A quantized checkpoint's matrix in the form that a kernel takes, with every value unchanged.

Codes may get a wider field, and a scale may be repeated over shorter blocks. Nothing is rounded.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from exportkit.contract.options import GraphOptions
from exportkit.loading.codes import Coded, Codes, Coding, Levels
from exportkit.loading.stored import row_chunks
from exportkit.precision.blocks import BLOCK, Blocks, packed
from exportkit.targets import Kernel

_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128


class NotCarried(Exception):
    """Its message completes "because ..."."""


@dataclass(frozen=True)
class Form:
    """How a kernel is told to read codes. Matrices of one form can be packed into one product."""

    bits: int
    block: int
    scheme: str | None = None  # of the checkpoint that they are carried over from
    levels: Levels = "integer"
    order: bytes | None = None  # int32: the input for each place in a row of codes


@dataclass(frozen=True)
class Carried:
    form: Form
    parts: Sequence[Coded]  # one below the other
    has_zeros: bool  # other than the middle code, which the kernel assumes
    fits_half: bool  # fp16 holds each scale exactly

    def blocks(self) -> Iterator[Blocks]:
        form, width, group = self.form, self.parts[0].shape[1], self.parts[0].coding.block
        groups = torch.arange(0, width, form.block) // group  # of each block
        for codes, scales, zeros in _chunks(self.parts):
            codes = functional.pad(codes, (0, -width % form.block)).unflatten(1, (-1, form.block))
            if zeros is None:  # MatMulBnb4 has the first of two codes in the high bits
                yield Blocks(codes[..., ::2] << 4 | codes[..., 1::2], scales[:, groups], None)
            else:
                yield Blocks(packed(codes, form.bits), scales[:, groups], packed(zeros[:, groups], form.bits))


def _chunks(parts: Sequence[Coded]) -> Iterator[Codes]:
    return (part.codes(rows) for part in parts for rows in row_chunks(part.shape))


def _block(coding: Coding, width: int) -> int:
    """A power of two that no group ends inside."""
    block = math.gcd(min(coding.block, width), _LONGEST_BLOCK)
    if coding.block >= width and coding.levels == "integer":  # MatMulNBits lets the last block be shorter
        return max(block, BLOCK)
    if block < _SHORTEST_BLOCK:
        raise NotCarried(f"no kernel takes groups of {coding.block}")
    return block


def _fields(options: GraphOptions) -> list[int]:
    """The bits that a code may be given. With exact activations, 2 take over ten times as long as 4."""
    return [2, 4, 8] if options.quantize and options.runs_on.has_two_bits else [4, 8]


def carry(parts: Sequence[Coded], options: GraphOptions) -> Carried:
    """Raises NotCarried."""
    coding = parts[0].coding
    if any(part.coding != coding for part in parts[1:]):
        raise NotCarried("the model joins matrices whose bits, groups or orders differ")
    block = _block(coding, parts[0].shape[1])
    order = None if coding.order is None else np.array(coding.order, np.int32).tobytes()
    if coding.levels != "integer":
        if not options.runs_on.has(Kernel.LEVELS_PRODUCT):
            raise NotCarried(f"the {options.target} target has no kernel for {coding.levels} codes")
        return Carried(Form(coding.bits, block, coding.scheme, coding.levels, order), parts, False, False)
    zeros, fits_half = set(), True
    for chunk in _chunks(parts):
        assert chunk.zeros is not None
        zeros |= {int(chunk.zeros.min()), int(chunk.zeros.max())}
        fits_half &= torch.equal(chunk.scales.half().float(), chunk.scales)
    bits = next((bits for bits in _fields(options) if bits >= coding.bits and max(zeros) < 2**bits), None)
    if bits is None or min(zeros) < 0:
        raise NotCarried("a zero point does not fit in 8 bits")
    return Carried(Form(bits, block, coding.scheme, "integer", order), parts, zeros != {2 ** (bits - 1)}, fits_half)
