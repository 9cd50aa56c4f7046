"""Choosing one option for each tensor, so that the noise is least within a number of bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

RateDistortionPoints = Sequence[tuple[float, float]]
"""A tensor's options, each as its bytes and its noise. Noises add up across tensors."""


class _Step(NamedTuple):
    loss: float
    """The change in noise for each byte, below zero."""
    tensor: int
    source: int
    target: int


class Allocator:
    """Steps along each menu's lower convex hull, the best value for its bytes first."""

    def __init__(self, options_by_tensor: Sequence[RateDistortionPoints]) -> None:
        self._options_by_tensor = options_by_tensor
        hulls = [_hull(encoding_options) for encoding_options in options_by_tensor]
        self.smallest = [hull[0] for hull in hulls]
        self._steps = sorted(
            _Step(
                _slope(options_by_tensor[tensor][source], options_by_tensor[tensor][target]),
                tensor,
                source,
                target,
            )
            for tensor, hull in enumerate(hulls)
            for source, target in pairwise(hull)
        )

    def total(self, picks: Sequence[int]) -> tuple[float, float]:
        """The bytes and the noise of one option from each menu."""
        chosen = [
            encoding_options[pick]
            for encoding_options, pick in zip(self._options_by_tensor, picks, strict=True)
        ]
        return math.fsum(size for size, _ in chosen), math.fsum(noise for _, noise in chosen)

    def within(self, budget: float) -> list[int]:
        """The best picks that fit, or the smallest if none do."""
        picks, blocked = self._climb(list(self.smallest), budget)
        if blocked is None:
            return picks
        # One large step can be worth more than all the small ones that took its place.
        forced = list(self.smallest)
        forced[blocked.tensor] = blocked.target
        if self.total(forced)[0] > budget:
            return picks
        return min(picks, self._climb(forced, budget)[0], key=lambda own: self.total(own)[1])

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

    def _climb(self, picks: list[int], budget: float) -> tuple[list[int], _Step | None]:
        """Take every step that fits. Also gives the first one that did not."""
        left, blocked = budget - self.total(picks)[0], None
        for step in self._steps:
            encoding_options = self._options_by_tensor[step.tensor]
            if picks[step.tensor] != step.source:
                continue
            cost = encoding_options[step.target][0] - encoding_options[step.source][0]
            if cost <= left:
                picks[step.tensor], left = step.target, left - cost
            elif blocked is None:
                blocked = step
        # An option above the hull may still be the best use of what is left.
        for tensor, encoding_options in enumerate(self._options_by_tensor):
            room = encoding_options[picks[tensor]][0] + max(left, 0)
            fitting = (at for at, (size, _) in enumerate(encoding_options) if size <= room)
            best = min(fitting, key=lambda at: encoding_options[at][::-1])
            picks[tensor], left = (
                best,
                left - (encoding_options[best][0] - encoding_options[picks[tensor]][0]),
            )
        return picks, blocked


def _slope(source: tuple[float, float], target: tuple[float, float]) -> float:
    return (target[1] - source[1]) / (target[0] - source[0])


def _hull(encoding_options: RateDistortionPoints) -> list[int]:
    """The options that are best at some price of a byte, by rising size."""
    hull: list[int] = []
    for at in sorted(range(len(encoding_options)), key=encoding_options.__getitem__):
        if hull and encoding_options[at][1] >= encoding_options[hull[-1]][1]:
            continue
        while len(hull) > 1 and _slope(
            encoding_options[hull[-2]], encoding_options[hull[-1]]
        ) >= _slope(encoding_options[hull[-1]], encoding_options[at]):
            hull.pop()
        hull.append(at)
    return hull
