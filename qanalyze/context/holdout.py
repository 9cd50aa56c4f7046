"""Which samples calibrate, and which are left to judge by.

A recipe records the checksums of the samples that it has seen. A verdict rests on all the others,
wherever and whenever the recipe was made.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from qanalyze.context.cache import Cache
from qanalyze.data import Dataset
from qanalyze.data.duplicates import duplicate_groups
from qanalyze.data.identity import (
    SampleIndex,
    checksums_from_text,
    checksums_to_text,
    stream_groups,
)
from qanalyze.data.split import DataSplit
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array

_LEAST_SAMPLES = 8
"""With fewer samples, none is held out, as all are needed for the ranges."""
_HELD_OUT_EVERY = 4  # one sample in this many is held out
_MOST_HELD_OUT = 1024
_KEPT_INDEXES = 1
"""The indexes to keep besides the newest, so that the data and the calibration data have one
each."""


class Holdout:
    """Splits the datasets of one model. Their indexes and splits are kept in the cache."""

    def __init__(self, cache: Cache, runs: Callable[[Feed], bool]) -> None:
        """`runs` tells whether the model runs on a feed."""
        self._cache, self._runs = cache, runs

    def index(self, data: Dataset) -> tuple[SampleIndex, Array]:
        """An index that covers a dataset, and which of its rows are the dataset's."""
        known: list[SampleIndex] = self._cache.get("sample indexes", None, list)
        for index in (index for index in known if index.data.whole is data.whole):
            if (rows := np.isin(index.positions, data.sample_positions)).sum() == data.samples:
                return index, rows
        known[:] = [*known[-_KEPT_INDEXES:], SampleIndex.of(data)]
        return known[-1], np.ones(data.samples, bool)

    def split(self, data: Dataset, held_out: int, validation: int = 0) -> DataSplit:
        """Set about `held_out` samples aside, together with their near-duplicates."""

        def make() -> DataSplit:
            index, rows = self.index(data)
            groups = duplicate_groups(index, self._indivisible(index.data))
            return DataSplit.of(data, index.positions[rows], groups[rows], held_out, validation)

        return self._cache.get(
            "split" if data.whole is data else "inner split", (data, held_out, validation), make
        )

    def calibrating(self, data: Dataset) -> Dataset:
        """The samples to calibrate on. The rest are held out for the verdict."""
        if data.samples < _LEAST_SAMPLES or data.random:
            return data
        return self.split(data, min(data.samples // _HELD_OUT_EVERY, _MOST_HELD_OUT)).fit

    def for_fitting(self, data: Dataset, most_validated: int) -> tuple[Dataset, Dataset] | None:
        """Split into a training part, and a validation part of a quarter, up to `most_validated`.

        None if the samples are too few, or are all near-duplicates of each other.
        """
        if data.samples < _HELD_OUT_EVERY:
            return None
        split = self.split(data, min(data.samples // _HELD_OUT_EVERY, most_validated))
        return None if split.held_out is None else (split.fit, split.held_out)

    def seen(self, earlier: str, *datasets: Dataset) -> str:
        """A recipe's record of the samples that it has seen, with those of `datasets` added."""
        parts = [index.checksums[rows] for index, rows in map(self.index, datasets)]
        return checksums_to_text(np.concatenate([checksums_from_text(earlier), *parts]))

    def unseen(self, data: Dataset, seen: str) -> Dataset | None:
        """The samples that are not in a recipe's record `seen`, or None if there are none."""
        if not seen:
            return data
        index, rows = self.index(data)
        known = np.isin(index.checksums, checksums_from_text(seen))
        if known.any():
            together = self._indivisible(index.data)
            known = np.isin(together, together[known])
        if not (known & rows).any():
            return data
        return data.select(index.positions[rows & ~known]) if (rows & ~known).any() else None

    def _indivisible(self, data: Dataset) -> Array:
        """A group id for each sample. Those of one stream or one fixed batch cannot run apart."""
        if data.steps is not None:
            return stream_groups(data)
        sizes = data.sizes
        if sizes.max() == 1 or self._cache.get("divisible", data, partial(self._divides, data)):
            return np.arange(sizes.sum())
        return np.repeat(np.arange(len(sizes)), sizes)

    def _divides(self, data: Dataset) -> bool:
        if any((spec.batch or 1) > 1 or spec.sequence for spec in data.inputs):
            return False
        batch = next(iter(data.subset([int(data.sizes.argmax())])))
        return all(self._runs(data.part(batch, slice(count)).feed) for count in (1, batch.size - 1))
