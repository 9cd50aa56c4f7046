"""The search of `tune`. It ends after the first step whose model meets the target.

1. Start from the default model. From a plain one or a recipe, run the steps of `--repair` instead.
2. Raise nodes to wider formats, those that remove most noise for their price first.
3. Step back: lower the raises that prove needless.
4. For latency: if integers then gain little time, quantize only the weights and search again.

Under a time limit, a few bold changes come before step 2: see `bold.py`.

The search measures noise, so a good verdict is first turned into a target in dB: the start's QSNR,
plus the dB that its verdict lacks. Only the verdict itself can confirm a model.

On the search samples it aims 0.1 dB above the target, and up to 7 dB above where a few samples
cause most of the noise, as after a Softmax. A model that passes is then run whole on the held-out
samples. If it misses there, later models must have less noise on the search samples: by the dB
that it missed, plus a margin that doubles each time. The held-out samples thus decide when the
search stops but not what it changes, and their figure is slightly optimistic. If they miss by over
2 dB, every later model that passes is measured on them too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from qanalyze.algorithms.default import REPAIRS
from qanalyze.algorithms.pipeline import Pipeline
from qanalyze.algorithms.step import Step
from qanalyze.algorithms.trials import Deadline, OutOfTimeError
from qanalyze.evaluate.evaluation import gain
from qanalyze.progress import remarking
from qanalyze.results.steps import Action, StepRow
from qanalyze.results.tune import Quality, Stop
from qanalyze.results.verdict import DEGRADED_DB, GOOD_DB
from qanalyze.search.precision.bold import BoldRaises
from qanalyze.search.precision.context import (
    FinalModel,
    ScoredRecipe,
    TuningContext,
)
from qanalyze.search.precision.curve import TradeOffCurve
from qanalyze.search.precision.estimates import PrecisionCosts
from qanalyze.search.precision.mixed import MixedPrecisionSearch

_FIRST_MARGIN, _UNKNOWN_GAP = 0.1, 1.0
"""In dB. The margin doubles each time that the held-out samples refuse a model."""
_CAUTION = 4
"""The noise is taken to be greater by this many times its relative variance."""
_WIDE_GAP = 2.0
"""In dB. A greater miss on the held-out samples has a cause that the search samples lack."""
_MOST_ROOM, _HIGHEST_AIM = 20.0, 60.0
"""In dB: how far under a good start, and how high at most, the aim for a good verdict may lie."""
_WORTH_INTEGERS = 1.15
"""The speed over float that a model must reach to keep its integer activations."""
_MOST_ROUNDS = 10


class TuningSearch:
    """Run it, and then take `finish()`."""

    def __init__(
        self,
        tuning: TuningContext,
        allow: Sequence[str],
        minimize: str,
        weights_only: Callable[[], Pipeline] | None = None,
    ) -> None:
        """`weights_only` makes the start for step 4."""
        self._tuning, self._allow, self._minimize = tuning, allow, minimize
        self._weights_only, self.curve = weights_only, TradeOffCurve(tuning)
        self._current = tuning.start
        self._finished: FinalModel | None = None
        self._most_noise = math.inf
        """The most noise allowed on the search samples, after misses on the held-out ones."""
        self._margin, self._relative_variance = _FIRST_MARGIN, 0.0
        self._held_out: dict[ScoredRecipe, Quality] = {}
        self.leans_on_held_out = False
        """Whether each model that passes is measured on the held-out samples too."""
        self.stopped: Stop | None = tuning.made.stopped
        self.steps = list(tuning.made.rows) or [self._step("start", tuning.start, 0)]

    def run(self) -> None:
        """Search until the target is met, nothing is left to try, or the search is stopped."""
        if self.stopped or not self._tuning.start.plan.units:
            return
        try:
            with remarking(self._best_so_far):
                if self._tuning.target.good:
                    self._aim_for_good()
                if self._tuning.deadline.at < math.inf and self._gap(self._current) > 0:
                    BoldRaises(self._tuning, self._current, self._allow).run(self._gap)
                done = self._is_worth_integers() and self._search()
                if self._weights_only is not None and not (done and self._is_worth_integers()):
                    self._without_activations(self._weights_only, has_fallback=done)
                self.curve.fill(self._current)
        except OutOfTimeError:
            self.stopped = "time limit"
        except KeyboardInterrupt:
            self.stopped = "interrupted"

    def finish(self) -> FinalModel:
        """The model that was confirmed, or else the best so far."""
        self._tuning.deadline = Deadline()
        best = self._current
        if self.stopped or self._gap(best) > 0:
            best = min(self._tuning.tried, key=self._rank)
        elif self._minimize == "latency":  # a raise may have broken a fusion, and so cost more
            faster = (c for c in self.curve.faster_than(best) if self._gap(c) <= 0)
            best = next((c for c in faster if self._finish(c).missed is None), best)
        if best is not self._current:
            self._keep(best.action, best)
        return self._finish(best)

    def _aim_for_good(self) -> None:
        tuning = self._tuning
        confirmed = self._finish(tuning.start).confirmed
        lacking, headline = confirmed.lacking, confirmed.verdict.headline
        aim = (tuning.start.quality.worst_qsnr or 0.0) + max(lacking, -_MOST_ROOM)
        if lacking > 0:  # far from good, the verdict's figure says little of the noise
            least = GOOD_DB if headline is None or headline.name == "qsnr" else DEGRADED_DB
            aim = max(aim, least) if math.isfinite(aim) else GOOD_DB
        tuning.target = replace(tuning.target, min_output_qsnr=min(aim, _HIGHEST_AIM))

    def _search(self) -> bool:
        """Whether a model was confirmed."""
        if self._is_done():
            return True
        for repair in () if self._tuning.made.rows else chain(*REPAIRS.values()):
            if self._try(repair) and self._is_done():
                return True
        return self._raise()

    def _is_worth_integers(self) -> bool:
        """Ranges may clip on other data, so integer activations must be clearly faster."""
        speedup = self._weights_only and self.curve.time(self._current)
        return speedup is None or speedup >= _WORTH_INTEGERS

    def _without_activations(self, make: Callable[[], Pipeline], *, has_fallback: bool) -> None:
        tuning, earlier = self._tuning, (self._current, list(self.steps))
        tuning.made = made = make()
        self.stopped, self._most_noise, self._margin = made.stopped, math.inf, _FIRST_MARGIN
        self._keep("weights only", tuning.judge(made.recipe, "weights only", made.changes))
        if not (self.stopped or self._search()) and has_fallback:
            self._current, self.steps = earlier

    def _best_so_far(self) -> str:
        tuning = self._tuning
        if any(tuning.target.met(tried.quality) for tried in tuning.tried):
            return " (target met)"
        return f" ({max(tried.quality.worst_qsnr or 0 for tried in tuning.tried):.1f} dB so far)"

    def _rank(self, candidate: ScoredRecipe) -> tuple[float, ...]:
        if self._gap(candidate) > 0:
            missed = not self._tuning.target.met(candidate.quality)
            return 1 + missed, candidate.quality.drop or 0, candidate.noise, candidate.cost
        pair = candidate.cost, candidate.weight_bytes
        return 0, *(pair[::-1] if self._minimize == "size" else pair), len(candidate.changes)

    def _gap(self, candidate: ScoredRecipe) -> float:
        """The dB that a candidate lacks, with all margins. It passes at 0 or less."""
        target = self._tuning.target
        gap = target.shortfall(candidate.quality)
        if candidate is not self._tuning.start:
            # Where a few samples set the figure, the first model to pass has probably been lucky.
            relative_variance = max(candidate.evaluation.relative_variance, self._relative_variance)
            gap += _FIRST_MARGIN + 10 * math.log10(1 + _CAUTION * relative_variance)
        if candidate.noise and self._most_noise < math.inf:
            gap = max(gap, 10 * math.log10(candidate.noise / max(self._most_noise, 1e-300)))
        met = target.met(candidate.quality)
        if self.leans_on_held_out and met and gap <= 0:
            if candidate not in self._held_out and self.stopped:
                return math.inf
            quality = self._evaluate_held_out(candidate)
            gap, met = max(gap, target.shortfall(quality)), target.met(quality)
        return math.inf if gap <= 0 and not met else gap

    def _evaluate_held_out(self, candidate: ScoredRecipe) -> Quality:
        if candidate not in self._held_out:
            self._held_out[candidate] = self._tuning.evaluate_held_out(candidate)
        return self._held_out[candidate]

    def _finish(self, candidate: ScoredRecipe) -> FinalModel:
        if self._finished is None or self._finished.candidate is not candidate:
            self._finished = None  # free its sessions before making the next ones
            self._finished = FinalModel(self._tuning, candidate)
        return self._finished

    def _is_done(self) -> bool:
        """Whether the current model is confirmed. If it is refused, later ones must beat it."""
        current = self._current
        if self._gap(current) > 0:
            return False
        if (missed := self._finish(current).missed) is not None:
            self._refuse(current, missed.lacking)
        return missed is None

    def _refuse(self, candidate: ScoredRecipe, lacking: float) -> None:
        if lacking > _WIDE_GAP and not self.leans_on_held_out:
            # If they are clipped, say, less noise on the search samples would not cure that.
            self.leans_on_held_out = not self._tuning.target.met(self._evaluate_held_out(candidate))
            if self.leans_on_held_out:
                return
        lacking = lacking if 0 < lacking < math.inf else _UNKNOWN_GAP
        self._most_noise = candidate.noise * 10 ** (-(lacking + self._margin) / 10)
        self._margin *= 2

    def _try(self, repair: Step) -> bool:
        """Run a repair, and measure its model on the search samples if it was kept."""
        tuning, made = self._tuning, self._tuning.made
        made.run([repair])
        if not (made.rows and made.rows[-1].kept):
            self.steps += [replace(row, output_qsnr=None) for row in made.rows[-1:]]
            return False
        recipe = replace(
            made.recipe, seen=tuning.context.holdout.seen(made.recipe.seen, tuning.data)
        )
        self._keep(repair.action, tuning.judge(recipe, repair.action, made.changes))
        self.steps[-1] = replace(self.steps[-1], name=repair.name)
        return True

    def _raise(self) -> bool:
        tuning, base, earlier_steps = self._tuning, self._current, list(self.steps)
        self._relative_variance = base.evaluation.relative_variance
        costs = PrecisionCosts(tuning, base, self._allow, self._minimize)
        mixed = MixedPrecisionSearch(tuning, costs)
        rough = mixed.climb(self._gap, 0)[0]
        if self._gap(rough) <= 0 and not tuning.target.met(self._evaluate_held_out(rough)):
            self._refuse(rough, tuning.target.shortfall(self._held_out[rough]))
        for _ in range(_MOST_ROUNDS):
            raised, state = mixed.climb(self._gap, tuning.spare_trials // 2)
            self._current, self.steps = base, list(earlier_steps)
            if self._gap(raised) > 0:
                break
            self._keep("raise", raised)
            if (lowered := mixed.step_back(state, self._gap, tuning.spare_trials)) is not raised:
                self._keep("step back", lowered)
            if self._is_done():
                return True
        return False

    def _keep(self, action: Action, candidate: ScoredRecipe) -> None:
        differing = set(candidate.changes) ^ set(self._current.changes)
        kind = "raise" if action == "step back" else action
        count = len({change.name for change in differing if change.action == kind})
        count = len(candidate.plan.units) if action == "weights only" else count
        self.steps.append(self._step(action, candidate, count))
        self._current = candidate

    def _step(self, action: Action, candidate: ScoredRecipe, count: int) -> StepRow:
        qsnr = candidate.quality.output_qsnr
        return StepRow(
            action=action,
            changes=count,
            kept=True,
            output_qsnr=qsnr,
            gain=gain(self._current.quality.output_qsnr, qsnr) if count else None,
            cost=self._tuning.costs.share(candidate.cost),
        )
