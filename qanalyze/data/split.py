"""Fit, validation and held-out splits, so that no model is measured on its fitting data."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qanalyze.data.dataset import Dataset
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class DataSplit:
    """Three parts of the data. With too few samples, `fit` and `validation` are the same."""

    fit: Dataset
    """The samples that give the ranges and the Hessians."""
    validation: Dataset
    """The samples that judge each option of a search."""
    held_out: Dataset | None
    """The samples that confirm the result. None if all the samples form one group."""

    @classmethod
    def of(
        cls, data: Dataset, positions: Array, groups: Array, held_out: int, validation: int = 0
    ) -> Self:
        """Set about these numbers of samples aside, in whole groups, and at least one group.

        `positions` and `groups` have an entry for each sample.
        """
        held = _spread(groups, max(held_out, 1))
        if not held.any():
            return cls(data, data, None)
        rest, judging = positions[~held], np.zeros((~held).sum(), bool)
        if validation:
            judging = _spread(groups[~held], validation)
        fit = data.select(rest[~judging])
        return cls(
            fit, data.select(rest[judging]) if judging.any() else fit, data.select(positions[held])
        )


def _spread(groups: Array, wanted: int) -> Array:
    """Mark whole groups of about `wanted` samples in all, or none if there is only one group.

    They are drawn by `evenly_spaced`. Of 16 single samples, 4 are one from each run of four.
    """
    _, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    taken = np.zeros(len(sizes), bool)
    share = min(wanted, len(groups) - 1) / len(groups)
    # Single samples have their own quota, or they would always be the ones that fill the gap.
    for kind in (sizes > 1, sizes == 1):
        missing = share * sizes[kind].sum()
        # A group is taken only if that brings the count nearer to the quota.
        while len(fitting := np.flatnonzero(kind & ~taken & (sizes <= 2 * missing))):
            count = max(1, round(missing / sizes[fitting].mean()))
            for at in fitting[evenly_spaced(len(fitting), count)]:
                if sizes[at] <= 2 * missing:
                    taken[at] = True
                    missing -= sizes[at]
    if taken.all():
        taken[sizes.argmax()] = False
    if len(sizes) > 1 and not taken.any():
        taken[len(sizes) - 1 - np.argmin(np.abs(sizes[::-1] - wanted))] = True
    return np.asarray(taken[inverse])


def evenly_spaced(count: int, wanted: int, seed: int = 0) -> list[int]:
    """At most `wanted` of the numbers below `count`, ascending: one from each of as many strata.

    Every choice of some samples out of many follows this rule. The strata are equal runs of
    numbers, so data that is sorted by class gives each class its share. The place within each
    stratum is random, because a fixed place would meet only one kind in data that cycles through
    several. Those places form a Latin hypercube: with strata of four, each of the four places is
    taken equally often.
    """
    if wanted >= count or wanted <= 0:
        return list(range(min(wanted, count)))
    # numpy promises the same raw bits in every version, so shards on other machines agree.
    order, jitter = np.random.PCG64([seed, count, wanted]).random_raw((2, wanted))
    edges = np.arange(wanted + 1) * count // wanted
    widths = np.diff(edges)
    within = (jitter % widths.astype(np.uint64)).astype(np.int64)
    places = (np.argsort(order, kind="stable") * widths + within) // wanted
    return list(map(int, edges[:-1] + places))


def at_most(data: Dataset, samples: float) -> Dataset:
    """Thin `data` out to about `samples` samples, or return it as it is if it has no more."""
    if data.samples <= samples:
        return data
    return thinned(data, max(1, int(samples * len(data) / data.samples)))


def thinned(data: Dataset, batches: int) -> Dataset:
    """At most this many batches, from all over the data."""
    return data.subset(evenly_spaced(len(data), batches))
