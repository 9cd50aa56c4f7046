"""The default model: every repair that helps, in the time of a few calibration passes.

1. Set a quarter of the calibration samples aside. They judge each step, and decide nothing else.
2. Move outliers into the weights (`local_scaling.py`).
3. Clip the ranges whose rarest values cost more than they are worth.
4. Compute in float where integers cost much and gain little (`fallback.py`).
   Without activations to quantize, give more bits to the weights that need them (`widening.py`);
   or, at 8 bits, leave the native kernels if their rounding of the inputs is most of the error.
5. Round the weights by GPTQ, and correct the biases (`rounding.py`).
6. If the model is still nearly broken, repeat step 4; and then widen every activation.

A step is kept only if the whole model then has less noise. Nothing depends on a clock.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qanalyze.algorithms.fallback import GOOD_ENOUGH, choose_fallback
from qanalyze.algorithms.layers import WIDEST_REPAIRED, Samples, find_layers
from qanalyze.algorithms.local_scaling import choose_scales, find_sites
from qanalyze.algorithms.rounding import Rounder
from qanalyze.algorithms.smoothquant import without_smoothing
from qanalyze.algorithms.trials import QUICK_SCREEN_WORK, OutOfTimeError, RecipeTrials
from qanalyze.algorithms.widening import WIDE, choose_widening
from qanalyze.calibration.calibration import Statistic
from qanalyze.calibration.ranges import TensorHistogram
from qanalyze.data import Dataset
from qanalyze.data.split import thinned
from qanalyze.errors import listing
from qanalyze.evaluate.evaluation import Evaluation, gain
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.parallel import in_parallel
from qanalyze.progress import remarking
from qanalyze.quant.calibrators import calibrated_range, squared_errors
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.recipes.recipe import Override, Range, Recipe
from qanalyze.results.tune import Action, Change, Stop, TuneStep

_LEAST_SAMPLES, _FINE_BLOCK = 4, 16
_VALIDATED_EVERY, _MOST_VALIDATED, _MOST_TRAINED = 4, 16, 128
_LEAST_CLIPPING_GAIN = 0.9
_BARELY_USABLE, _NATIVE_ENOUGH, _HALF_THE_NOISE = 13.0, 25.0, 3.0
_MARGINS = dict.fromkeys(("smooth", "equalize", "calibrate"), 0.7) | {"raise": 0.2}
"""In dB. These steps narrow ranges, which other data may exceed, or else cost time."""


@dataclass(frozen=True)
class Steps:
    """Which of them to take."""

    repairs: bool
    clipping: bool
    fallback: bool
    rounding: str | None
    """As `--rounding`. None: GPTQ wherever it helps."""
    widening: bool = False


@dataclass
class DefaultModel:
    """A recipe, and how it came about."""

    recipe: Recipe
    steps: list[TuneStep] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rounder: Rounder | None = None
    """For a caller that goes on to change formats."""
    trials: RecipeTrials | None = None
    trained_on: Dataset | None = None
    stopped: Stop | None = None


def make_default(
    evaluator: Evaluator,
    recipe: Recipe,
    calib: Dataset,
    steps: Steps,
    deadline: float | None = None,
) -> DefaultModel:
    """Improve `recipe` on `calib`. With a `deadline`, that or Ctrl-C gives the best so far."""
    holdout = evaluator.context.holdout
    count = min(calib.samples // _VALIDATED_EVERY, _MOST_VALIDATED)
    split = holdout.split(calib, count) if calib.samples >= _LEAST_SAMPLES else None
    if split is not None and split.held_out is not None:
        batches = max(1, _MOST_TRAINED * len(split.fit) // split.fit.samples)
        train = split.fit if batches >= len(split.fit) else thinned(split.fit, batches)
        parts = train, split.held_out, train is split.fit
    elif steps.rounding == "gptq":
        parts, steps = (calib, calib, False), Steps(False, False, False, "gptq")
    else:
        note = "There are too few samples to judge a repair on, so none was made. Pass 8 or more."
        return DefaultModel(recipe, notes=[note])
    pipeline = _Pipeline(evaluator, recipe, calib, parts, steps)
    try:
        pipeline.run(math.inf if deadline is None else deadline)
    except OutOfTimeError:
        pipeline.made.stopped = "time limit"
    except KeyboardInterrupt:
        if deadline is None:
            raise
        pipeline.made.stopped = "interrupted"
    return pipeline.made


class _Pipeline:
    def __init__(
        self,
        evaluator: Evaluator,
        recipe: Recipe,
        calib: Dataset,
        parts: tuple[Dataset, Dataset, bool],
        steps: Steps,
    ) -> None:
        context, self._steps = evaluator.context, steps
        self._samples = Samples(*parts, check=lambda: None)
        simulator = Simulator(context, recipe, calib)
        plan = simulator.plan(recipe)
        layers = [x for x in find_layers(simulator, plan) if steps.repairs and _is_coarse(x.config)]
        layers = [x for x in layers if not (x.is_shared or x.name in simulator.placement.holder)]
        batches = len(self._samples.validation)
        self._sites = list(find_sites(simulator, plan, layers, evaluator.tensors, batches))
        wanted = [statistic for site in self._sites for statistic in site.statistics]
        self._channels = self._samples.gather(
            simulator, wanted, "Calibrating", _unranged(recipe, plan)
        )
        recipe = replace(recipe, seen=context.holdout.seen(recipe.seen, calib))
        self._trials = RecipeTrials(
            evaluator, recipe, self._samples.validation, calib, QUICK_SCREEN_WORK
        )
        self._samples = replace(self._samples, check=self._trials.check)
        self._plan, self._best = self._trials.first_plan, self._trials.first_evaluation
        self.made = DefaultModel(
            self._trials.first_recipe, trials=self._trials, trained_on=self._samples.train
        )
        self._record("start", 0, self._best, self._plan, kept=True)

    def run(self, deadline: float) -> None:
        self._trials.deadline = deadline
        with remarking(lambda: f" ({self._best.worst or 0:.1f} dB so far)"):
            self._run()

    def _run(self) -> None:
        histograms = self._rescale()
        if self._steps.clipping:
            self._clip(histograms)
        if self._steps.fallback and self._best.noise > 10 ** (-GOOD_ENOUGH / 10):
            self._fall_back()
        if self._steps.widening:
            self._widen()
        if self._steps.repairs and (self._best.worst or 0) < _NATIVE_ENOUGH:
            self._leave_native_kernels()
        if self._steps.rounding != "nearest":
            self._round()
        for everywhere in (False, True) if self._steps.fallback else ():
            if self._best.noise > 10 ** (-_BARELY_USABLE / 10):
                self._fall_back(everywhere=everywhere)

    def _rescale(self) -> list[dict[Statistic[Any], Any]] | None:
        """Returns the histograms, if its pass has gathered those of the model that is kept."""
        trials, recipe = self._trials, self.made.recipe
        workers = trials.context.weight_workers
        chosen = in_parallel(lambda x, _: choose_scales(x, *self._channels), self._sites, workers)
        found = list(filter(None, chosen))
        self._channels = []
        if not found:
            return None
        recipe = replace(recipe, adjustments=[*recipe.adjustments, *found], ranges={})
        trials.use(recipe)
        plan = trials.simulator.plan(recipe)
        known = trials.simulator.reference.values
        recipe = replace(
            recipe, ranges={n: r for n, r in self.made.recipe.ranges.items() if n in known}
        )
        sums = self._histograms(recipe, plan)
        changes = [
            Change(name=a.node, action=a.kind, detail="by its own error", gain=None) for a in found
        ]
        action: Action = "smooth" if any(a.kind == "smooth" for a in found) else "equalize"
        return sums if self._try(recipe, action, changes) else None

    def _histograms(self, recipe: Recipe, plan: QuantPlan) -> list[dict[Statistic[Any], Any]]:
        sources = _clippable(plan) if self._steps.clipping else {}
        statistics, simulator = map(TensorHistogram, sources), self._trials.simulator
        return self._samples.gather(simulator, statistics, "Calibrating", _unranged(recipe, plan))

    def _clip(self, histograms: list[dict[Statistic[Any], Any]] | None) -> None:
        recipe, ranges = self.made.recipe, {}
        if not (sources := _clippable(self._plan)):
            return
        train, validation = histograms or self._histograms(recipe, self._plan)
        for name, format in sources.items():
            seen, other = (part.get(TensorHistogram(name)) for part in (train, validation))
            if seen and other and seen.total > seen.zeros and other.total > other.zeros:
                old = recipe.ranges[name]
                new = calibrated_range(seen, format, "mse", recipe.percentile)
                both = old.bounds(format), (new.low, new.high)
                before, after = squared_errors(other, format, both)
                if after < _LEAST_CLIPPING_GAIN * before:
                    ranges[name] = Range(
                        new.low, new.high, format.bits, old.seen or (old.low, old.high)
                    )
        changes = [
            Change(name=name, action="calibrate", detail="mse", gain=None) for name in ranges
        ]
        self._try(replace(recipe, ranges=recipe.ranges | ranges), "calibrate", changes)

    def _fall_back(self, *, everywhere: bool = False) -> None:
        recipe, plan, trials, rounder = (
            self.made.recipe,
            self._plan,
            self._trials,
            self.made.rounder,
        )
        fused, wide = recipe.placement == "fused", replace(recipe.default.activations, bits=16)
        wide = FLOAT if recipe.rules.fallback == "float" else wide
        narrow = [u for u in plan.units if any(q.format != wide for q in u.quantizers)]
        names = [unit.name for unit in narrow if unit.weights or not fused]
        if not everywhere:
            chosen = choose_fallback(trials, recipe, plan, self._best.noise)
            names = [name for name in names if name in chosen]
        if wide == FLOAT and rounder is None:
            recipe = without_smoothing(trials.context.nested, recipe, names)
        overrides = dict.fromkeys(names, Override(activations=wide))
        recipe = replace(recipe, node_overrides=overrides | recipe.node_overrides)
        if rounder is not None and names:
            recipe, plan = trials.complete(recipe)
            recipe = rounder.apply(recipe, plan.units, correct=bool(recipe.bias_corrections))
        detail = f"{wide.label} activations"
        changes = [Change(name=name, action="raise", detail=detail, gain=None) for name in names]
        if self._try(recipe, "raise", changes):
            scaled = {name for adjustment in recipe.adjustments for name in adjustment.nodes}
            self.made.changes = [
                c
                for c in self.made.changes
                if c.action not in ("smooth", "equalize") or c.name in scaled
            ]
            raised = [change.name for change in self.made.changes if change.action == "raise"]
            self.made.notes = [
                "Where 8-bit activations would cost much accuracy and gain little time, they are "
                f"{wide.label}: {listing(raised, 2)}. --plain makes no such exception."
            ]

    def _widen(self) -> None:
        recipe = self.made.recipe
        names = choose_widening(self._trials, recipe, self._plan)
        recipe = replace(recipe, node_overrides=dict.fromkeys(names, WIDE) | recipe.node_overrides)
        changes = [Change(name=n, action="raise", detail="int8 weights", gain=None) for n in names]
        if self._try(recipe, "raise", changes):
            self.made.notes.append(
                f"Weights that lose most at 4 bits have 8: those of {listing(names, 2)}. "
                "--weight-bits 4 makes no such exception."
            )

    def _leave_native_kernels(self) -> None:
        recipe, weights = self.made.recipe, self.made.recipe.default.weights
        if weights.bits < 8:
            return
        fine = replace(weights, per="block", block_size=weights.block_size or _FINE_BLOCK)
        names = [unit.name for unit in (*self._plan.units, *self._plan.unmeasured) if unit.native]
        overrides = dict.fromkeys(names, Override(weights=fine)) | recipe.node_overrides
        changes = [Change(name=n, action="raise", detail="float inputs", gain=None) for n in names]
        recipe = replace(recipe, native=False, node_overrides=overrides)
        if self._try(recipe, "raise", changes, margin=_HALF_THE_NOISE):
            self.made.notes.append(
                "MatMulNBits would round its inputs to 8 bits, which this model does not bear. "
                "The weights are expanded at load instead, so it runs as fast as float."
            )

    def _round(self) -> None:
        simulator, forced = self._trials.simulator, self._steps.rounding == "gptq"
        layers = find_layers(simulator, self._plan)
        layers = [x for x in layers if forced or x.config.weights[1].bits <= WIDEST_REPAIRED]
        layers = [x for x in layers if x.name not in self.made.recipe.weight_scales]
        if not layers:
            return
        self._trials.make_room()
        rounder = Rounder(simulator, layers, self._samples)
        recipe = rounder.apply(self.made.recipe, self._plan.units, correct=False)
        self._trials.make_room()
        names = [x.name for x in layers if x.name in recipe.weight_scales]
        changes = [Change(name=name, action="round", detail="GPTQ", gain=None) for name in names]
        if not self._try(recipe, "round", changes, always=forced):
            return
        self.made.rounder = rounder
        if self._steps.repairs:
            recipe = rounder.apply(self.made.recipe, self._plan.units, correct=True)
            changes = [
                Change(name=n, action="correct", detail="bias", gain=None)
                for n in recipe.bias_corrections
            ]
            self._try(recipe, "correct", changes)

    def _try(
        self,
        recipe: Recipe,
        action: Action,
        changes: Sequence[Change],
        *,
        always: bool = False,
        margin: float = 0,
    ) -> bool:
        if not changes:
            return False
        recipe, plan = self._trials.complete(recipe)
        evaluation = self._trials.measure(recipe, plan)
        margin = margin or _MARGINS.get(action, 0)
        kept = always or evaluation.noise * 10 ** (margin / 10) < self._best.noise
        self._record(action, len(changes), evaluation, plan, kept=kept)
        if kept:
            self.made.recipe, self._plan, self._best = recipe, plan, evaluation
            self.made.changes += changes
        self._trials.use(self.made.recipe)
        return kept

    def _record(
        self, action: Action, count: int, evaluation: Evaluation, plan: QuantPlan, *, kept: bool
    ) -> None:
        costs, qsnr = self._trials.costs, evaluation.qsnr
        gained = gain(self._best.worst, evaluation.worst) if count else None
        cost = costs.share(costs.cost(plan))
        step = TuneStep(
            action=action, changes=count, kept=kept, output_qsnr=qsnr, gain=gained, cost=cost
        )
        self.made.steps.append(step)


def _is_coarse(config: NodeQuantConfig) -> bool:
    return min(format.bits for format in config.formats) <= WIDEST_REPAIRED


def _unranged(recipe: Recipe, plan: QuantPlan) -> list[str]:
    needed = (quantizer.tensor for quantizer in plan.quantizers if quantizer.format.needs_range)
    return [name for name in dict.fromkeys(needed) if name not in recipe.ranges]


def _clippable(plan: QuantPlan) -> dict[str, Format]:
    """Each range, with the narrowest of the formats that use it."""
    quantizers = sorted(plan.quantizers, key=lambda quantizer: -quantizer.format.bits)
    return {
        q.source: q.format
        for q in quantizers
        if q.format.is_static_int and q.format.bits <= WIDEST_REPAIRED and not q.fixed
    }
