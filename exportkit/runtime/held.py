"""A state that its runner keeps in a form of its own, such as on a GPU."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch

from exportkit.cache.walk import State
from exportkit.runtime.device import DeviceSession, Held


class HeldState(Mapping[str, torch.Tensor]):
    """Reads as any other state. That costs a copy, which its own runner avoids when it gets the state back.

    It never changes, so a cache can go back to an earlier one.
    """

    def __init__(self, rows: int, length: int) -> None:
        self.rows, self.length = rows, length

    @abstractmethod
    def read(self) -> State:
        """The tensors on the CPU, in the standard layout."""

    @cached_property
    def _tensors(self) -> State:
        return self.read()

    def __getitem__(self, key: str) -> torch.Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __bool__(self) -> bool:
        return True


class DeviceState(HeldState):
    def __init__(self, session: DeviceSession, on_device: dict[str, Held], rows: int, length: int) -> None:
        super().__init__(rows, length)
        self.session, self.on_device = session, on_device  # by Slot.key

    def read(self) -> State:
        return {key: torch.from_numpy(self.session.on_host(value)) for key, value in self.on_device.items()}
