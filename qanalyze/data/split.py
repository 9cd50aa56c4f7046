"""Fit, validation and held-out splits, so that no model is measured on its fitting data."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qanalyze.data import Dataset


@dataclass(frozen=True)
class DataSplit:
    """Three parts of the data. With too few batches, `fit` and `validation` are the same."""

    fit: Dataset
    """Gives ranges and Hessians."""
    validation: Dataset
    """Judges each option of a search."""
    held_out: Dataset | None
    """Confirms the result. None for a single batch."""

    @classmethod
    def of(
        cls, data: Dataset, held_out: int, validation: int = 0, *, shuffle: bool = False
    ) -> Self:
        """Set these numbers of batches aside, and at least one to hold out.

        Data is often sorted by class or length, so each part spans all of it: evenly, or with
        `shuffle` by a seeded draw.
        """
        count, held_out = len(data), max(held_out, 1)
        if count < 2:
            return cls(data, data, None)
        if shuffle:
            order = np.random.default_rng(0).permutation(count).tolist()
        else:
            kept = evenly_spaced(count, count - held_out)
            order = [*sorted(set(range(count)) - set(kept)), *kept]
        edge = held_out + validation
        last, middle, first = order[:held_out], order[held_out:edge], order[edge:]
        parts = first or middle, middle or first, last
        return cls(*(data.subset(sorted(part)) for part in parts))


def evenly_spaced(count: int, wanted: int) -> list[int]:
    """At most `wanted` of the numbers below `count`."""
    wanted = min(wanted, count)
    return [index * count // wanted for index in range(wanted)]


def thinned(data: Dataset, batches: int) -> Dataset:
    """At most this many batches, from all over the data."""
    return data.subset(evenly_spaced(len(data), batches))
