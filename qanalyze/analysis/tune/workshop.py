"""What every step of the search works with: the data in parts, a bench, and the models tried."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.sensitivity.bench import Bench, Variant
from qanalyze.analysis.sensitivity.cases import Cases, Outcome, require_kept
from qanalyze.analysis.sensitivity.pieces import Piece
from qanalyze.analysis.simulate import Simulator
from qanalyze.analysis.subject import Subject
from qanalyze.analysis.tune.cost import Costs
from qanalyze.analysis.tune.result import Action, Change, Quality
from qanalyze.analysis.tune.target import Target
from qanalyze.analysis.validate.probe import Probe
from qanalyze.data import Dataset
from qanalyze.graph.operators import operator
from qanalyze.quant.placement import Placed, Plan
from qanalyze.quant.recipe import Recipe

K = TypeVar("K")

_HELD_OUT_EVERY = 4
_MOST_SEARCHED = 512
_COUNTED_BATCHES = 8
_SCREEN_WORK, _LEAST_SCREENED, _MOST_SCREENED = 2.5e11, 8, 64
"""Trying something on every node should take about this many multiply-accumulates."""
_LEAST_SPARE, _MOST_SPARE = 4, 24
_ELEMENT_WORK, _SLOT_WORK = 20, 3e6
"""Writing a value, and starting a session, take as long as this many."""
_NEGLIGIBLE = 0.003
"""A share of the noise that the target allows."""
_MOST_LACKING = 10.0


class OutOfTimeError(Exception):
    """The time limit has passed."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A complete recipe, with its figures on the search samples."""

    action: Action
    recipe: Recipe
    plan: Plan
    changes: tuple[Change, ...]
    quality: Quality
    noise: float
    doubt: float
    """The variance of `noise`, relative to its square: near 1 if one batch causes it all."""
    cost: float
    weight_bytes: int


def gain_from(noise: float, saved: float) -> float:
    """The dB gained if `saved` of `noise` went. Noises add only roughly, so it is 20 at most."""
    return -10 * math.log10(max(1 - saved / noise, 0.01)) if noise else 0.0


