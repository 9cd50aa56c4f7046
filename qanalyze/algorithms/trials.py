"""Trying changes to a recipe: on single nodes with a few samples, and then on the whole model."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from qanalyze.calibration.calibration import Statistic
from qanalyze.data import Dataset
from qanalyze.data.split import evenly_spaced, thinned
from qanalyze.errors import ModelError
from qanalyze.evaluate.cost import ComputeCosts
from qanalyze.evaluate.evaluation import Evaluation, gain
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.references import ReferenceOutputs
from qanalyze.evaluate.screening import estimate_noises
from qanalyze.evaluate.variants import Variant, VariantRunner, require_kept
from qanalyze.execute.resuming import NodeSession
from qanalyze.graph.operators import operator
from qanalyze.memory import release_memory
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.tune import Change

K = TypeVar("K")
_COUNTED_BATCHES, _MOST_MEASURED = 8, 24
SCREEN_WORK, _LEAST_SCREENED, _MOST_SCREENED = 2.5e11, 8, 64
"""Trying something on every node should take about this many multiply-accumulates."""
QUICK_SCREEN_WORK = 4e10
_ELEMENT_WORK, _SESSION_WORK = 20, 3e6
"""Writing a value, and starting a session, take as long as this many."""
_NEGLIGIBLE = 0.003
"""A saving below this share of the noise that the target allows is not worth a change."""
_MOST_LACKING = 10.0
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
    return after.noise < before.noise and (gain(before.worst, after.worst) or 0) >= 0


class OutOfTimeError(Exception):
    """The time limit has passed."""


class RecipeTrials:
    """What an algorithm needs to find out which of its changes help."""

    def __init__(
        self,
        evaluator: Evaluator,
        recipe: Recipe,
        data: Dataset,
        calib: Dataset,
        effort: float = SCREEN_WORK,
        earlier: "RecipeTrials | None" = None,
    ) -> None:
        """Models are measured on `data`, and `calib` gives their statistics.

        Trying something on every node takes about `effort` multiply-accumulates. The sessions
        of `earlier` trials are taken over if they are for the same model.
        """
        self.evaluator, self.context, self.outputs = evaluator, evaluator.context, evaluator.names
        self.data, self.calib = data, calib
        self.deadline = math.inf
        self.lacking = 0.0
        """The dB that the model must still gain. The more, the smaller the changes that count."""
        self.unsmoothed: dict[str, float] = {}
        """For nodes that may be smoothed, the noise of their weights as they were."""
        self._references = ReferenceOutputs(evaluator, data)
        self.costs = ComputeCosts(self.context, thinned(data, _COUNTED_BATCHES))
        self.simulator = Simulator(self.context, recipe, calib)
        self.first_recipe, self.first_plan = self.simulator.complete(recipe)
        require_kept(self.simulator, self.first_plan, self.outputs)
        self._index_simulator(earlier)
        try:
            self.first_evaluation = self.measure(self.first_recipe, self.first_plan)
        except ModelError:
            self.simulator.converted(self.first_plan.opset)  # it tells if that is the cause
            raise
        self.work: float = sum(self.costs.macs.values())
        """The time of one sample's run, in multiply-accumulates."""
        self.work += _ELEMENT_WORK * sum(self.costs.elements.values())
        self.work += _SESSION_WORK * (len(self.first_plan.units) + 1)
        screened = self._screening_batches(effort)
        self._screened = self._references.subset(screened)
        rest = sorted(set(range(len(data))) - set(screened))
        self.calib_parts = [calib]
        """The calibration data, its first part without the screened samples if that can be."""
        if rest and calib is data:
            self.calib_parts = [data.subset(rest), self._screened.data]

    def check(self) -> None:
        """Raise if the time is up."""
        if time.monotonic() > self.deadline:
            raise OutOfTimeError

    def gather(self, statistics: Iterable[Statistic[Any]], label: str) -> dict[Statistic[Any], Any]:
        """The statistics that an algorithm declares, from one pass over the calibration data."""
        return self.simulator.calibration.gather(statistics, label, self.check)

    def make_room(self) -> None:
        """Ahead of a step that changes every weight: a sizeable model forgets their sessions."""
        if self.context.is_sizeable:
            self._alone.clear()
            self.runner.sessions.forget()
            release_memory()

    def simulator_for(self, recipe: Recipe) -> Simulator:
        """A simulator with the recipe's adjustments."""
        same = recipe.adjustments == self.simulator.adjustments
        return self.simulator if same else Simulator(self.context, recipe, self.calib)

    def use(self, recipe: Recipe) -> None:
        """Have the simulator and the runner hold the float model as `recipe` adjusts it."""
        if (simulator := self.simulator_for(recipe)) is not self.simulator:
            simulator.calibration.adopt(self.simulator.calibration)
            self.simulator = simulator
            self._index_simulator()

    def complete(self, recipe: Recipe) -> tuple[Recipe, QuantPlan]:
        """Switch to a recipe, and calibrate what it lacks."""
        self.check()
        self.use(recipe)
        return self.simulator.complete(recipe)

    def measure(self, recipe: Recipe, plan: QuantPlan, data: Dataset | None = None) -> Evaluation:
        """The whole model of the recipe in use, on `data` or else on `self.data`."""
        whole, label = self.runner.variant(plan.units, recipe), "Measuring a candidate"
        if data is None:
            return self.runner.measure(whole, [whole], self._references, label, whole)[0]
        references = ReferenceOutputs(self.evaluator, data, keep=False)
        return self.runner.measure(whole, [whole], references, label)[0]

    def screen(self, variants: Mapping[K, Variant], label: str) -> dict[K, float]:
        """The output noise of variants that are float but for a few nodes."""
        evaluations = self.runner.measure({}, list(variants.values()), self._screened, label)
        return {key: found.noise for key, found in zip(variants, evaluations, strict=True)}

    @staticmethod
    def measures_all(variants: int) -> bool:
        """Whether so few are measured as quickly as they would be estimated."""
        return variants <= _MOST_MEASURED

    def estimate(self, variants: Mapping[K, Variant]) -> dict[K, float]:
        """`screen`, but only estimated if there are many."""
        if self.measures_all(len(variants)):
            return self.screen(variants, "Weighing each node")
        return estimate_noises(self.runner, variants, self._screened)

    def alone(
        self, trials: Mapping[K, tuple[NodeQuantConfig, Recipe]], label: str
    ) -> dict[K, float]:
        """The output noise with just one unit quantized, for each trial. It is remembered."""
        variants = {key: self.runner.variant([unit], how) for key, (unit, how) in trials.items()}
        sessions = {key: tuple(chain(*variant.values())) for key, variant in variants.items()}
        new = {sessions[key]: variants[key] for key in trials if sessions[key] not in self._alone}
        self._alone |= self.screen(new, label)
        return {key: self._alone[sessions[key]] for key in trials}

    def each_alone(
        self, units: Sequence[NodeQuantConfig], recipe: Recipe, label: str
    ) -> dict[str, float]:
        """`alone` for several units under one recipe, by name."""
        return self.alone({unit.name: (unit, recipe) for unit in units}, label)

    def reaching_units(self, plan: QuantPlan) -> list[NodeQuantConfig]:
        """The units that reach an output, each without the quantizers that a later one repeats."""
        repeated: set[str] = set()
        parts = []
        for unit in reversed(plan.units):
            passes = operator(self.units[unit.name].head).keeps_scale
            inputs = {i: t for i, t in unit.inputs.items() if not (passes and t.source in repeated)}
            outputs = [quantizer for quantizer in unit.outputs if quantizer.source not in repeated]
            repeated.update(quantizer.source for quantizer in unit.inputs.values())
            if self.runner.reaches(unit.name):
                parts.append(replace(unit, inputs=inputs, outputs=outputs))
        return parts[::-1]

    def noise_threshold(self, recipe: Recipe, plan: QuantPlan) -> NoiseThreshold:
        """A model's noise on the screened samples, and the part that is not worth a change."""
        whole = self.runner.variant(plan.units, recipe)
        noise = self.screen({"whole": whole}, "Measuring a candidate")["whole"]
        allowed = 10 ** (-min(max(self.lacking, 0), _MOST_LACKING) / 10)
        return NoiseThreshold(noise, _NEGLIGIBLE * noise * allowed)

    def _index_simulator(self, earlier: "RecipeTrials | None" = None) -> None:
        self.units = {unit.name: unit for unit in self.simulator.placement.units}
        """The float nodes of each unit, by name."""
        nodes, tensors = {unit.name for unit in self.first_plan.units}, self.evaluator.tensors
        self.runner: VariantRunner = VariantRunner(self.simulator, nodes, tensors, self.check)
        if earlier and earlier.simulator.model is self.simulator.model:
            same = earlier.evaluator.tensors == tensors
            self.runner.sessions = earlier.runner.sessions if same else self.runner.sessions
        self._alone: dict[tuple[NodeSession, ...], float] = {}

    def _screening_batches(self, effort: float) -> list[int]:
        """The batches to try single nodes on: the noisiest, which set the QSNR, and some others."""
        count = len(self.data)
        samples = 2 * effort / max(self.work * len(self.first_plan.units), 1)
        samples = min(max(samples, _LEAST_SCREENED * effort / SCREEN_WORK), _MOST_SCREENED)
        wanted = min(math.ceil(count / 2), math.ceil(samples * count / self.data.samples))
        ranked = np.argsort(-self.first_evaluation.batch_noises, kind="stable").tolist()
        noisiest, rest = ranked[: wanted // 2], ranked[wanted // 2 :]
        others = evenly_spaced(len(rest), wanted - len(noisiest))
        return sorted(noisiest + [rest[at] for at in others])


def sharing_groups(
    trials: RecipeTrials, units: Sequence[NodeQuantConfig]
) -> list[list[NodeQuantConfig]]:
    """The units, with those that store one weight together, even if one reads it transposed."""
    groups: dict[str, list[NodeQuantConfig]] = {}
    for unit in units:
        key = (
            trials.simulator.placement.sharing.first_with(unit.name) if unit.weights else unit.name
        )
        groups.setdefault(key, []).append(unit)
    return list(groups.values())
