"""Watching the float model's tensors channel by channel."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qanalyze.analysis.tune.workshop import Workshop
from qanalyze.data import Dataset
from qanalyze.execute.frame import Frame
from qanalyze.execute.walk import REFERENCE, Walk
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class Watch:
    """Something to work out for each channel, batch by batch."""

    tensors: Sequence[str]
    """The first one tells where the padding is."""
    axis: int
    summary: Callable[[Sequence[Array], Callable[[Array], Array]], Array]
    """Takes the tensors, and a function that gives an array like the first as [values, channels]
    without its padding."""
    join: Callable[[Array, Array], Array]


class _Observer:
    def __init__(self, watches: Sequence[Watch], check: Callable[[], None]) -> None:
        self.taps = [[(REFERENCE, name) for name in watch.tensors] for watch in watches]
        self.found: dict[int, Array] = {}
        self._watches, self._check = watches, check

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        self._check()
        watch, shape = self._watches[tap], values[0].shape
        region = frame.region(watch.tensors[0], shape)

        def by_channel(array: Array) -> Array:
            rows = np.moveaxis(array, watch.axis, -1)
            if region.is_whole:
                return rows.reshape(-1, shape[watch.axis])
            real = np.moveaxis(region.keep().reshape(shape), watch.axis, -1).any(axis=-1)
            return np.asarray(rows[real])

        if values[0].size:
            self._add(tap, watch.summary(values, by_channel))

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.found = {}
        return twin

    def merge(self, other: Self) -> None:
        for tap, summary in other.found.items():
            self._add(tap, summary)

    def _add(self, tap: int, summary: Array) -> None:
        known = self.found.get(tap)
        self.found[tap] = summary if known is None else self._watches[tap].join(known, summary)


def watch_channels(
    shop: Workshop, watches: Sequence[Watch], data: Dataset, label: str
) -> list[Array | None]:
    """One pass over `data`. None where nothing, or nothing finite, was seen."""
    observer = _Observer(watches, shop.check)
    if watches:
        Walk(shop.simulator.reference, [observer], mask=shop.subject.mask).run(data, label)
    found = (observer.found.get(tap) for tap in range(len(watches)))
    return [own if own is not None and np.isfinite(own).all() else None for own in found]
