"""Which elements of a tensor count, for which sample and which channel."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from qanalyze.metrics.figures import Array


@dataclass(frozen=True, eq=False)
class Region:
    """A tensor seen as [outer, channels, inner], with its padding left out."""

    shape: tuple[int, int, int]
    axis: int | None
    """The channel axis in the tensor's own shape."""
    owner: Array
    """int32 [outer]: the sample that each slice belongs to, or −1 for padding."""
    channels: Array
    """bool [samples, channels]: which channels count."""
    inner: Array
    """bool [samples, inner]: which inner positions count."""
    masked: bool = False
    """Whether a padding mask applies to this tensor."""
    trimmed_channels: int = 0
    """Where the channels are tokens: how many were cut off as padding."""

    @property
    def width(self) -> int:
        """The number of channels in the untrimmed tensor."""
        return self.shape[1] + self.trimmed_channels

    @cached_property
    def spans(self) -> Array | None:
        """int64 [samples, 4]: the runs of channels and inner positions; None if there are gaps."""
        rows = []
        for pair in zip(self.channels, self.inner, strict=True):
            for keep in pair:
                where = np.flatnonzero(keep)
                start, stop = (where[0], where[-1] + 1) if where.size else (0, 0)
                if stop - start != where.size:
                    return None
                rows += [start, stop]
        return np.array(rows, np.int64).reshape(-1, 4)

    @cached_property
    def is_whole(self) -> bool:
        """Whether every element counts."""
        return bool((self.owner >= 0).all() and self.channels.all() and self.inner.all())

    @cached_property
    def _real(self) -> Array | slice:
        """Picks the slices that are not padding: without a copy, if they follow each other."""
        where = np.flatnonzero(self.owner >= 0)
        one_run = where.size and where[-1] - where[0] + 1 == where.size
        return slice(where[0], where[-1] + 1) if one_run else where

    @cached_property
    def _common_span(self) -> list[int] | None:
        """The row of `spans` that all samples have, if they have the same."""
        rows = set() if self.spans is None else set(map(tuple, self.spans.tolist()))
        return list(*rows) if len(rows) == 1 else None

    def of_sample(self, sample: int) -> tuple[Array, "Region"]:
        """The indices of one sample's slices, and the region of a tensor that has only those."""
        slices, alone = np.flatnonzero(self.owner == sample), slice(sample, sample + 1)
        return slices, replace(
            self,
            shape=(slices.size, *self.shape[1:]),
            owner=np.zeros(slices.size, np.int32),
            channels=self.channels[alone],
            inner=self.inner[alone],
        )

    def keep(self) -> Array:
        """bool [outer, channels, inner]: whether each element counts."""
        kept = self.channels[self.owner, :, None] & self.inner[self.owner, None, :]
        kept[self.owner < 0] = False
        return kept

    def select(self, array: Array) -> Array:
        """The elements that count, flat."""
        if self.is_whole:
            return array.reshape(-1)
        if self._common_span is not None:
            first, last, start, stop = self._common_span
            return array.reshape(self.shape)[self._real, first:last, start:stop].reshape(-1)
        return array.reshape(self.shape)[self.keep()]

    def rows(self, array: Array, axis: int) -> Array:
        """[rows, channels]: the vectors along `axis` that are not padding."""
        vectors = np.moveaxis(array, axis, -1)
        if self.is_whole:
            return vectors.reshape(-1, array.shape[axis])
        return np.asarray(vectors[self.keep().reshape(array.shape).any(axis=axis)])

    def channel_range(self, array: Array) -> Array:
        """[2, channels]: the least and greatest finite value that counts; inf and −inf if none."""
        values = array.reshape(self.shape)
        ends = np.array([[np.inf], [-np.inf]]).repeat(self.width, axis=1)
        if self._common_span is not None:
            first, last, start, stop = self._common_span
            part = values[self._real, first:last, start:stop]
            if not part.size:
                return ends
            ends[:, first:last] = part.min(axis=(0, 2)), part.max(axis=(0, 2))
            if np.isfinite(ends[:, first:last]).all():
                return ends
        keep = self.keep() & np.isfinite(values)
        ends[0, : self.shape[1]] = np.where(keep, values, np.inf).min(axis=(0, 2), initial=np.inf)
        ends[1, : self.shape[1]] = np.where(keep, values, -np.inf).max(axis=(0, 2), initial=-np.inf)
        return ends

    def view(self, array: Array) -> Array:
        """`array` as read-only float32 [outer, channels, inner], the one type that kernels take."""
        shaped = np.ascontiguousarray(array, np.float32).reshape(self.shape)
        shaped.flags.writeable = False
        return shaped


def split_shape(shape: tuple[int, ...], axis: int | None) -> tuple[int, int, int]:
    """`shape` as (outer, channels, inner). Without an axis there is one channel."""
    if axis is None:
        inner = shape[-1] if shape else 1
        return math.prod(shape[:-1]), 1, inner
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@lru_cache(maxsize=256)
def whole(shape: tuple[int, ...], axis: int | None = None) -> Region:
    """All of a tensor, as one sample."""
    axis = None if axis is None else axis % len(shape)
    outer, channels, inner = split = split_shape(shape, axis)
    every_channel, every_position = np.ones((1, channels), bool), np.broadcast_to(True, (1, inner))
    return Region(split, axis, np.zeros(outer, np.int32), every_channel, every_position)
