"""Clipping: giving up a tensor's rarest values for finer steps in the rest.

1. From each tensor's histogram on the training samples, take the range of least squared error.
   Values that the tensor's readers cannot tell apart count as one.
2. Propose it if it also lowers the squared error of the validation samples.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from qanalyze.algorithms.layers import WIDEST_REPAIRED
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.calibration.calibration import Statistic
from qanalyze.calibration.ranges import TensorHistogram
from qanalyze.quant.calibrators import choose_range, reaching, squared_errors
from qanalyze.recipes.formats import Format
from qanalyze.recipes.recipe import Range
from qanalyze.results.steps import Action

_FAR_OUTSIDE = 4
"""With `outliers`, a range is clipped only if it is this many times as wide as the new one."""


@dataclass(frozen=True, kw_only=True)
class Clipping(Step):
    """Narrows the ranges of activations."""

    name: ClassVar[str] = "clipping"
    action: ClassVar[Action] = "calibrate"

    min_gain: float = 0.7
    """Other data may exceed a narrow range, so a small gain is not worth the risk."""
    hard_allowance: float = 1.2
    """For a recipe that `is_hard`, `min_gain` is lowered by this many dB. `LayerFit` repairs such a
    model later, and until then its other errors hide what clipping gains."""
    min_saving: float = 0.1
    """The share of a tensor's squared error that a new range must remove."""
    max_extra_work: float = 3e10
    """A tensor that an earlier step has rescaled needs another pass for its histogram. It is left
    alone if that would take more multiply-accumulates than this, unless it has under 8 bits."""
    outliers: bool = False
    """Cut off rare values that lie far outside all the others, instead of minimising the squared
    error. That raises the tensor's own error, and helps only if the model ignores those values, as
    it does after a Tanh."""

    def needed_gain(self, state: ModelState) -> float:
        return self.min_gain - (self.hard_allowance if state.recipe.is_hard else 0)

    def statistics(self, state: ModelState) -> Iterable[Statistic[Any]]:
        return map(TensorHistogram, self._clippable(state))

    def propose(self, state: ModelState) -> Proposal:
        recipe, parts, ranges = state.recipe, state.gather(self.statistics(state)), {}
        calibrator = "percentile" if self.outliers else "mse"
        for name, format in self._clippable(state).items():
            train, validation = (part[TensorHistogram(name)] for part in parts)
            if train.total == train.zeros or validation.total == validation.zeros:
                continue
            if (limits := recipe.read_ranges.get(name)) is not None:
                train, validation = train.clipped(*limits), validation.clipped(*limits)
            old = recipe.ranges[name]
            low, high = old.bounds(format)
            new = choose_range(train, format, calibrator)
            before, after = squared_errors(validation, format, [(low, high), new])
            new = new if limits is None else reaching(new, limits, format)
            is_far = high - low > _FAR_OUTSIDE * (new[1] - new[0])
            if is_far if self.outliers else after < (1 - self.min_saving) * before:
                ranges[name] = Range(*new, format.bits, old.seen or (old.low, old.high))
        return Proposal(replace(recipe, ranges=recipe.ranges | ranges), list(ranges), calibrator)

    def _clippable(self, state: ModelState) -> dict[str, Format]:
        """The tensors whose range may be clipped, each with the narrowest format that uses it."""
        is_slow = state.simulator.divided and (
            state.costs.work * state.samples.all.samples > self.max_extra_work
        )
        quantizers = sorted(state.plan.quantizers, key=lambda quantizer: -quantizer.format.bits)
        return {
            q.source: q.format
            for q in quantizers
            if q.format.is_static_int and q.format.bits <= WIDEST_REPAIRED and not q.fixed
            # With fewer than 8 bits, clipping gains too much to leave out.
            if not (is_slow and q.source in state.simulator.divided and q.format.bits >= 8)
        }
