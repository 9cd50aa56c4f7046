"""Batches with the float model's outputs, and how far other outputs are from those."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qanalyze.analysis.outputs import as_array, is_float_output, is_tappable
from qanalyze.analysis.sensitivity.padding import lengthened
from qanalyze.analysis.simulate import Simulator
from qanalyze.analysis.subject import Subject
from qanalyze.data import Dataset
from qanalyze.errors import ModelError, OptionError, listing
from qanalyze.execute.collect import collect
from qanalyze.execute.frame import Frame
from qanalyze.execute.walk import REFERENCE
from qanalyze.graph.masks import mask_tensors
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import SENTINEL
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.placement import Plan
from qanalyze.rewrite.fusion import foldable_norm

RUINED = 10.0
"""The noise, as a multiple of the signal, of an output that is broken or cannot be compared."""
_KEPT_BYTES = 1 << 27


def judged_outputs(subject: Subject, patterns: str | Sequence[str] | None) -> list[str]:
    """The float ones among the outputs, or among the tensors that `--output` picks."""
    chosen = subject.outputs(patterns)
    names = [n for n in chosen if is_float_output(subject, n) and is_tappable(subject, n)]
    if not names:
        raise ModelError(
            f"there is no float tensor to judge among {listing(chosen)}. Pick one, such as the "
            "scores ahead of an ArgMax, with --output."
        )
    return names


def require_kept(simulator: Simulator, plan: Plan, names: Sequence[str]) -> None:
    """Refuse to judge a tensor that the quantized model does not have."""
    weighted = {unit.name for unit in plan.units if unit.weights}
    heads = (unit.head for unit in simulator.placement.units if unit.name in weighted)
    folded = {name_of(head.outputs[0]) for head in heads if foldable_norm(head)}
    if lost := [n for n in names if n in folded or n not in simulator.reference.values]:
        raise OptionError(
            f"--output picks {listing(lost, 3)}, which the quantized model folds away, rescales or "
            "does not reach. Pick a later tensor."
        )


def gain(before: float | None, after: float | None) -> float | None:
    """The dB from one QSNR to another. From an infinite one to the same, nothing is gained."""
    if before is None or after is None:
        return None
    return 0.0 if before == after else after - before


@dataclass(frozen=True)
class Outcome:
    """The sums of one model's outputs."""

    sums: Sequence[ErrorSums]
    by_batch: Sequence[float] = ()
    """Each batch's squared error, if this model was measured alone."""

    @property
    def qsnr(self) -> float | None:
        """The worst output's. None if one has no figure."""
        return _least([own.qsnr for own in self.sums])

    @property
    def cos(self) -> float | None:
        """Likewise."""
        return _least([own.figures().cos if own.noise < math.inf else None for own in self.sums])

    @property
    def noise(self) -> float:
        """Noise over signal, summed over the outputs. That of separate causes adds up, roughly."""
        figures = (own.qsnr for own in self.sums)
        least = -10 * math.log10(RUINED)
        return sum(RUINED if qsnr is None else 10 ** (-max(qsnr, least) / 10) for qsnr in figures)


def _least(figures: Sequence[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return min(known) if len(known) == len(figures) else None


@dataclass(frozen=True)
class Case:
    """One batch and its true outputs."""

    frame: Frame
    truth: Mapping[str, Any]


class Cases:
    """A dataset with its true outputs. With `keep`, they are remembered if they are small."""

    def __init__(
        self, subject: Subject, data: Dataset, names: Sequence[str], *, keep: bool = True
    ) -> None:
        self.data, self.names = data, names
        self._subject, self._keep = subject, keep
        self._masks = mask_tensors(subject.reference.model.graph)
        self._kept: list[Case] | None = None
        self.lengths: dict[int, int | None] = {}
        """By a batch's first sample, the tokens that are enough to give its figures."""

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Case]:
        if self._kept is not None:
            yield from self._kept
            return
        keys = [(REFERENCE, name) for name in self.names]
        kept: list[Case] = []
        room = _KEPT_BYTES if self._keep else 0
        for found, frame in collect(
            self._subject.reference, keys, self.data, mask=self._subject.mask
        ):
            case = Case(frame, {name: as_array(found[REFERENCE, name]) for name in self.names})
            held = (*case.truth.values(), *frame.batch.feed.values())
            room -= sum(getattr(value, "nbytes", 1) for value in held)
            if room > 0:
                kept.append(case)
            yield case
        self._kept = kept if room > 0 else None

    def subset(self, batches: Sequence[int]) -> Cases:
        """Some of the batches."""
        part = Cases(self._subject, self.data.subset(batches), self.names, keep=self._keep)
        part.lengths = self.lengths
        return part

    def compare(self, case: Case, values: Mapping[str, Any], length: int | None) -> list[ErrorSums]:
        """The sums of one batch, for the outputs of a feed that was cut to `length` tokens."""
        found = [ErrorSums(per_channel=False) for _ in self.names]
        for name, sums in zip(self.names, found, strict=True):
            x, y = case.truth[name], as_array(values[name])
            if x is not None and y is not None:
                floor = SENTINEL if name in self._masks else -np.inf
                sums.add(x, lengthened(y, x.shape, length), case.frame.region(name, x.shape), floor)
        return found
