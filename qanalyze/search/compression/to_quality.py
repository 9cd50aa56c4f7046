"""The search for the smallest file that keeps an output QSNR, or a metric.

A metric is too coarse to rank options by, so it only chooses the output noise, by bisection.
"""

import math
from dataclasses import replace

import numpy as np

from qanalyze.data import Dataset
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.tasks.task import Metric, Task
from qanalyze.metrics.figures import qsnr_of
from qanalyze.results.metrics import Score
from qanalyze.results.verdict import Verdict, gate_failure
from qanalyze.search.compression.attempts import FITTED_ROUNDS, ROUNDS, Attempt, Attempts, compounds
from qanalyze.search.compression.model import CompressionPlan

# A fitted result may exceed the target by this many dB, as each attempt takes a sweep.
_CLOSE_FITTED = 1.0
_USUAL_FIT = 1.4  # With the fit, a model usually bears this many times the estimated noise.
_CLOSE_DECIBELS = 0.25
# The margin over the target is two standard errors of the validation samples, within these dB.
_MARGIN_DECIBELS = (0.1, 1.0)
# The dB that are taken to be lacking if every QSNR passes but an integer output differs.
_UNKNOWN_GAP = 3.0
_USUAL_BITS = 4.5
_DROP_DECIBELS = 10.0, 50.0
_RAISED = (
    "The first choice fell short on the confirming samples, so the aim was raised to {:.1f} dB. "
    "They have had that much influence on the search."
)


def to_quality(attempts: Attempts, target: float) -> CompressionPlan:
    """The smallest file whose worst output reaches `target` dB."""
    table = attempts.table
    table.survey(_USUAL_BITS)
    aim = target
    for retry in range(ROUNDS):
        attempt = _reach(attempts, aim)
        if attempt.compressed.size >= attempts.context.loaded.size:  # decoders outweigh the gain
            lossless = attempts.make(table.allocator().reaching(0))
            attempt = min(attempt, lossless, key=lambda a: a.compressed.size)
        confirmed = attempts.confirm(attempt)
        assert confirmed is not None
        verdict, rows = confirmed[1], confirmed[0].rows()
        failure = gate_failure(verdict, rows, target)
        if failure is None or verdict.fault is not None or not attempt.fits:
            break
        figures = [row.qsnr for row in rows if row.name not in verdict.selected]
        reached = min((x for x in (*figures, verdict.qsnr) if x is not None), default=target)
        lacking = target - reached if reached < target else _UNKNOWN_GAP
        aim += lacking + _CLOSE_DECIBELS * 2**retry if reached > 0 else 10
    if retry:
        attempts.notes.append(_RAISED.format(aim))
    missed = None
    if failure is not None:
        missed = failure + ("" if verdict.fault else " Lower the target.")
    elif not attempt.fits:
        missed = f"no smaller file still has {target:g} dB. Lower the target."
    return replace(attempts.plan(attempt, confirmed), missed=missed)


def to_drop(
    attempts: Attempts, max_drop: float, task: Task, metric: str | Metric | None
) -> CompressionPlan:
    """The smallest file that is not broken, and whose metric worsens by at most `max_drop`."""
    table, split = attempts.table, attempts.split
    assert split is not None

    def at(decibels: float) -> Attempt:
        return attempts.make(table.allocator().reaching(10 ** (-decibels / 10)))

    def judged(attempt: Attempt, data: Dataset) -> tuple[Evaluation, Verdict, Score, bool]:
        evaluation, verdict = attempt.compressed.measure(
            attempts.context, attempts.output, data, task
        )
        assert evaluation.task is not None
        score = evaluation.task.metrics(metric)[0].score()
        return evaluation, verdict, score, score.within(max_drop) and verdict.grade != "broken"

    table.survey(_USUAL_BITS)
    low, high = _DROP_DECIBELS
    while high - low > 1:
        attempt = at(middle := (low + high) / 2)
        passes = all(judged(attempt, data)[-1] for data in (split.validation, split.fit))
        low, high = (low, middle) if passes else (middle, high)
    for retry in range(ROUNDS + 1):
        attempt = at(high + 2**retry - 1)
        evaluation, verdict, score, passes = judged(attempt, split.held_out or split.fit)
        if passes or not attempt.fits:
            break
    if retry:
        attempts.notes.append(_RAISED.format(high + 2**retry - 1))
    missed = None
    if not (passes and attempt.fits):
        missed = f"no smaller file keeps {score.name} within {max_drop:g}. Allow a larger drop."
    return replace(attempts.plan(attempt, (evaluation, verdict)), missed=missed, score=score)


def _reach(attempts: Attempts, target: float) -> Attempt:
    """The smallest attempt that passes on the validation samples, with a margin for others."""
    allowed = 10 ** (-target / 10)
    passed, last = _passing(attempts, target, allowed, fitted=False)
    best = min(passed or [last], key=lambda a: a.compressed.size)
    if passed and compounds(allowed) and attempts.coding is not None:
        passed += _passing(attempts, target, _USUAL_FIT * attempts.estimate(best), fitted=True)[0]
    return min(passed or [last], key=lambda a: a.compressed.size)


def _passing(
    attempts: Attempts, target: float, allowed: float, *, fitted: bool
) -> tuple[list[Attempt], Attempt]:
    """Search from the estimated noise `allowed`.

    Return the attempts that pass, and the last one.
    """
    tried = []
    passed: list[Attempt] = []
    for turn in range(FITTED_ROUNDS if fitted else 4 * ROUNDS):
        picks = attempts.table.allocator().reaching(allowed)
        if passed and (picks in tried or turn >= ROUNDS):
            break
        tried.append(picks)
        attempt = attempts.make(picks, fitted=fitted)
        noise = attempts.measured(attempt)
        margin = float(np.clip(20 * math.log10(1 + noise.standard_error), *_MARGIN_DECIBELS))
        spare = qsnr_of(1, noise.worst_noise) - target - margin
        if spare >= 0:
            passed.append(attempt)
            if spare < (_CLOSE_FITTED if fitted else _CLOSE_DECIBELS) or math.isinf(spare):
                break
        push = _CLOSE_DECIBELS / 2 * (4 if fitted else 1 if passed else 2**turn)
        allowed = attempts.estimate(attempt) * 10 ** ((spare - push) / 10)
    return passed, attempt
