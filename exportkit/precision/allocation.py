"""Decide how many bits each matrix gets: more where a byte buys the most KL."""

from __future__ import annotations

from dataclasses import dataclass

from exportkit.loading.weights import Storage, Weight

EIGHT_BIT_SHARE = 0.1  # of an int4 model's matrix weights, raised to 8 bits before any budget is looked at
_MOST_IN_FP32 = 0.5  # beyond this share the result would hardly be quantized


@dataclass
class Allocation:
    storage: dict[Weight, Storage]
    costs: dict[Weight, dict[Storage, float]]  # the expected KL of each storage, for the matrices that may be raised

    def share(self, storage: Storage) -> float:
        total = sum(weight.size for weight in self.storage)
        return sum(weight.size for weight in self.storage if self.storage[weight] is storage) / max(total, 1)

    def __str__(self) -> str:
        return ", ".join(f"{self.share(each):.0%} in {each.value} bits" for each in Storage if self.share(each))

    def expected_kl(self) -> float:
        return sum(costs.get(self.storage[weight], 0.0) for weight, costs in self.costs.items())

    def _raise_best(self, wider: dict[Storage, Storage]) -> bool:
        """Give one matrix its `wider` storage. False if none has one."""

        def gain(weight: Weight) -> float:
            now, costs = self.storage[weight], self.costs[weight]
            return (costs[now] - costs.get(wider[now], 0.0)) / (weight.size * (wider[now] - now))

        best = max((weight for weight in self.costs if self.storage[weight] in wider), key=gain, default=None)
        if best is not None:
            self.storage[best] = wider[self.storage[best]]
        return best is not None

    def raise_most_sensitive(self) -> None:
        goal = self.share(Storage.INT8) + EIGHT_BIT_SHARE * self.share(Storage.INT4)
        while self.share(Storage.INT8) < goal and self._raise_best({Storage.INT4: Storage.INT8}):
            pass

    def lower_kl(self, factor: float) -> bool:
        """Raise matrices until the expected KL has shrunk by `factor`. False if none could be raised."""
        goal, before = self.expected_kl() * factor, dict(self.storage)
        while self.expected_kl() > goal:
            wider = {Storage.INT4: Storage.INT8}
            if self.share(Storage.FP32) < _MOST_IN_FP32:
                wider[Storage.INT8] = Storage.FP32
            if not self._raise_best(wider):
                break
        return self.storage != before