def split(data: Dataset) -> tuple[Dataset, Dataset | None]:
    """The batches to search on, and the rest. Both span the data, which may be sorted."""
    count = len(data)
    if count < 2:
        return data, None
    most = max(1, _MOST_SEARCHED * count // data.samples)
    searched = spread(count, min(most, count - max(1, count // _HELD_OUT_EVERY)))
    return data.subset(searched), data.subset(sorted(set(range(count)) - set(searched)))


def spread(count: int, wanted: int) -> list[int]:
    """At most `wanted` of the numbers below `count`, evenly spaced."""
    wanted = min(wanted, count)
    return [index * count // wanted for index in range(wanted)]


class Workshop:
    """Measures whole recipes on the search samples, and single nodes on fewer of them."""

    def __init__(
        self,
        subject: Subject,
        recipe: Recipe,
        outputs: Sequence[str],
        target: Target,
        probe: Probe | None,
    ) -> None:
        self.subject, self.outputs, self.target, self._probe = subject, outputs, target, probe
        self.search, self.held_out = split(subject.data)
        self.calib = self.search if subject.calib is subject.data else subject.calib
        self.deadline = math.inf
        self.tried: list[Candidate] = []
        self.unsmoothed: dict[str, float] = {}
        """For nodes that may be smoothed, the noise of their weights as they were."""
        self._cases = Cases(subject, self.search, outputs)
        counted = self.search.subset(spread(len(self.search), _COUNTED_BATCHES))
        self.costs = Costs(subject, counted)
        self.simulator = Simulator(subject, recipe, self.calib)
        self._adjustments = recipe.adjustments
        recipe, self._first = self.simulator.complete(recipe)
        require_kept(self.simulator, self._first, outputs)
        self.bench = self._bench(self._first)
        self.start = self.judge(recipe, "start", ())
        work = sum(self.costs.macs.values()) + _ELEMENT_WORK * sum(self.costs.elements.values())
        work += _SLOT_WORK * (len(self._first.units) + 1)
        screened = self._telling(work)
        self._screened = self._cases.subset(screened)
        rest = sorted(set(range(len(self.search))) - set(screened))
        self.calib_parts = [self.calib]
        """The calibration data, its first part without the screened samples if that can be."""
        if rest and self.calib is self.search:
            self.calib_parts = [self.search.subset(rest), self._screened.data]
        spare = round(_SCREEN_WORK / (work * self.search.samples))
        self.spare_trials = min(max(spare, _LEAST_SPARE), _MOST_SPARE)
        """How many whole models are worth measuring just to trim the cost."""
        self._alone: dict[tuple[Piece, ...], float] = {}

    def check(self) -> None:
        """Stop the search if its time is up."""
        if time.monotonic() > self.deadline:
            raise OutOfTimeError

    def simulator_for(self, recipe: Recipe) -> Simulator:
        """A simulator with the recipe's adjustments."""
        same = recipe.adjustments == self._adjustments
        return self.simulator if same else Simulator(self.subject, recipe, self.calib)

    def drop(self, model: ir.Model, data: Dataset) -> float | None:
        """How much worse a model's metric is, if that is a target."""
        return None if self._probe is None else self._probe.measure(model, data).drop

    def use(self, recipe: Recipe) -> None:
        """Have the simulator and the bench hold the float model as `recipe` adjusts it."""
        if (simulator := self.simulator_for(recipe)) is not self.simulator:
            simulator.seen = dict(self.simulator.seen)  # a name never changes its values
            self.simulator, self._adjustments = simulator, recipe.adjustments
            self._alone = {}
            self.bench = self._bench(self._first)

    def judge(self, recipe: Recipe, action: Action, changes: Sequence[Change]) -> Candidate:
        """Calibrate what a recipe lacks, and measure it on the search samples."""
        self.check()
        self.use(recipe)
        recipe, plan = self.simulator.complete(recipe)
        outcome, quality = self._measure(recipe, plan, self._cases)
        self._errors = errors = np.asarray(outcome.by_batch)
        total = errors.sum()
        doubt = (
            float(np.sum((errors / total) ** 2) - 1 / len(errors)) if 0 < total < math.inf else 0
        )
        cost, size = self.costs.cost(plan), self.costs.weight_bytes(plan, self._first)
        self.tried.append(
            Candidate(
                action, recipe, plan, tuple(changes), quality, outcome.noise, doubt, cost, size
            )
        )
        return self.tried[-1]

    def foresee(self, candidate: Candidate) -> Quality:
        """A candidate's figures on the held-out samples, sooner than its whole model gives them."""
        self.use(candidate.recipe)
        cases = Cases(self.subject, self.held_out or self.search, self.outputs, keep=False)
        return self._measure(candidate.recipe, candidate.plan, cases)[1]

    def screen(self, variants: Mapping[K, Variant], label: str) -> dict[K, float]:
        """The output noise of variants that are float but for a few nodes."""
        outcomes = self.bench.measure({}, list(variants.values()), self._screened, label)
        return {key: outcome.noise for key, outcome in zip(variants, outcomes, strict=True)}

    def alone(self, trials: Mapping[K, tuple[Placed, Recipe]], label: str) -> dict[K, float]:
        """The output noise with just one unit quantized, for each trial. It is remembered."""
        variants = {key: self.bench.variant([unit], own) for key, (unit, own) in trials.items()}
        known = {key: tuple(chain(*own.values())) for key, own in variants.items()}
        new = {known[key]: own for key, own in variants.items() if known[key] not in self._alone}
        self._alone |= self.screen(new, label)
        return {key: self._alone[own] for key, own in known.items()}

    def each_alone(self, units: Sequence[Placed], recipe: Recipe, label: str) -> dict[str, float]:
        """`alone` for several units under one recipe, by name."""
        return self.alone({unit.name: (unit, recipe) for unit in units}, label)

    def own_parts(self, plan: Plan) -> list[Placed]:
        """The units that reach an output, each without the quantizers that a later one repeats."""
        heads = {unit.name: unit.head for unit in self.simulator.placement.units}
        repeated: set[str] = set()
        parts = []
        for unit in reversed(plan.units):
            passes = operator(heads[unit.name]).keeps_scale
            inputs = {i: t for i, t in unit.inputs.items() if not (passes and t.source in repeated)}
            outputs = [tap for tap in unit.outputs if tap.source not in repeated]
            repeated.update(tap.source for tap in unit.inputs.values())
            if self.bench.reaches(unit.name):
                parts.append(replace(unit, inputs=inputs, outputs=outputs))
        return parts[::-1]

    def yardstick(self, current: Candidate) -> tuple[float, float]:
        """A candidate's noise on the screened samples, and the part that is not worth a change."""
        whole = self.bench.variant(current.plan.units, current.recipe)
        noise = self.screen({"whole": whole}, "Measuring a candidate")["whole"]
        lacking = min(max(self.target.shortfall(current.quality), 0), _MOST_LACKING)
        return noise, _NEGLIGIBLE * noise * 10 ** (-lacking / 10)

    def _measure(self, recipe: Recipe, plan: Plan, cases: Cases) -> tuple[Outcome, Quality]:
        whole, data = self.bench.variant(plan.units, recipe), cases.data
        witness = whole if cases is self._cases else None
        (outcome,) = self.bench.measure(whole, [whole], cases, "Measuring a candidate", witness)
        drop = self.drop(self.simulator.simulate(recipe).model, data) if self._probe else None
        quality = Quality(
            samples=data.samples, output_qsnr=outcome.qsnr, cos=outcome.cos, drop=drop
        )
        return outcome, quality

    def _bench(self, plan: Plan) -> Bench:
        return Bench(self.simulator, {unit.name for unit in plan.units}, self.outputs, self.check)

    def _telling(self, work: float) -> list[int]:
        """The batches to try single nodes on: the noisiest, which set the QSNR, and some others."""
        count = len(self.search)
        samples = 2 * _SCREEN_WORK / max(work * len(self._first.units), 1)
        samples = min(max(samples, _LEAST_SCREENED), _MOST_SCREENED)
        wanted = min(math.ceil(count / 2), math.ceil(samples * count / self.search.samples))
        ranked = np.argsort(-self._errors, kind="stable").tolist()
        noisiest, rest = ranked[: wanted // 2], ranked[wanted // 2 :]
        return sorted(noisiest + [rest[at] for at in spread(len(rest), wanted - len(noisiest))])
