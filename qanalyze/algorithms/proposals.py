"""Changes that cost next to nothing at run time, and that helped when tried on single nodes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from qanalyze.evaluate.evaluation import Evaluation, gain
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.tune import Change

_LEAST_SAVING = 0.05
"""A change must remove this share of its nodes' noise. Less may be chance."""
_LEAST_GAIN = 0.05
"""The dB that changes must promise together to be worth measuring."""


@dataclass(frozen=True)
class Proposal:
    """One change, and how to make it."""

    change: Change
    apply: Callable[[Recipe], Recipe]


@dataclass(frozen=True)
class NoiseThreshold:
    """Decides which falls in the noise of single nodes are worth a change."""

    total: float
    """The whole model's output noise on the screened samples."""
    least: float
    """A saving that is negligible beside the total."""

    def gain(self, before: float, after: float) -> float | None:
        """The dB that the model should gain. None if the saving is too small to count."""
        helps = before - after > max(_LEAST_SAVING * before, self.least)
        return gain_from(self.total, before - after) if helps else None


def gain_from(noise: float, saved: float) -> float:
    """The dB gained if `saved` of `noise` went. Noises add only roughly, so it is 20 at most."""
    return -10 * math.log10(max(1 - saved / noise, 0.01)) if noise else 0.0


def combinations(
    proposals: Iterable[Proposal], recipe: Recipe
) -> Iterator[tuple[Recipe, list[Change]]]:
    """The recipes worth measuring whole: with every proposal, then with the better half."""
    ranked = sorted(proposals, key=lambda proposal: -(proposal.change.gain or 0))
    for count in dict.fromkeys([len(ranked), math.ceil(len(ranked) / 2)]):
        changed, changes = recipe, [proposal.change for proposal in ranked[:count]]
        if sum(change.gain or 0 for change in changes) < _LEAST_GAIN:
            return
        for proposal in ranked[:count]:
            changed = proposal.apply(changed)
        yield changed, changes


def improves(before: Evaluation, after: Evaluation) -> bool:
    """Whether a whole model has less noise, and its worst output is no worse."""
    return after.noise < before.noise and (gain(before.qsnr, after.qsnr) or 0) >= 0
