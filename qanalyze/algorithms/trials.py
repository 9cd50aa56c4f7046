"""Measuring at the model's output what quantizing single nodes does, on a few samples."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from qanalyze.data import Dataset
from qanalyze.data.split import evenly_spaced
from qanalyze.errors import ModelError
from qanalyze.evaluate.cost import costs_of
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.references import ReferenceOutputs
from qanalyze.evaluate.screening import estimate_noises
from qanalyze.evaluate.variants import Variant, VariantRunner, require_kept
from qanalyze.execute.resuming import NodeSession
from qanalyze.graph.operators import operator
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe

K = TypeVar("K")
_MOST_MEASURED = 24
_LEAST_SCREENED = 8  # the fewest samples that single nodes are tried on, at the full effort
_MOST_SCREENED = 64
SCREEN_WORK = 2.5e11
"""The multiply-accumulates that trying one change on every node should take in all."""
QUICK_SCREEN_WORK = 4e10
_SESSION_WORK = 3e6
"""The cost of running one more session, in multiply-accumulates."""


def gain_from(noise: float, saved: float) -> float:
    """The dB gained by removing `saved` from `noise`, capped at 20 as noises add only roughly."""
    return -10 * math.log10(max(1 - saved / noise, 0.01)) if noise else 0.0


class OutOfTimeError(Exception):
    """The time limit has passed."""


@dataclass
class Deadline:
    """The time at which work must stop, on the clock of `time.monotonic`."""

    at: float = math.inf

    def check(self) -> None:
        """Raise if the time is up."""
        if time.monotonic() > self.at:
            raise OutOfTimeError


class RecipeTrials:
    """Runs variants of a model in which each quantized node has a session of its own."""

    def __init__(
        self,
        evaluator: Evaluator,
        recipe: Recipe,
        data: Dataset,
        simulator: Simulator,
        deadline: Deadline | None = None,
        effort: float | None = None,
    ) -> None:
        """Whole models are measured on `data`, and so are single nodes.

        With an `effort`, single nodes get only as many samples as that many multiply-accumulates
        allow for trying something on every node.
        """
        self.evaluator, self.context, self.simulator = evaluator, evaluator.context, simulator
        self.data, self.calib, self._effort = data, simulator.data, effort
        self.deadline = deadline or Deadline()
        self._references = ReferenceOutputs(evaluator, data)
        self.costs = costs_of(self.context, self.calib)
        self.first_recipe, self.first_plan = simulator.complete(recipe)
        require_kept(simulator, self.first_plan, evaluator.names)
        self._index_simulator()
        self.work = self.costs.work + _SESSION_WORK * (len(self.first_plan.units) + 1)
        """The time of one sample's run, in multiply-accumulates."""

    def check(self) -> None:
        """Raise if the time is up."""
        self.deadline.check()

    @cached_property
    def first_evaluation(self) -> Evaluation:
        """The measurement of the whole model under the first recipe."""
        try:
            return self.measure(self.first_recipe, self.first_plan)
        except ModelError:
            # If converting the opset is the cause, this raises an error that says so.
            self.simulator.converted(self.first_plan.opset)
            raise

    def simulator_for(self, recipe: Recipe) -> Simulator:
        """A simulator with the recipe's adjustments."""
        same = recipe.adjustments == self.simulator.adjustments
        return self.simulator if same else Simulator(self.context, recipe, self.calib)

    def use(self, recipe: Recipe) -> None:
        """Switch the simulator and the runner to the float model as `recipe` adjusts it."""
        if (simulator := self.simulator_for(recipe)) is not self.simulator:
            simulator.calibration.adopt(self.simulator.calibration.known)
            self.simulator = simulator
            self._index_simulator()

    def complete(self, recipe: Recipe) -> tuple[Recipe, QuantPlan]:
        """Switch to a recipe, and calibrate what it lacks."""
        self.check()
        self.use(recipe)
        return self.simulator.complete(recipe)

    def measure(self, recipe: Recipe, plan: QuantPlan, data: Dataset | None = None) -> Evaluation:
        """Measure the whole model under the recipe in use, on `data` or else on `self.data`."""
        whole, label = self.runner.variant(plan.units, recipe), "Measuring a candidate"
        if data is None:
            return self.runner.measure(whole, [whole], self._references, label, whole)[0]
        references = ReferenceOutputs(self.evaluator, data, keep=False)
        return self.runner.measure(whole, [whole], references, label)[0]

    def screen(self, variants: Mapping[K, Variant], label: str) -> dict[K, float]:
        """The output noise of variants that are float but for a few nodes."""
        evaluations = self.runner.measure({}, list(variants.values()), self._screened, label, {})
        return {key: found.noise for key, found in zip(variants, evaluations, strict=True)}

    @staticmethod
    def measures_all(variants: int) -> bool:
        """Whether this many variants are as quick to measure as to estimate."""
        return variants <= _MOST_MEASURED

    def estimate(self, variants: Mapping[K, Variant]) -> dict[K, float]:
        """Like `screen`, but the noises are only estimated if there are many variants."""
        if self.measures_all(len(variants)):
            return self.screen(variants, "Weighing each node")
        return estimate_noises(self.runner, variants, self._screened)

    def alone(
        self, trials: Mapping[K, tuple[NodeQuantConfig, Recipe]], label: str
    ) -> dict[K, float]:
        """Measure the output noise with only one unit quantized, for each trial.

        Results are cached.
        """
        variants = {key: self.runner.variant([unit], how) for key, (unit, how) in trials.items()}
        sessions = {key: tuple(variant.values()) for key, variant in variants.items()}
        new = {sessions[key]: variants[key] for key in trials if sessions[key] not in self._alone}
        self._alone |= self.screen(new, label)
        return {key: self._alone[sessions[key]] for key in trials}

    def each_alone(
        self, units: Sequence[NodeQuantConfig], recipe: Recipe, label: str
    ) -> dict[str, float]:
        """`alone` for several units under one recipe, by name."""
        return self.alone({unit.name: (unit, recipe) for unit in units}, label)

    def reaching_units(self, plan: QuantPlan) -> list[NodeQuantConfig]:
        """The units that affect an output, without the quantizers that a later unit repeats."""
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

    def _index_simulator(self) -> None:
        self.units = {unit.name: unit for unit in self.simulator.placement.units}
        """The float nodes of each unit, by name."""
        nodes, tensors = {unit.name for unit in self.first_plan.units}, self.evaluator.tensors
        self.runner = VariantRunner(self.simulator, nodes, tensors, self.check)
        self._alone: dict[tuple[NodeSession, ...], float] = {}

    @cached_property
    def _screened(self) -> ReferenceOutputs:
        """The batches to try single nodes on: the noisiest, which set the QSNR, and some others."""
        if (effort := self._effort) is None:
            return self._references
        count = len(self.data)
        samples = 2 * effort / max(self.work * len(self.first_plan.units), 1)
        samples = min(max(samples, _LEAST_SCREENED * effort / SCREEN_WORK), _MOST_SCREENED)
        wanted = min(math.ceil(count / 2), math.ceil(samples * count / self.data.samples))
        ranked = np.argsort(-self.first_evaluation.batch_noises, kind="stable").tolist()
        noisiest, rest = ranked[: wanted // 2], ranked[wanted // 2 :]
        others = evenly_spaced(len(rest), wanted - len(noisiest))
        return self._references.subset(sorted(noisiest + [rest[at] for at in others]))


def sharing_groups(
    simulator: Simulator, units: Sequence[NodeQuantConfig]
) -> list[list[NodeQuantConfig]]:
    """Group the units that store the same weight, even if one of them reads it transposed."""
    groups: dict[str, list[NodeQuantConfig]] = {}
    for unit in units:
        key = simulator.placement.sharing.first_with(unit.name) if unit.weights else unit.name
        groups.setdefault(key, []).append(unit)
    return list(groups.values())
