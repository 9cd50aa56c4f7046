"""The running sums of a model's outputs, and every figure that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from qanalyze.evaluate.tasks.accumulator import MetricAccumulator
from qanalyze.metrics.figures import Array
from qanalyze.metrics.means import RunningMean
from qanalyze.metrics.merging import Mergeable, unchanged
from qanalyze.metrics.parts import PartSums
from qanalyze.metrics.sums import ErrorSums
from qanalyze.results.figures import OutputRow

RUINED = 10.0
"""The noise, as a multiple of the signal, of an output that is broken or cannot be compared."""


@dataclass(eq=False)
class OutputSums(Mergeable):
    """Running sums for one output."""

    plain: ErrorSums = field(default_factory=ErrorSums)
    optimized: ErrorSums = field(default_factory=lambda: ErrorSums(per_channel=False))
    equal: int = 0
    compared: int = 0
    optimizer_error: str | None = None
    answers: RunningMean = field(default_factory=RunningMean)
    """For an output that is not float: the share of equal elements, with the model as deployed."""

    def row(self, name: str, is_float: bool) -> OutputRow:
        """The figures so far."""
        if not is_float:
            share = self.equal / self.compared if self.compared and not self.plain.problem else None
            reason = self.plain.problem or "not a float tensor"
            high = None if self.answers.mean is None else self.answers.share_interval()[1]
            return OutputRow(
                name=name,
                is_float=False,
                agreement=share,
                agreement_high=high,
                not_comparable=reason,
            )
        optimized = None if self.optimizer_error else self.optimized.qsnr
        return OutputRow(name=name, qsnr_optimized=optimized, **vars(self.plain.figures()))


@dataclass(eq=False)
class Evaluation(Mergeable):
    """The sums of one model against the float model, over any number of batches. They can merge."""

    sums: dict[str, OutputSums]
    floats: Sequence[str]
    """The outputs that have a QSNR."""
    energies: list[Array] | None = None
    """If requested, the signal and the noise of each of `errors`, batch by batch."""
    task: MetricAccumulator | None = None
    task_optimized: MetricAccumulator | None = None
    deciding: dict[str, ErrorSums] = field(default_factory=dict)
    """For a search: the errors of the verdict's tensors that are not simply outputs."""
    varying: dict[str, PartSums] = field(default_factory=dict)
    """The verdict's tensors that are measured by what varies between samples, in their worst
    part."""
    watched: dict[str, PartSums] = field(default_factory=dict)
    """Other tensors that are measured like `varying`. They count in `noise`, but a target in dB
    does not apply to them."""
    merge_rules: ClassVar = {
        "floats": unchanged,
        "energies": lambda a, b: a if a is None else a + b,
    }

    def rows(self) -> list[OutputRow]:
        """The figures of each output."""
        return [sums.row(name, name in self.floats) for name, sums in self.sums.items()]

    def optimized(self) -> Self:
        """The evaluation of the same model under onnxruntime's default optimisations."""
        sums = {
            name: OutputSums(ErrorSums() if both.optimizer_error else both.optimized)
            for name, both in self.sums.items()
        }
        return type(self)(sums, self.floats, task=None if self.notes else self.task_optimized)

    @property
    def optimizer_error(self) -> str | None:
        """Why the model fails under onnxruntime's default options, if it does."""
        return next(filter(None, (sums.optimizer_error for sums in self.sums.values())), None)

    @property
    def notes(self) -> list[str]:
        """What to tell the user if the model fails under onnxruntime's default options."""
        errors = dict.fromkeys(sums.optimizer_error for sums in self.sums.values())
        return [f"With onnxruntime's default optimisations, {error}" for error in errors if error]

    @property
    def problem(self) -> str | None:
        """Why a float output cannot be compared, if so."""
        problems = ((name, self.sums[name].plain.problem) for name in self.floats)
        return next((f"{name}: {problem}" for name, problem in problems if problem), None)

    @property
    def qsnr(self) -> float | None:
        """The QSNR of the worst float output. None if any of them has no QSNR."""
        return least([self.sums[name].plain.qsnr for name in self.floats])

    @property
    def worst(self) -> float | None:
        """The least QSNR among the float outputs and the deciding tensors."""
        return least([sums.qsnr for sums in self.errors[: self._gated]])

    @property
    def worst_noise(self) -> float:
        """The greatest of `noises`, among the tensors that a target in dB applies to."""
        return max(self.noises[: self._gated])

    @property
    def worst_deciding(self) -> float | None:
        """The least QSNR of the tensors that a verdict's grade rests on, including `watched`."""
        others = self.errors[len(self.floats) :]
        return least([sums.qsnr for sums in others or self.errors])

    @property
    def _gated(self) -> int:
        return len(self.floats) + len(self.deciding) + len(self.varying)

    @property
    def cos(self) -> float | None:
        """The least cosine of the float outputs, or of the deciding tensors if there are none."""
        errors = [self.sums[name].plain for name in self.floats] or self.deciding.values()
        return least([s.figures().cos if s.noise < math.inf else None for s in errors])

    @property
    def noises(self) -> list[float]:
        """Noise over signal for each of `errors`, up to RUINED."""

        def share(sums: ErrorSums | PartSums) -> float:
            if sums.problem or (sums.noise and not sums.noise < RUINED * sums.signal):
                return RUINED
            return sums.noise and sums.noise / sums.signal

        return list(map(share, self.errors))

    @property
    def noise(self) -> float:
        """One figure for the noise, in which separate causes roughly add up.

        `noises` is summed over the outputs, over the deciding tensors, and over the tensors that
        are measured by what varies. This is the greatest of those three sums.
        """
        ends = np.cumsum([len(self.floats), len(self.deciding)])
        return max(float(group.sum()) for group in np.split(np.array(self.noises), ends))

    @property
    def batch_noises(self) -> Array:
        """Each batch's squared error over all outputs."""
        return np.array([energies[:, 1].sum() for energies in self.energies or ()])

    @property
    def relative_variance(self) -> float:
        """The variance of the total noise over its square.

        It is near 1 if one batch causes it all.
        """
        errors = self.batch_noises
        total = errors.sum()
        return float(np.sum((errors / total) ** 2) - 1 / len(errors)) if 0 < total < math.inf else 0

    @property
    def standard_error(self) -> float:
        """The relative standard error of the worst output's noise over signal."""
        noises = self.noises
        worst = int(np.argmax(noises))
        if not self.energies or not 0 < noises[worst] < RUINED:
            return 0.0
        signal, noise = np.array([energies[worst] for energies in self.energies]).T
        return float(np.linalg.norm(noise - noises[worst] * signal) / noise.sum())

    @property
    def errors(self) -> list[ErrorSums | PartSums]:
        """The sums of the float outputs, then those of `deciding`, `varying` and `watched`."""
        outputs = (self.sums[name].plain for name in self.floats)
        return [*outputs, *self.deciding.values(), *self.varying.values(), *self.watched.values()]


def gain(before: float | None, after: float | None) -> float | None:
    """The dB gained from one QSNR to another. It is 0 if both are infinite."""
    if before is None or after is None:
        return None
    return 0.0 if before == after else after - before


def least(figures: Sequence[float | None]) -> float | None:
    """The least of some figures. None if there are none, or if one is missing."""
    known = [figure for figure in figures if figure is not None]
    return min(known) if known and len(known) == len(figures) else None
