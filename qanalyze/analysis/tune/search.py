"""The steps of the search, in order, and the account that it keeps of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Literal

from qanalyze.analysis.sensitivity.cases import gain
from qanalyze.analysis.tune.biases import propose_corrections
from qanalyze.analysis.tune.clipping import propose_calibrators
from qanalyze.analysis.tune.confirm import Finished
from qanalyze.analysis.tune.prices import Prices
from qanalyze.analysis.tune.proposals import Proposal
from qanalyze.analysis.tune.raising import Raiser
from qanalyze.analysis.tune.rescaling import propose_rescaling, unsmoothed
from qanalyze.analysis.tune.result import Action, Quality, Step
from qanalyze.analysis.tune.target import at_worst
from qanalyze.analysis.tune.workshop import Candidate, OutOfTimeError, Workshop

_FREE_STEPS: dict[Action, Callable[[Workshop, Candidate], list[Proposal]]] = {
    "equalize": partial(propose_rescaling, kind="equalize"),
    "smooth": partial(propose_rescaling, kind="smooth"),
    "calibrate": propose_calibrators,
    "correct": propose_corrections,
}
_SHARES_TRIED = (1.0, 0.5)
"""If a step's changes together make the model worse, the most promising half is tried."""
_FIRST_MARGIN, _UNKNOWN_GAP = 0.1, 1.0
"""In dB. The margin doubles each time that the held-out samples refuse a model."""
_LEAST_GAIN = 0.05
"""The dB that changes must promise together to be worth measuring."""
_CAUTION = 4
"""The noise is taken to be greater by this many times its relative variance."""
_WIDE_GAP = 2.0
"""In dB. Held-out samples that miss by more have a fault of their own."""
_MOST_ROUNDS = 10


