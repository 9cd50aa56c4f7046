"""The runner of steps: it gathers their statistics, takes their proposals, and keeps what helps.

1. Set some calibration samples aside. They judge each proposal, and no step learns from them.
2. Run the float model once, for the ranges and for the statistics of all the steps.
3. Ask each step in turn for its proposal, and measure the whole model with it.

Nothing depends on a clock, unless there is a deadline.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from threadpoolctl import threadpool_limits

from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import LayerStep, Proposal, Step
from qanalyze.algorithms.sweep import Samples
from qanalyze.algorithms.trials import Deadline, OutOfTimeError
from qanalyze.calibration.ranges import Runs, TensorRange
from qanalyze.context.cache import snapshot
from qanalyze.data import Dataset
from qanalyze.errors import OptionError
from qanalyze.evaluate.evaluation import gain
from qanalyze.evaluate.objectives import Objective
from qanalyze.graph.names import select
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.progress import remarking
from qanalyze.quant.plan import NodeQuantConfig
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.steps import Change, StepRow
from qanalyze.results.tune import Stop

_MOST_VALIDATED = 16


class Pipeline:
    """Improves one recipe. After an interruption, it holds the best recipe so far."""

    def __init__(
        self, objective: Objective, recipe: Recipe, calib: Dataset, deadline: Deadline | None = None
    ) -> None:
        self._objective, self._context = objective, objective.context
        self._start, self._calib, self._deadline = recipe, calib, deadline or Deadline()
        self._state: ModelState | None = None
        self._refining: list[LayerStep] = []
        """The steps that a layer gets again when its format changes."""
        self.has_fitted = False
        """Whether a step has made the layers depend on each other."""
        self.rows: list[StepRow] = []
        self.changes: list[Change] = []
        self._notes: dict[str, str] = {}
        """The notes, by kind of change. A later step's note replaces an earlier one of that
        kind."""
        self.stopped: Stop | None = None

    @property
    def recipe(self) -> Recipe:
        """The best recipe so far."""
        return self._start if self._state is None else self._state.recipe

    @property
    def notes(self) -> list[str]:
        """What to tell the user."""
        return list(self._notes.values())

    @property
    def trained_on(self) -> Dataset | None:
        """The samples that the steps have learned from, if any ran."""
        return None if self._state is None else self._state.samples.train

    def run(self, steps: Sequence[Step]) -> None:
        """Run the steps in order, and keep each proposal that gains enough."""
        # With one BLAS thread, the integers do not depend on the number of cores.
        with threadpool_limits(1):
            if self._state is None and steps:
                steps = self._calibrate(steps)
            for step in steps:
                assert self._state is not None
                with remarking(partial(_so_far, self._state)):
                    self._run_step(step, self._state)
                if self.rows[-1].changes:
                    self._context.release_memory()

    def run_until_stopped(self, steps: Sequence[Step]) -> None:
        """Like `run`, but after calibration the deadline or Ctrl-C just ends it early."""
        try:
            self.run(steps)
        except OutOfTimeError:
            self.stopped = "time limit"
        except KeyboardInterrupt:
            if self._state is None:
                raise
            self.stopped = "interrupted"

    def refitted(self, recipe: Recipe, units: Iterable[NodeQuantConfig]) -> Recipe:
        """Return `recipe` with the rounding and biases of `units` redone for their new formats."""
        listed = list(units)
        names = {unit.name for unit in listed}
        ours = names - self._start.weight_scales.keys()
        recipe = replace(
            recipe,
            weight_scales={n: s for n, s in recipe.weight_scales.items() if n not in ours},
            bias_corrections={n: c for n, c in recipe.bias_corrections.items() if n not in names},
        )
        if not listed:
            return recipe
        with threadpool_limits(1):
            for step in self._refining:
                assert self._state is not None
                recipe = step.refined(self._state, recipe, listed)[0]
        return recipe

    def _calibrate(self, steps: Sequence[Step]) -> Sequence[Step]:
        """Calibrate and measure the starting recipe. Return the steps that have enough samples."""
        context, calib, recipe = self._context, self._calib, self._start
        parts = context.holdout.for_fitting(calib, _MOST_VALIDATED)
        if parts is None and (judged := [step for step in steps if step.min_gain > -math.inf]):
            steps = [step for step in steps if step not in judged]
            self._notes["samples"] = (
                "There are too few samples to judge a repair on, so none was made. Pass 8 or more."
            )
        if not steps:
            return steps
        samples = Samples(calib, *(parts or (calib, calib)), Deadline())
        state = ModelState.first(self._objective, recipe, samples)
        needed = (q.tensor for q in state.plan.quantizers if q.format.needs_range)
        ranges = [TensorRange(name) for name in needed if name not in recipe.ranges]
        if statistics := [*ranges, *(s for step in steps for s in step.statistics(state))]:
            # The same run gives the float outputs, which the objective and the verdict need later.
            computed = state.simulator.reference.stage
            outputs = [name for name in self._objective.tensors if name in computed]
            context.reference.memo.watch(outputs, context.data)
            state.gather([*statistics, *map(Runs, outputs)])
        state = state.following(replace(recipe, seen=context.holdout.seen(recipe.seen, calib)))
        self.rows.append(_row(state, None, None, 0, kept=True))
        self._state = state
        # The deadline applies only from here on, since the starting recipe is always measured in
        # full.
        samples.deadline.at = self._deadline.at
        return steps

    def _run_step(self, step: Step, state: ModelState) -> None:
        self._deadline.check()
        proposal = _proposal_of(step, state)
        if proposal is None or not proposal.changed:
            self.rows.append(_row(state, state, step, 0, kept=False))
            # An earlier fit left this step nothing to do, but it must still run on layers that
            # change format.
            if isinstance(step, LayerStep) and self.has_fitted:
                self._note_refining(step)
            return
        tried = state.following(proposal.recipe)
        if self._refining and (moved := in_new_formats(state.plan.units, tried.plan.units)):
            tried = tried.following(self.refitted(tried.recipe, moved))
        self._deadline.check()
        before, after = state.evaluation.noise, tried.evaluation.noise
        kept = step.min_gain == -math.inf or _decibels(before, after) > step.needed_gain(state)
        self.rows.append(_row(tried, state, step, len(proposal.changed), kept=kept))
        if kept:
            self._keep(step, proposal, tried)

    def _keep(self, step: Step, proposal: Proposal, state: ModelState) -> None:
        self._state = state
        adjusted = {name for adjustment in state.recipe.adjustments for name in adjustment.nodes}
        self.changes = [
            change
            for change in self.changes
            if change.action not in ("smooth", "equalize") or change.name in adjusted
        ]
        self.changes += [
            Change(name=name, action=step.action, detail=proposal.detail)
            for name in proposal.changed
        ]
        if proposal.note is not None:
            self._notes[proposal.detail or step.name] = proposal.note
        if isinstance(step, LayerStep):
            self._note_refining(step)

    def _note_refining(self, step: LayerStep) -> None:
        if step.is_local:
            self._refining.append(step)
        else:
            self.has_fitted = True


def _proposal_of(step: Step, state: ModelState) -> Proposal | None:
    """Ask a step for its proposal.

    A user's own step gets a copy of the recipe, which it may change, and its answer is checked.
    """
    if type(step).__module__.startswith("qanalyze."):
        return step.propose(state)
    proposal = step.propose(replace(state, recipe=snapshot(state.recipe)))
    if proposal is None:
        return None
    if not isinstance(getattr(proposal, "recipe", None), Recipe) or isinstance(
        proposal.changed, str
    ):
        raise OptionError(
            f"the step {step.name!r} must give None, or a Proposal of a recipe and a list of names."
        )
    nodes = list(map(name_of, all_nodes(state.simulator.model.graph)))
    select(proposal.recipe.node_overrides, nodes, f"an override of the step {step.name!r}")
    return proposal


def _so_far(state: ModelState) -> str:
    return f" ({state.evaluation.worst or 0:.1f} dB so far)"


def _decibels(before: float, after: float) -> float:
    """The gain from one noise to another."""
    return 10 * math.log10(max(before, 1e-30) / max(after, 1e-30))


def in_new_formats(
    before: Iterable[NodeQuantConfig], after: Iterable[NodeQuantConfig]
) -> list[NodeQuantConfig]:
    """The units of `after` whose weight or input format differs from that in `before`."""
    earlier = {unit.name: (unit.formats, unit.paired) for unit in before}
    return [unit for unit in after if earlier.get(unit.name) != (unit.formats, unit.paired)]


def _row(
    state: ModelState, before: ModelState | None, step: Step | None, changes: int, *, kept: bool
) -> StepRow:
    """Make the result row for `step`, which turned `before` into `state`.

    For the starting row, both `step` and `before` are None.
    """
    evaluation, costs = state.evaluation, state.costs
    return StepRow(
        name="start" if step is None else step.name,
        action="start" if step is None else step.action,
        changes=changes,
        kept=kept,
        output_qsnr=evaluation.worst,
        gain=gain(before.evaluation.worst, evaluation.worst) if before and changes else None,
        cost=costs.share(costs.cost(state.plan)),
    )
