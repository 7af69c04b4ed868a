"""Decide how many bits each matrix gets: more where a byte buys the most KL."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Set
from dataclasses import dataclass

from exportkit.loading.weights import Storage, Weight

# Of an int4 model's matrix weights, raised to 8 bits before any budget is looked at. Scales in fp16 pay for the second.
_EIGHT_BIT_SHARE, _WITH_HALF_SCALES = 0.1, 0.25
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

    def _raised(self, wider: dict[Storage, Storage]) -> Iterator[tuple[float, float]]:
        """Give one matrix after another its `wider` storage. Yields its share of the weights, and the KL saved."""
        weights, total = list(self.costs), sum(weight.size for weight in self.storage)
        in_fp32, queue = self.share(Storage.FP32), list[tuple[float, int, float]]()

        def offer(number: int) -> None:
            weight = weights[number]
            if (now := self.storage[weight]) in wider:
                saved = self.costs[weight][now] - self.costs[weight].get(wider[now], 0.0)
                heapq.heappush(queue, (-saved / (weight.size * (wider[now] - now)), number, saved))

        for number in range(len(weights)):
            offer(number)
        while queue:
            _, number, saved = heapq.heappop(queue)
            weight = weights[number]
            if wider[self.storage[weight]] is Storage.FP32:
                if in_fp32 >= _MOST_IN_FP32:
                    continue
                in_fp32 += weight.size / total
            self.storage[weight] = wider[self.storage[weight]]
            offer(number)
            yield weight.size / total, saved

    def raise_most_sensitive(self, half_scales: Set[Weight]) -> None:
        four_bits = [weight for weight, storage in self.storage.items() if storage is Storage.INT4]
        wanted = sum(each.size * (_WITH_HALF_SCALES if each in half_scales else _EIGHT_BIT_SHARE) for each in four_bits)
        wanted /= max(sum(weight.size for weight in self.storage), 1)
        for share, _ in self._raised({Storage.INT4: Storage.INT8}):
            if (wanted := wanted - share) <= 0:
                break

    def lower_kl(self, factor: float) -> bool:
        """Raise matrices until the expected KL has shrunk by `factor`. False if none could be raised."""
        wanted, before = self.expected_kl() * (1 - factor), dict(self.storage)
        for _, saved in self._raised({Storage.INT4: Storage.INT8, Storage.INT8: Storage.FP32}):
            if (wanted := wanted - saved) <= 0:
                break
        return self.storage != before