class Search:
    """Run it, and then take `finish()`."""

    def __init__(self, shop: Workshop, allow: Sequence[str], minimize: str) -> None:
        self._shop, self._allow, self._minimize = shop, allow, minimize
        self._current = shop.start
        self._finished: Finished | None = None
        self._most_noise = math.inf
        """What the search samples may show, given what the held-out ones have refused."""
        self._margin, self._doubt = _FIRST_MARGIN, 0.0
        self._foreseen: dict[Candidate, Quality] = {}
        self.leans_on_held_out = False
        """Whether each model that passes is measured on the held-out samples too."""
        self.stopped: Literal["time limit", "interrupted"] | None = None
        self.steps = [self._step("start", shop.start, 0)]

    def run(self) -> None:
        """Search until the target is met, nothing is left to try, or the search is stopped."""
        try:
            if not self._shop.start.plan.units or self._is_done():
                return
            for action, propose in _FREE_STEPS.items():
                if self._try(action, propose(self._shop, self._current)) and self._is_done():
                    return
            self._raise()
        except OutOfTimeError:
            self.stopped = "time limit"
        except KeyboardInterrupt:
            self.stopped = "interrupted"

    def finish(self) -> Finished:
        """The model that was confirmed, or else the best so far."""
        self._shop.deadline = math.inf
        if self.stopped or self._gap(self._current) > 0:
            best = min(self._shop.tried, key=self._rank)
            if best is not self._current:
                self._keep(best.action, best)
        return self._finish(self._current)

    def _rank(self, candidate: Candidate) -> tuple[float, ...]:
        if self._gap(candidate) > 0:
            missed = not self._shop.target.met(candidate.quality)
            return 1 + missed, candidate.quality.drop or 0, candidate.noise, candidate.cost
        pair = candidate.cost, candidate.weight_bytes
        return 0, *(pair if self._minimize == "cost" else pair[::-1]), len(candidate.changes)

    def _gap(self, candidate: Candidate) -> float:
        target = self._shop.target
        gap = target.shortfall(candidate.quality)
        if candidate is not self._shop.start:
            # Where a few samples set the figure, the first model to pass has probably been lucky.
            doubt = max(candidate.doubt, self._doubt)
            gap += _FIRST_MARGIN + 10 * math.log10(1 + _CAUTION * doubt)
        if candidate.noise and self._most_noise < math.inf:
            gap = max(gap, 10 * math.log10(candidate.noise / max(self._most_noise, 1e-300)))
        met = target.met(candidate.quality)
        if self.leans_on_held_out and met and gap <= 0:
            if candidate not in self._foreseen and self.stopped:
                return math.inf
            quality = self._foresee(candidate)
            gap, met = max(gap, target.shortfall(quality)), target.met(quality)
        return math.inf if gap <= 0 and not met else gap

    def _foresee(self, candidate: Candidate) -> Quality:
        if candidate not in self._foreseen:
            self._foreseen[candidate] = self._shop.foresee(candidate)
        return self._foreseen[candidate]

    def _finish(self, candidate: Candidate) -> Finished:
        if self._finished is None or self._finished.candidate is not candidate:
            self._finished = None  # its sessions go before the next ones come
            self._finished = Finished(self._shop, candidate)
        return self._finished

    def _is_done(self) -> bool:
        """Whether the current model is confirmed. If it is refused, later ones must beat it."""
        target, current = self._shop.target, self._current
        if self._gap(current) > 0:
            return False
        finished = self._finish(current)
        quality = at_worst(finished.confirmed.quality)
        if target.met(quality) and target.met(quality := at_worst(finished.searched.quality)):
            return True
        self._refuse(current, quality)
        return False

    def _refuse(self, candidate: Candidate, quality: Quality) -> None:
        lacking = self._shop.target.shortfall(quality)
        if lacking > _WIDE_GAP and not self.leans_on_held_out:
            # As when they are clipped: the search samples do not show what would cure that.
            self.leans_on_held_out = not self._shop.target.met(self._foresee(candidate))
            if self.leans_on_held_out:
                return
        lacking = lacking if 0 < lacking < math.inf else _UNKNOWN_GAP
        self._most_noise = candidate.noise * 10 ** (-(lacking + self._margin) / 10)
        self._margin *= 2

    def _try(self, action: Action, proposals: Sequence[Proposal]) -> bool:
        """Make the changes together, and keep them if the whole model measures better."""
        current, tried = self._current, None
        ranked = sorted(proposals, key=lambda proposal: -(proposal.change.gain or 0))
        for count in dict.fromkeys(math.ceil(share * len(ranked)) for share in _SHARES_TRIED):
            chosen = ranked[:count]
            if sum(proposal.change.gain or 0 for proposal in chosen) < _LEAST_GAIN:
                break
            recipe = reduce(lambda own, proposal: proposal.apply(own), chosen, current.recipe)
            tried = self._shop.judge(
                recipe, action, [*current.changes, *(p.change for p in chosen)]
            )
            worst = gain(current.quality.output_qsnr, tried.quality.output_qsnr) or 0
            if tried.noise < current.noise and worst >= 0:
                self._keep(action, tried)
                return True
        self._shop.use(current.recipe)
        count = len(tried.changes) - len(current.changes) if tried else 0
        self.steps.append(self._step(action, tried or current, count, kept=False))
        return False

    def _raise(self) -> None:
        shop, base, account = self._shop, self._current, list(self.steps)
        self._doubt = base.doubt
        prices = Prices(shop, base, self._allow, self._minimize)
        if needless := prices.needless_smoothing(self._gap(base)):
            recipe, changes = unsmoothed(shop, base, needless)
            prices = prices.again(shop.judge(recipe, "raise", changes), needless)
        raiser = Raiser(shop, prices)
        rough = raiser.climb(self._gap, 0)[0]
        if self._gap(rough) <= 0 and not shop.target.met(quality := self._foresee(rough)):
            self._refuse(rough, quality)
        for _ in range(_MOST_ROUNDS):
            raised, state = raiser.climb(self._gap, shop.spare_trials // 2)
            self._current, self.steps = base, list(account)
            if self._gap(raised) > 0:
                return
            self._keep("raise", raised)
            if (lowered := raiser.step_back(state, self._gap, shop.spare_trials)) is not raised:
                self._keep("step back", lowered)
            if self._is_done():
                return

    def _keep(self, action: Action, candidate: Candidate) -> None:
        differing = set(candidate.changes) ^ set(self._current.changes)
        kind = "raise" if action == "step back" else action
        count = len({change.name for change in differing if change.action == kind})
        self.steps.append(self._step(action, candidate, count))
        self._current = candidate

    def _step(self, action: Action, candidate: Candidate, count: int, *, kept: bool = True) -> Step:
        qsnr = candidate.quality.output_qsnr
        return Step(
            action=action,
            changes=count,
            kept=kept,
            output_qsnr=qsnr,
            gain=gain(self._current.quality.output_qsnr, qsnr) if count else None,
            cost=self._shop.costs.share(candidate.cost),
        )
