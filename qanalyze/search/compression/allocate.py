"""Choosing one option for each tensor, so that the noise is least within a number of bytes.

Every tensor starts at its smallest option. Those upgrades that remove most noise for a byte are
then made first, for as long as any fits.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from qanalyze.greedy import Upgrade, best_upgrades

RateDistortionPoints = Sequence[tuple[float, float]]
"""A tensor's options, each as its bytes and its noise. Noises add up across tensors."""
_Step = tuple[int, int]
"""A tensor and the option that it moves to."""


class Allocator:
    """Picks an option of each tensor, for a size or for a noise."""

    def __init__(self, tensors: Sequence[RateDistortionPoints]) -> None:
        self._tensors = tensors
        self.smallest = [points.index(min(points)) for points in tensors]

    def total(self, picks: Sequence[int]) -> tuple[float, float]:
        """The bytes and the noise of one option of each tensor."""
        chosen = [points[pick] for points, pick in zip(self._tensors, picks, strict=True)]
        return math.fsum(size for size, _ in chosen), math.fsum(noise for _, noise in chosen)

    def within(self, budget: float) -> list[int]:
        """The best picks that fit, or the smallest if none do."""
        picks, left = list(self.smallest), budget - self.total(self.smallest)[0]
        for tensor, option in self._steps:
            price = self._tensors[tensor][option][0] - self._tensors[tensor][picks[tensor]][0]
            if price > max(left, 0):  # smaller upgrades may still fit
                self._upgrade(picks, budget)
                break
            if price > 0:
                picks[tensor], left = option, left - price
        return picks

    def reaching(self, noise: float) -> list[int]:
        """The smallest picks with no more than this noise, or the best if none have."""
        low = self.total(self.smallest)[0]
        high = self.total(self.within(math.inf))[0]
        if self.total(self.smallest)[1] <= noise:
            return self.smallest
        while high - low > max(1, high * 1e-4):
            middle = (low + high) / 2
            enough = self.total(self.within(middle))[1] <= noise
            low, high = (low, middle) if enough else (middle, high)
        return self.within(high + 0.5)

    @cached_property
    def _steps(self) -> list[_Step]:
        """The order of all upgrades without a budget.

        Every budget starts with these, so it is cached.
        """
        return self._upgrade(list(self.smallest), math.inf)

    def _upgrade(self, picks: list[int], budget: float) -> list[_Step]:
        """Change `picks` by the best upgrades that fit, and list those."""

        def offers(tensor: int) -> Iterator[Upgrade[_Step]]:
            size, noise = self._tensors[tensor][picks[tensor]]
            for option, (larger, less) in enumerate(self._tensors[tensor]):
                if less < noise:
                    yield Upgrade((tensor, option), noise - less, larger - size)

        steps = []
        for step in best_upgrades(range(len(picks)), offers, budget - self.total(picks)[0]):
            tensor, picks[tensor] = step.choice
            steps.append(step.choice)
        return steps
