"""The inputs of onnxruntime's GroupQueryAttention, in the order of its schema."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import TypeVar

Operand = TypeVar("Operand")

OP_TYPE = "GroupQueryAttention"
FUSION = "attention"  # what a manifest counts these nodes as


class Input(IntEnum):
    QUERY = 0
    KEY = 1
    VALUE = 2
    PAST_KEY = 3
    PAST_VALUE = 4
    SEQLENS_K = 5
    TOTAL_SEQUENCE_LENGTH = 6
    COS_CACHE = 7
    SIN_CACHE = 8
    POSITION_IDS = 9
    ATTENTION_BIAS = 10
    HEAD_SINK = 11
    QUERY_SEQLENS = 16


def in_order(inputs: Mapping[Input, Operand]) -> list[Operand | None]:
    by_place = {int(place): operand for place, operand in inputs.items()}
    return [by_place.get(place) for place in range(max(by_place) + 1)]


def input_at(inputs: Sequence[Operand], place: Input) -> Operand | None:
    """A node may leave out its last inputs."""
    return inputs[place] if place < len(inputs) else None
