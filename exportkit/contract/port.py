"""One input or output of a graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from exportkit.contract.state import GroupAxis, Slot, groups_in


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    axes: tuple[int | str, ...]  # each a size, or the name of one that varies
    slot: Slot | None = None  # the state that it carries
    fill: int | None = None  # the value that stands for leaving this input out, if a caller may

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        def size(axis: int | str) -> int:
            if isinstance(axis, GroupAxis):
                return groups_in(sizes[axis.tokens], axis.group)
            return sizes[axis] if isinstance(axis, str) else axis

        return tuple(map(size, self.axes))
