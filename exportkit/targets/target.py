"""What a target is: the kernels that the runtime has, and what follows from them."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from packaging.version import Version


class Kernel(enum.Enum):
    """Something beyond standard ONNX, with the types of its nodes.

    Each pass names the one that it needs, so a target's kernels choose its passes.
    """

    RMS_NORM = ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
    ROTARY = ("RotaryEmbedding",)
    ATTENTION = ("GroupQueryAttention",)  # with its attention_bias, unless the target captures graphs
    QUERY_SEQLENS = ()  # the input of that kernel which admits several new tokens onto a past at a batch above 1
    FULL_ATTENTION = ("MultiHeadAttention",)  # without a growing cache
    LINEAR_ATTENTION = ("LinearAttention",)
    CAUSAL_CONVOLUTION = ("CausalConvWithState",)
    BLOCK_PRODUCT = ("MatMulNBits",)  # which --quantize needs
    LEVELS_PRODUCT = ("MatMulBnb4",)  # for bitsandbytes' codes


@dataclass(frozen=True)
class Target:
    name: str
    kernels: frozenset[Kernel]
    oldest_onnxruntime: str  # also decides for which types the standard operators are taken to have a kernel
    needs_newer: Mapping[str, str] = field(default_factory=dict)  # the oldest version, by the type of a node
    default_dtype: Literal["fp32", "fp16"] = "fp32"
    has_two_bits: bool = False  # its MatMulNBits takes codes of 2 bits, from the newest version that it needs
    # An `If` in each layer costs it little, and it computes once, on loading, what follows from constants alone.
    branches_cheaply: bool = False
    for_browsers: bool = False  # its graphs are right on WebGPU, and its folder is one for transformers.js
    # Its attention takes no bias, so each row's real tokens are packed, and its mask may keep one length throughout.
    captures_graphs: bool = False

    def has(self, kernel: Kernel) -> bool:
        return kernel in self.kernels

    @property
    def is_standard(self) -> bool:
        return not self.kernels

    @property
    def appends_by_row(self) -> bool:
        """Whether its fused attention takes several new tokens onto a past only one row at a time."""
        return self.has(Kernel.ATTENTION) and not self.has(Kernel.QUERY_SEQLENS)

    @property
    def newest_need(self) -> str:
        """The oldest version that runs every graph for this target."""
        return self.onnxruntime_for(self.needs_newer)

    def onnxruntime_for(self, op_types: Iterable[str]) -> str:
        """The oldest version that runs a graph with nodes of these types."""
        newer = (self.needs_newer[op_type] for op_type in op_types if op_type in self.needs_newer)
        return max([self.oldest_onnxruntime, *newer], key=Version)
