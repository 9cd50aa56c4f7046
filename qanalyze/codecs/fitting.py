"""Fitting a codebook to a tensor: at a given width, or the smallest that reaches a QSNR."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from qanalyze.codecs.coded import (
    CHUNK,
    TABLE_BITS,
    Codebook,
    Coded,
    payload_bytes,
    signal_and_noise,
)
from qanalyze.codecs.kmeans import Bins, KMeans, nearest_level
from qanalyze.errors import DataError, OptionError
from qanalyze.metrics.figures import Array, qsnr_of

Sparse = Literal["auto", "always", "never"]
DEFAULT_QSNR = 30.0
COMMON_SHARE = 0.01
"""A value with this share gets an exact level. A tensor with so many zeros counts as pruned."""
_ESTIMATE_SLACK = 0.05  # dB by which an estimate from bins may fall short of the real figure


@dataclass(frozen=True)
class FitOptions:
    """What every codebook search shares."""

    sparse: Sparse = "auto"
    table_bits: int = 32
    threshold: float = 0.0
    """Smaller magnitudes become zero before the fit."""

    def __post_init__(self) -> None:
        if self.sparse not in ("auto", "always", "never"):
            raise OptionError(f"sparse is {self.sparse!r}. Give 'auto', 'always' or 'never'.")
        if self.table_bits not in TABLE_BITS:
            raise OptionError(f"table bits is {self.table_bits!r}. Give 8, 16 or 32.")
        numeric = isinstance(self.threshold, int | float | np.number)
        if not (numeric and 0 <= self.threshold < math.inf):
            raise OptionError(f"threshold is {self.threshold!r}. Give a magnitude of 0 or more.")


@dataclass(frozen=True)
class FittedCodebook:
    """A codebook that has been fitted but not yet applied."""

    bits: int
    table: Codebook
    special: float | None
    """None for a dense form."""
    exact_special: bool
    """Only elements equal to the special value take it, rather than all that are nearest."""
    nbytes: int
    noise: float
    """Estimated from bins: never below the real figure, and very near it."""


@dataclass(frozen=True)
class Fit:
    """A coded tensor, measured against the original."""

    coded: Coded
    signal: float
    noise: float

    @property
    def qsnr(self) -> float:
        return qsnr_of(self.signal, self.noise)


Overhead = Callable[[int, bool], int]
"""The bytes that a container adds, given the width and whether the form is sparse."""


def check_bits(bits: object) -> int:
    """Return `bits` if it is a codebook width."""
    if isinstance(bits, bool) or not isinstance(bits, int | np.integer) or not 1 <= bits <= 8:
        raise OptionError(f"bits is {bits!r}. Give a whole number from 1 to 8.")
    return int(bits)


class Fitter:
    """Sorts one tensor once, then fits it any number of ways."""

    def __init__(
        self, values: Array, options: FitOptions | None = None, overhead: Overhead | None = None
    ) -> None:
        self.values, self.options = values, options or FitOptions()
        self._overhead = overhead or (lambda bits, sparse: 0)
        self._flat = values.reshape(-1)
        self.ordered = np.empty(values.size, np.float32)
        """The values after the threshold, sorted."""
        self._cut_noise = 0.0
        for start, original, kept in self._chunks():
            self.ordered[start : start + CHUNK] = kept
            if self.options.threshold:
                self._cut_noise += signal_and_noise(original, kept)[1]
        self.ordered.sort()
        if not values.size or not np.isfinite(self.ordered[[0, -1]]).all():
            raise DataError(
                "a codebook needs finite values within float32's range, but the tensor is empty "
                "or holds NaN or infinity. Leave this tensor out."
            )
        self.pruned = self._count(0.0) >= (1 if self._cut_noise else COMMON_SHARE * values.size)
        self._common = 0.0 if self.pruned else self._most_frequent()
        self.bins = Bins.of_sorted(self.ordered, isolate=self._common)
        self.kmeans = KMeans(self.bins, pin_zero=self.pruned)
        self.signal = float(self.bins.spread.sum() + self.bins.weight @ self.bins.mean**2)
        self.signal += self._cut_noise

    def at_bits(self, bits: int) -> Fit:
        """The codebook of `bits` bits, dense or sparse, whichever takes fewer bytes."""
        return self.apply(min(self.forms(check_bits(bits)), key=_by_bytes))

    def at_clusters(self, count: int) -> Fit:
        """The codebook of `count` levels in all, in the form that takes the fewest bytes."""
        forms = [*self._dense(count), *self._sparse(count - 1)]
        least = min(form.noise for form in forms)
        return self.apply(min((f for f in forms if f.noise <= 1.1 * least), key=_by_bytes))

    def at_qsnr(self, target: float) -> Fit:
        """The smallest codebook that reaches `target` dB, or else the one that comes nearest."""
        candidates: list[FittedCodebook] = []
        best_bytes = math.inf
        for bits in range(1, 9):
            if self._fewest_bytes(bits) >= best_bytes:
                break
            for form in self.forms(bits):
                estimate = qsnr_of(self.signal, form.noise)
                if estimate >= target - _ESTIMATE_SLACK:
                    candidates.append(form)
                if estimate >= target + _ESTIMATE_SLACK:
                    best_bytes = min(best_bytes, form.nbytes)
        for form in sorted(candidates, key=_by_bytes):
            fit = self.apply(form)
            if fit.qsnr >= target:
                return fit
        return self.apply(min(self.forms(8), key=lambda form: (form.noise, form.nbytes)))

    def forms(self, bits: int) -> list[FittedCodebook]:
        """Every allowed form of at most `bits` bits. Few distinct values narrow the width."""
        return [*self._dense(2**bits), *self._sparse(2**bits)]

    def apply(self, form: FittedCodebook) -> Fit:
        """Give each element its level, and measure the real error."""
        levels = self._decoded(form.table)
        special, slot = form.special, -1
        if special is not None and not form.exact_special:
            slot = int(np.searchsorted(levels, special))
            levels = np.insert(levels, slot, special)
        indices = np.empty(self._flat.size, np.uint8)
        flags = np.empty(0 if special is None else self._flat.size, bool)
        filled, signal, noise = 0, 0.0, 0.0
        for start, original, kept in self._chunks():
            found = nearest_level(kept, levels)
            decoded = levels.take(found)
            if special is not None:
                stored = kept != special if form.exact_special else found != slot
                flags[start : start + CHUNK] = stored
                decoded[~stored] = special
                found = found[stored] if form.exact_special else (found - (found > slot))[stored]
            indices[filled : filled + found.size] = found
            filled += found.size
            sums = signal_and_noise(original, decoded)
            signal, noise = signal + sums[0], noise + sums[1]
        coded = Coded(
            self.values.shape,
            self.values.dtype,
            form.bits,
            form.table,
            indices if special is None else indices[:filled].copy(),
            flags=None if special is None else flags,
            special=special or 0.0,
        )
        return Fit(coded, signal, noise)

    def _dense(self, count: int) -> Iterator[FittedCodebook]:
        if self.options.sparse != "always" and count <= 256:
            table = self._table(self.kmeans.centroids(count))
            yield self._form(table, self.bins.error(self._decoded(table)))

    def _sparse(self, count: int) -> Iterator[FittedCodebook]:
        """Forms with `count` levels beside the special value."""
        if self.options.sparse == "never":
            return
        count = max(count, 1)
        if self._rest is not None:
            table, bins = self._table(self._rest.centroids(count)), self._rest.bins
            noise = bins.error(self._decoded(table))
            yield self._form(table, noise, self._common, int(bins.edges[-1]), exact=True)
        if self._rest is None or not self.pruned:
            # The special value is the centroid of the fullest cluster.
            centroids = self.kmeans.centroids(count + 1)
            slot = int(np.argmax(np.bincount(self.bins.nearest(centroids), self.bins.weight)))
            special = float(self._representable(centroids[slot : slot + 1])[0])
            table = self._table(np.delete(centroids, slot) if centroids.size > 1 else centroids)
            levels = np.sort(np.append(self._decoded(table), np.float32(special)))
            stored = int(self.bins.weight[levels[self.bins.nearest(levels)] != special].sum())
            yield self._form(table, self.bins.error(levels), special, stored)

    @cached_property
    def _rest(self) -> KMeans | None:
        """The clusterings of all but the most frequent value, if there is such a value."""
        if self._common is None or self.bins.mean.size == 1:
            return None
        return KMeans(self.bins.without(self._common))

    def _form(
        self,
        table: Codebook,
        noise: float,
        special: float | None = None,
        stored: int | None = None,
        exact: bool = False,
    ) -> FittedCodebook:
        bits = max((table.stored.size - 1).bit_length(), 1)
        nbytes = payload_bytes(self._flat.size, bits, table, stored)
        nbytes += self._overhead(bits, special is not None)
        return FittedCodebook(bits, table, special, exact, nbytes, noise + self._cut_noise)

    def _fewest_bytes(self, bits: int) -> float:
        """A bound on every form from this width up, as clusters only get smaller."""
        if self._common is not None:
            return 0
        fullest = np.diff(self.bins.edges[self.kmeans.cuts(2 ** (bits - 1))]).max()
        size = self._flat.size
        return float(min(size * bits, size + (size - fullest) * bits) / 8)

    def _table(self, centroids: Array) -> Codebook:
        bits = self.options.table_bits
        if self.values.dtype == np.float16:
            bits = min(bits, 16)
        return Codebook.of(centroids if bits == 8 else self._representable(centroids), bits)

    def _decoded(self, table: Codebook) -> Array:
        return self._representable(table.levels[0])

    def _representable(self, levels: Array) -> Array:
        return levels.astype(np.float32).astype(self.values.dtype).astype(np.float32)

    def _chunks(self) -> Iterator[tuple[int, Array, Array]]:
        """Runs of the original values, each with its float32 form after the threshold."""
        for start in range(0, self._flat.size, CHUNK):
            original = self._flat[start : start + CHUNK]
            with np.errstate(over="ignore"):
                kept = original.astype(np.float32, copy=False)
            if self.options.threshold:
                kept = np.where(np.abs(kept) < self.options.threshold, np.float32(0), kept)
            yield start, original, kept

    def _count(self, value: float) -> int:
        at = np.float32(value)
        return int(np.searchsorted(self.ordered, at, "right") - np.searchsorted(self.ordered, at))

    def _most_frequent(self) -> float | None:
        """The most frequent value if it is common: its run then covers two of these probes."""
        probes = self.ordered[:: max(int(self.ordered.size * COMMON_SHARE / 2), 1)]
        repeated = np.unique(probes[1:][probes[1:] == probes[:-1]])
        return float(max(repeated, key=self._count)) if repeated.size else None


def _by_bytes(form: FittedCodebook) -> tuple[int, float]:
    return form.nbytes, form.noise
