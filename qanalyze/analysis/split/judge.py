"""Judging a cut model's outputs against the whole model's, and against labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qanalyze.data.labels import IGNORED, Labels
from qanalyze.errors import DataError
from qanalyze.execute.frame import Frame
from qanalyze.metrics.figures import Array
from qanalyze.metrics.region import Region, whole
from qanalyze.metrics.sums import ErrorSums


@dataclass
class Share:
    """Hits among some answers."""

    hits: int = 0
    count: int = 0

    def add(self, found: Array | None, wanted: Array, keep: Array) -> None:
        """Answers of another shape are all misses."""
        self.count += int(np.count_nonzero(keep))
        self.hits += 0 if found is None else int(np.count_nonzero((found == wanted) & keep))

    @property
    def share(self) -> float | None:
        return self.hits / self.count if self.count else None


@dataclass
class Score:
    """Running sums for one way of running the model."""

    sums: dict[str, ErrorSums] = field(default_factory=dict)
    agreement: Share = field(default_factory=Share)
    accuracy: Share = field(default_factory=Share)

    @property
    def problem(self) -> str | None:
        found = (f"{name}: {sums.problem}" for name, sums in self.sums.items() if sums.problem)
        return next(found, None)

    @property
    def worst(self) -> ErrorSums | None:
        """The sums of the worst float output. None when one of them cannot be compared."""
        seen = [sums for sums in self.sums.values() if sums.qsnr is not None]
        return None if self.problem else min(seen, key=lambda s: s.qsnr or 0.0, default=None)


class Judge:
    """The whole model's outputs for one batch."""

    def __init__(self, outputs: Mapping[str, Any], frame: Frame) -> None:
        self._outputs = {name: x for name, x in outputs.items() if isinstance(x, np.ndarray)}
        floats = {name: x for name, x in self._outputs.items() if x.dtype.kind == "f"}
        self._regions = {name: frame.region(name, x.shape) for name, x in floats.items()}
        self._batch = frame.batch
        self._labels: Array | None = None
        self._answering = _answering(self._outputs, self._regions)
        self.classes: int | None = None
        """How many scores each answer is picked from."""
        if self._answering is not None:
            name, region = self._answering
            self._answers = self._top(self._outputs[name])
            self._keep = np.ones(self._answers.size, bool)
            if region is not None:
                self._keep, self.classes = region.keep().any(axis=1).reshape(-1), region.shape[1]

    def take_labels(self, labels: Labels) -> None:
        """Find this batch's part of `labels`, which are class numbers."""
        own = labels.values[self._batch.first : self._batch.first + self._batch.size].reshape(-1)
        if self._answering is None or own.size != self._answers.size:
            found = "no answers" if self._answering is None else f"{self._answers.size} answers"
            raise DataError(
                f"{labels.origin} holds {own.size} labels for a batch on which the model gives "
                f"{found}. split needs a score for each class: name them with --output, or leave "
                "--labels out."
            )
        self._labels = own

    def add(self, outputs: Mapping[str, Any], score: Score) -> None:
        """Add one candidate's outputs to its `score`."""
        for name, region in self._regions.items():
            sums = score.sums.setdefault(name, ErrorSums(per_channel=False))
            sums.add(self._outputs[name], outputs[name], region)
        if self._answering is None:
            return
        found = outputs[self._answering[0]]
        comparable = found.shape == self._outputs[self._answering[0]].shape
        answers = self._top(found) if comparable else None
        score.agreement.add(answers, self._answers, self._keep)
        if self._labels is not None:
            score.accuracy.add(answers, self._labels, self._keep & (self._labels != IGNORED))

    def _top(self, output: Array) -> Array:
        region = self._answering and self._answering[1]
        return (output.reshape(region.shape).argmax(axis=1) if region else output).reshape(-1)


def _answering(
    outputs: Mapping[str, Array], regions: Mapping[str, Region]
) -> tuple[str, Region | None] | None:
    """The output that holds the answers: the first float one, or else the first of integers."""
    for name, region in list(regions.items())[:1]:
        shape = outputs[name].shape
        region = whole(shape, -1) if region.axis is None and shape else region
        if region.shape[1] > 1 and 0 not in shape:
            return name, region
    return next(((name, None) for name, x in outputs.items() if x.dtype.kind in "iub"), None)
