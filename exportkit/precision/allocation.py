"""Decide how many bits each matrix gets: more where a byte buys the most KL."""

from __future__ import annotations

from dataclasses import dataclass

FULL = 32
EIGHT_BIT_SHARE = 0.1  # of an int4 model's matrix weights, raised to 8 bits before any budget is looked at
_MOST_IN_FULL = 0.5  # beyond this share the result would hardly be quantized


@dataclass
class Allocation:
    """Keyed by a weight's id."""

    bits: dict[int, int]
    sizes: dict[int, int]
    costs: dict[int, dict[int, float]]  # expected KL by bits, for the matrices that may be raised

    def share(self, bits: int) -> float:
        return sum(self.sizes[key] for key in self.bits if self.bits[key] == bits) / max(sum(self.sizes.values()), 1)

    def expected_kl(self) -> float:
        return sum(costs.get(self.bits[key], 0.0) for key, costs in self.costs.items())

    def _raise_best(self, steps: dict[int, int]) -> bool:
        def gain(key: int) -> float:
            now, costs = self.bits[key], self.costs[key]
            return (costs[now] - costs.get(steps[now], 0.0)) / (self.sizes[key] * (steps[now] - now))

        best = max((key for key in self.costs if self.bits[key] in steps), key=gain, default=None)
        if best is not None:
            self.bits[best] = steps[self.bits[best]]
        return best is not None

    def raise_most_sensitive(self) -> None:
        target = self.share(8) + EIGHT_BIT_SHARE * self.share(4)
        while self.share(8) < target and self._raise_best({4: 8}):
            pass

    def lower_kl(self, factor: float) -> bool:
        """Raise matrices until the expected KL has shrunk by `factor`. False if none could be raised."""
        target, before = self.expected_kl() * factor, dict(self.bits)
        while self.expected_kl() > target:
            if not self._raise_best({4: 8} | ({8: FULL} if self.share(FULL) < _MOST_IN_FULL else {})):
                break
        return self.bits != before
