"""Codes, scales and zero points as tables with a row for each output, however they are laid out in the file."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from exportkit.loading.stored import StoredTensor

Table = Callable[[slice, slice], torch.Tensor]  # both slices have a start and a later stop, and no step
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the highest of the 4 bits is the sign


def count(size: int, block: int) -> int:
    """How many blocks it takes, the last of which may be short."""
    return -(-size // block)


def covering(span: slice, block: int) -> tuple[slice, slice]:
    """The blocks that a span touches, and its place in them."""
    first = span.start // block
    return slice(first, count(span.stop, block)), slice(span.start - first * block, span.stop - first * block)


def split(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields in each row, as uint8, from the lowest bit on. A field may lie across two bytes or words."""
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    width = bits // math.gcd(bits, 8)
    runs = torch.nn.functional.pad(data, (0, -data.shape[1] % width)).unflatten(1, (-1, width))
    fields = []
    for start in range(0, 8 * width, bits):
        byte, shift = divmod(start, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << (8 - shift)
        fields.append(field & (2**bits - 1))
    return torch.stack(fields, -1).flatten(1)


def stored(tensor: StoredTensor) -> Table:
    return lambda rows, columns: tensor.part((rows, slice(columns.start, min(columns.stop, tensor.shape[1]))))


def transposed(table: Table) -> Table:
    return lambda rows, columns: table(columns, rows).T


def mapped(table: Table, function: Callable[[torch.Tensor], torch.Tensor]) -> Table:
    return lambda rows, columns: function(table(rows, columns))


def unpacked(words: Table, bits: int, word_bits: int = 32) -> Table:
    """`words` holds each row's fields end to end."""
    run = math.lcm(bits, word_bits)

    def read(rows: slice, columns: slice) -> torch.Tensor:
        runs, place = covering(columns, run // bits)
        needed = slice(runs.start * run // word_bits, count(columns.stop * bits, word_bits))
        return split(words(rows, needed), bits)[:, place]

    return read


def looked_up(codes: Table, levels: Sequence[float]) -> Table:
    def read(rows: slice, columns: slice) -> torch.Tensor:
        places = codes(rows, columns).int()
        return torch.tensor(levels, dtype=torch.float32).index_select(0, places.flatten()).view(places.shape)

    return read


def fp4(data: Table) -> Table:
    """Two E2M1 floats in each byte, the first in its low half."""
    return looked_up(unpacked(data, 4, word_bits=8), (*_E2M1, *(-each for each in _E2M1)))


def constant(value: int) -> Table:
    return lambda rows, columns: torch.full((rows.stop - rows.start, columns.stop - columns.start), value)


def shared(tensor: StoredTensor, height: int) -> Table:
    """Each of the tensor's rows serves `height` outputs. A number or a vector is one column."""

    def read(rows: slice, columns: slice) -> torch.Tensor:
        blocks, _ = covering(rows, height)
        values = tensor.part((blocks, columns)[: len(tensor.shape)]).reshape(blocks.stop - blocks.start, -1)
        return as_numbers(values)[torch.arange(rows.start, rows.stop) // height - blocks.start]

    return read


def as_numbers(values: torch.Tensor) -> torch.Tensor:
    """Scales or zero points in fp32. An unsigned byte is a power of two, E8M0, which no scheme uses otherwise."""
    return (values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values).float()
