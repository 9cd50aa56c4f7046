"""The exact integer sums of a convolution or a product, and how many overflow an accumulator.

Operands are integers less their zero points, held in float arrays. BLAS adds them exactly as long
as no partial sum passes 2^24 in float32 or 2^53 in float64, so the bound picks the type.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qanalyze.metrics.figures import Array
from qanalyze.metrics.merging import Mergeable

Span = tuple[int, int]
"""The least and the greatest integer of an operand. It includes 0."""

_PATCH_ELEMENTS = 1 << 20
"""A convolution unrolls this many input values at a time."""


def exact_type(bound: float) -> type[Any]:
    """The fastest type that holds every integer up to `bound`."""
    return np.float32 if bound <= 2**24 else np.float64 if bound <= 2**53 else np.int64


@dataclass(frozen=True)
class Product:
    """Conv, ConvTranspose, Gemm or MatMul, with ONNX's attributes. Empty lists are defaults."""

    op: str
    group: int = 1
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    output_padding: Sequence[int] = ()
    output_shape: Sequence[int] = ()
    transposed: tuple[bool, bool] = (False, False)

    @property
    def convolves(self) -> bool:
        """Whether its output channels lie on axis 1, ahead of spatial axes."""
        return self.op in ("Conv", "ConvTranspose")

    def dots(self, x: Array, w: Array) -> Array:
        """Σ x·w for each output element, in the operands' type."""
        if self.op == "Conv":
            return self._convolve(x, w)
        if self.op == "ConvTranspose":
            return self._scatter(x, w)
        return np.asarray(self._oriented(x, 0) @ self._oriented(w, 1))

    def reach(self, fixed: Array, index: int, spans: Sequence[Span]) -> tuple[Array, Array]:
        """The least and greatest sums when operand `index` is `fixed` and the other is free.

        The other stays within one of `spans`. Both arrays broadcast against the output.
        """
        ups, downs = (self._totals(part(fixed, 0), index) for part in (np.maximum, np.minimum))
        least = np.min([ups * low + downs * high for low, high in spans], axis=(0, 1))
        most = np.max([ups * high + downs * low for low, high in spans], axis=(0, 1))
        return np.asarray(least), np.asarray(most)

    def _totals(self, terms: Array, index: int) -> Array:
        """For each set of terms that can meet in one output element, their sum by channel."""
        if not self.convolves:
            terms = self._oriented(terms, index)
            axis = -1 if index == 0 or terms.ndim == 1 else -2
            return np.asarray(terms.sum(axis, np.float64, keepdims=terms.ndim > 1))[None]
        spatial = (1,) * (terms.ndim - 2)
        if self.op == "Conv":
            return np.reshape(terms.reshape(len(terms), -1).sum(1, np.float64), (1, -1, *spatial))
        taps = terms.reshape(self.group, -1, *terms.shape[1:]).sum(1, np.float64)
        phases: dict[tuple[int, ...], Any] = {}
        strides, dilations = self._steps(len(spatial))
        for tap in np.ndindex(terms.shape[2:]):
            phase = tuple(k * d % s for k, d, s in zip(tap, dilations, strides, strict=True))
            phases[phase] = phases.get(phase, 0) + taps[(..., *tap)]
        return np.reshape(list(phases.values()), (len(phases), -1, *spatial))

    def _oriented(self, operand: Array, index: int) -> Array:
        return operand.T if self.transposed[index] else operand

    def _steps(self, rank: int) -> tuple[Sequence[int], Sequence[int]]:
        return self.strides or [1] * rank, self.dilations or [1] * rank

    def _margins(self, totals: Sequence[int] | None, rank: int) -> list[tuple[int, int]]:
        """The padding before and after each axis: `totals` shared out, or else `pads`."""
        if totals is None:
            pads = self.pads if self.pads and self.auto_pad != "VALID" else [0] * 2 * rank
            return list(zip(pads[:rank], pads[rank:], strict=True))
        halves = [(max(total, 0) // 2, max(total, 0) - max(total, 0) // 2) for total in totals]
        return halves if self.auto_pad == "SAME_UPPER" else [(b, a) for a, b in halves]

    def _convolve(self, x: Array, w: Array) -> Array:
        rank = x.ndim - 2
        strides, dilations = self._steps(rank)
        extents = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=True)]
        axes = zip(x.shape[2:], strides, extents, strict=True)
        same = [(math.ceil(size / s) - 1) * s + extent - size for size, s, extent in axes]
        margins = self._margins(same if self.auto_pad.startswith("SAME") else None, rank)
        if np.any(margins):
            x = np.pad(x, [(0, 0), (0, 0), *margins])
        windows = sliding_window_view(x, tuple(extents), tuple(range(2, x.ndim)))
        windows = _spatial(windows, (slice(None, None, step) for step in (*strides, *dilations)))
        places, taps = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
        patches = windows.transpose(0, 1, *taps, *places)
        sums = np.empty((len(x), len(w), *windows.shape[2 : 2 + rank]), x.dtype)
        filters = w.reshape(self.group, len(w) // self.group, -1)
        for sample, rows in _bands(sums.shape, math.prod(patches.shape[1:])):
            band = _spatial(patches[sample], [rows, *[slice(None)] * (rank - 1)])
            part = filters @ np.ascontiguousarray(band).reshape(self.group, filters.shape[2], -1)
            sums[sample, :, rows] = part.reshape(len(w), -1, *sums.shape[3:])
        return sums

    def _scatter(self, x: Array, w: Array) -> Array:
        rank, sizes = x.ndim - 2, x.shape[2:]
        strides, dilations = self._steps(rank)
        extra = self.output_padding or [0] * rank
        full = [
            (size - 1) * s + (k - 1) * d + 1 + more
            for size, s, k, d, more in zip(
                sizes, strides, w.shape[2:], dilations, extra, strict=True
            )
        ]
        wanted = list(self.output_shape[-rank:])
        if not wanted and self.auto_pad.startswith("SAME"):
            wanted = [
                min(size * s, most) for size, s, most in zip(sizes, strides, full, strict=True)
            ]
        totals = [a - b for a, b in zip(full, wanted, strict=True)] if wanted else None
        margins = self._margins(totals, rank)
        full = [max(pair) for pair in zip(full, wanted or full, strict=True)]
        sums = np.zeros((len(x), w.shape[1] * self.group, *full), x.dtype)
        grouped = x.reshape(len(x), self.group, -1, math.prod(sizes))
        for tap in np.ndindex(w.shape[2:]):
            filters = w[(..., *tap)].reshape(self.group, -1, w.shape[1]).swapaxes(1, 2)
            axes = zip(tap, dilations, sizes, strides, strict=True)
            places = (slice(k * d, k * d + (size - 1) * s + 1, s) for k, d, size, s in axes)
            part = np.ascontiguousarray(filters) @ grouped
            _spatial(sums, places)[...] += part.reshape(len(x), -1, *sizes)
        kept = (slice(a, size - b) for (a, b), size in zip(margins, full, strict=True))
        return _spatial(sums, kept)


def _spatial(array: Array, parts: Iterable[slice]) -> Array:
    """A view that cuts the last axes."""
    index: Any = (..., *parts)
    return np.asarray(array[index])


def _bands(shape: tuple[int, ...], unrolled: int) -> Iterator[tuple[int, slice]]:
    """Each sample, in runs of output rows whose patches stay small."""
    step = max(shape[2] * _PATCH_ELEMENTS // max(unrolled, 1), 1)
    for sample in range(shape[0]):
        for start in range(0, shape[2], step):
            yield sample, slice(start, start + step)


def signed_bits(*arrays: Array) -> int:
    """The width of the narrowest signed register that holds all these integers."""
    ends = [int(end) for array in arrays if array.size for end in (array.min(), array.max())]
    return max(((~end if end < 0 else end).bit_length() + 1 for end in ends), default=1)


@dataclass(eq=False)
class AccumulatorSums(Mergeable):
    """For one product: "dot" is its sum alone, and "acc" that sum with the bias."""

    elements: int = 0
    dot: int = 0
    acc: int = 0
    needed: int = 0
    """The bits that every dot and every acc so far fit in."""
    worst: int = 0
    """The bits that they would fit in whatever the input."""
    problem: str | None = None
    """Why the node has no integer accumulator, if so."""
    merge_rules: ClassVar = {"needed": max, "worst": max}

    def add(self, dots: Array, accs: Array, bits: int) -> None:
        """Count the sums that do not fit `bits`."""
        self.elements += dots.size
        self.dot += self._beyond(dots, bits)
        self.acc += self._beyond(accs, bits)

    def _beyond(self, sums: Array, bits: int) -> int:
        needed = signed_bits(sums)
        self.needed = max(self.needed, needed)
        if needed <= bits:
            return 0
        limit = 1 << bits - 1  # a power of two, and so exact in every float type
        return int(np.count_nonzero((sums >= limit) | (sums < -limit)))
