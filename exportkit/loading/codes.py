"""A matrix as a quantized checkpoint holds it, in one form for all the schemes whose codes a kernel may take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch

Levels = Literal["integer", "nf4", "fp4"]


@dataclass(frozen=True)
class Coding:
    """Each run of `block` codes in a row shares a scale. A row's last run may be shorter.

    With integer levels, a value is (code - zero) * scale. With bitsandbytes' levels, it is levels[code] * scale.
    """

    scheme: str  # as the summary names it
    levels: Levels
    bits: int
    block: int
    order: tuple[int, ...] | None = None  # with act-order: the matrix's column for each place in a row of codes


class Codes(NamedTuple):
    codes: torch.Tensor  # uint8 [rows, columns], one in each byte
    scales: torch.Tensor  # fp32 [rows, blocks]
    zeros: torch.Tensor | None  # int32 [rows, blocks], for integer levels


@runtime_checkable
class Coded(Protocol):
    """A stored matrix [outputs, inputs] that also gives its codes."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def coding(self) -> Coding: ...

    def codes(self, rows: slice) -> Codes: ...
