"""A signal: the output is an image or a sound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qanalyze.data.inputs import channel_axis
from qanalyze.evaluate.tasks.columns import Columns
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.metric import SIDES, TaskMetric, fixed
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import Sign
from qanalyze.metrics.figures import Array, qsnr_of
from qanalyze.metrics.task import Estimator
from qanalyze.results.metrics import TaskName

_LEAST_SIDE = 8
_LEAST_FRAME = 64
"""The fewest values in an output that is recognised as sound by its name, such as a frame."""
_LEAST_SOUND = 2000
"""The fewest values in an output that is recognised as a waveform by its values alone."""
_PEAKS = (1.0, 2.0, 255.0)
"""The usual ranges of pixels: 0 to 1, −1 to 1, and 0 to 255."""
_OVERSHOOT = 1.5
"""A network's pixels may span this many times their range."""
_SMOOTH = 0.5
"""Neighbouring values of an image or a sound have at least this correlation."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Signal(Regression):
    """Graded as regression is. It also gives an image's PSNR, or a sound's SNR."""

    name: ClassVar[TaskName] = "signal"

    peak: float | None = None
    """The range of an image's pixels. None for a sound."""

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        if output.parts > 1:
            return None
        if _is_image(output):
            if evidence.image_size is not None or output.is_named("image|img|pixel|rgb"):
                return Sign("its image")
        elif _is_waveform(output):
            return Sign("its waveform")
        elif output.is_named("audio|wav|sound") and output.shape[-1] >= _LEAST_FRAME:
            return Sign(f"the name {output.name!r}")
        return None

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        task = super().of(output, evidence)
        if not _is_image(output) or not output.values.size:
            return task
        span = float(np.ptp(output.values.astype(np.float64)))
        is_signed = output.values.min() < -0.5
        peaks = (p for p in _PEAKS if span <= _OVERSHOOT * p and (p == 2) == is_signed)
        return replace(task, peak=next(peaks, span))

    def unjudged_columns(self, batch: SampleBatch, tensor: str) -> tuple[int, int] | None:
        """An image's colour channels are each judged. A sound's columns are only times or bands."""
        return None if self.peak is None else super().unjudged_columns(batch, tensor)

    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        found = super().observe(batch, detailed=detailed)
        if self.peak is not None:
            found["peak_energy"] = found["elements"] * self.peak**2
        return found

    @classmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        samples, name = len(columns["sample"]), "psnr" if "peak_energy" in columns else "snr"
        yield from super().metrics(columns)
        if "deviation" not in columns:
            return
        if "reference_rmse" in columns:
            signal = columns.get("peak_energy", columns["target_energy"])
            before, after = (_decibels(signal, columns[f"{side}_rmse"]) for side in SIDES)
            yield TaskMetric(f"target_{name}", samples, before, after)
        between = _decibels(columns.get("peak_energy", columns["energy"]), columns["deviation"])
        yield TaskMetric(name, samples, fixed(math.inf), between)


def _is_image(output: SeenTensor) -> bool:
    shape = output.shape
    if len(shape) != 4 or (axis := channel_axis(shape)) is None:
        return False
    return bool(min(np.delete(shape[1:], axis)) >= _LEAST_SIDE)


def _is_waveform(output: SeenTensor) -> bool:
    """Whether the output is a long row of values around zero, each much like the one before."""
    if output.shape[-1] < _LEAST_SOUND or math.prod(output.shape[1:-1]) > 2:
        return False
    rows = output.rows().astype(np.float64)
    is_centred = abs(rows.mean()) < rows.std()
    return bool(is_centred and (rows[:, 1:] * rows[:, :-1]).sum() > _SMOOTH * (rows**2).sum())


def _decibels(signal: Array, noise: Array) -> Estimator:
    return lambda weights: qsnr_of(float(weights @ signal), float(weights @ noise))
