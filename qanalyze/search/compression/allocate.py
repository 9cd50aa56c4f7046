"""Choosing one option for each tensor, so that the noise is least within a number of bytes.

Every tensor starts at its smallest option. Steps along the lower convex hulls of the tensors'
(bytes, noise) points are then taken while they fit, those that remove most noise for a byte first.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

RateDistortionPoints = Sequence[tuple[float, float]]
"""A tensor's options, each as its bytes and its noise. Noises add up across tensors."""


class _Step(NamedTuple):
    slope: float
    """The change in noise for each byte, below zero."""
    tensor: int
    source: int
    target: int


class Allocator:
    """Picks an option of each tensor, for a size or for a noise."""

    def __init__(self, tensors: Sequence[RateDistortionPoints]) -> None:
        self._tensors = tensors
        hulls = [_hull(points) for points in tensors]
        self.smallest = [hull[0] for hull in hulls]
        self._steps = sorted(
            _Step(_slope(tensors[tensor], source, target), tensor, source, target)
            for tensor, hull in enumerate(hulls)
            for source, target in pairwise(hull)
        )

    def total(self, picks: Sequence[int]) -> tuple[float, float]:
        """The bytes and the noise of one option of each tensor."""
        chosen = [points[pick] for points, pick in zip(self._tensors, picks, strict=True)]
        return math.fsum(size for size, _ in chosen), math.fsum(noise for _, noise in chosen)

    def within(self, budget: float) -> list[int]:
        """The best picks that fit, or the smallest if none do."""
        picks, blocked = self._fill(list(self.smallest), budget)
        if blocked is None:
            return picks
        # One large step can be worth more than all the small ones that took its place.
        forced = list(self.smallest)
        forced[blocked.tensor] = blocked.target
        if self.total(forced)[0] > budget:
            return picks
        return min(
            picks, self._fill(forced, budget)[0], key=lambda candidate: self.total(candidate)[1]
        )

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

    def _fill(self, picks: list[int], budget: float) -> tuple[list[int], _Step | None]:
        """Take every step that fits. Also gives the first one that did not."""
        left, blocked = budget - self.total(picks)[0], None
        for step in self._steps:
            points = self._tensors[step.tensor]
            if picks[step.tensor] != step.source:
                continue
            cost = points[step.target][0] - points[step.source][0]
            if cost <= left:
                picks[step.tensor], left = step.target, left - cost
            elif blocked is None:
                blocked = step
        # An option above the hull may still be the best use of what is left.
        for tensor, points in enumerate(self._tensors):
            room = points[picks[tensor]][0] + max(left, 0)
            fitting = (at for at, (size, _) in enumerate(points) if size <= room)
            best = min(fitting, key=lambda at: points[at][::-1])
            left -= points[best][0] - points[picks[tensor]][0]
            picks[tensor] = best
        return picks, blocked


def _slope(points: RateDistortionPoints, source: int, target: int) -> float:
    return (points[target][1] - points[source][1]) / (points[target][0] - points[source][0])


def _hull(points: RateDistortionPoints) -> list[int]:
    """The options that are best at some price of a byte, by rising size."""
    hull: list[int] = []
    for at in sorted(range(len(points)), key=points.__getitem__):
        if hull and points[at][1] >= points[hull[-1]][1]:
            continue
        while len(hull) > 1 and _slope(points, *hull[-2:]) >= _slope(points, hull[-1], at):
            hull.pop()
        hull.append(at)
    return hull
