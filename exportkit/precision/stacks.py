"""A stack holds a matrix for each expert. Each of them is read, measured and stored as a weight of its own."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from exportkit.loading.weights import Weight


@dataclass(frozen=True)
class Place:
    """One of the `count` equal parts of a stack's first axis. The stack is [count, A, B] or [count * A, B]."""

    stack: Weight
    index: int
    count: int

    def read(self, index: tuple[slice, ...]) -> torch.Tensor:
        rows, *columns = index or (slice(None),)
        if len(self.stack.shape) == 3:
            return self.stack.read(slice(self.index, self.index + 1), *index)[0]
        height = self.stack.shape[0] // self.count
        own = range(self.index * height, (self.index + 1) * height)[rows]
        return self.stack.read(slice(own.start, own.stop), *columns)


@dataclass(frozen=True, eq=False)
class Expert(Weight):
    """Those of the same place are equal."""

    source: Place

    @classmethod
    def of(cls, stack: Weight, index: int, count: int) -> Expert:
        handle = stack.handle.detach()
        matrices = handle if handle.ndim == 3 else handle.unflatten(0, (count, -1))
        return cls(f"{stack.name}.{index}", matrices[index], Place(stack, index, count))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expert) and self.source == other.source

    def __hash__(self) -> int:
        return hash(self.source)


def experts_of(stack: Weight, count: int) -> list[Expert]:
    return [Expert.of(stack, index, count) for index in range(count)]


def whole(weight: Weight) -> Weight:
    """The model's own parameter."""
    return weight.source.stack if isinstance(weight, Expert) else weight
