"""Turning a verdict's sums into its grade, both for a whole run and for merged shards.

1. Each task gives its headline figure on the unseen samples.
2. If those are too few to decide, the calibration samples help: they show how close the float
   model's calls are, while the noise is still taken from the unseen ones.
3. The headline's limits give a grade, and any objection lowers `good` to `degraded`.
4. The model gets the grade of its worst task.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qanalyze.errors import listing
from qanalyze.evaluate.drift import drift_points
from qanalyze.evaluate.evaluation import least
from qanalyze.evaluate.objections import lost_accuracy, objections
from qanalyze.evaluate.tasks.classification import Classification
from qanalyze.evaluate.tasks.columns import ENERGIES, Columns, energies_by_sample, select
from qanalyze.evaluate.tasks.registry import TASKS
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.task import Task
from qanalyze.evaluate.verdict_sums import TaskSums, VerdictSums
from qanalyze.metrics.parts import NOISE, varies
from qanalyze.results.metrics import Score, brief_figure, words_of
from qanalyze.results.verdict import DEGRADED_DB, GOOD_DB, Grade, Headline, Verdict, VerdictMetric

WORST_FIRST: tuple[Grade, ...] = ("broken", "degraded", "unknown", "good")
_MOST_SCALED = 2.0
"""The calibration samples are not used for an estimate if the noise's amplitude on the unseen
samples is over this many times that on all the samples."""
_CHANGES_PER_NOISE = 3.0
"""With evenly spread margins, the share of answers that change is about the noise's amplitude over
the signal's. This many times that ratio is taken as an upper bound."""
_LEAST_FOR_NOISE = 16
"""That bound is used only with at least this many samples."""
_MOST_NEEDED = 100_000
_FOR_AN_OBJECTION = 3.0
"""The dB that a model is said to lack if only an objection keeps it from `good`. A search then
tries next with half the noise."""
_NOTHING_VARIES = "nothing varies between these samples, so a constant would do as well"
_STAND_IN = "your own data may differ"
_NO_TASK_SUMS = "these shards are from a release that measured no task. Run them again to grade."


@dataclass(frozen=True)
class _Graded:
    """One task's outcome."""

    sums: TaskSums
    grade: Grade
    headline: Headline | None
    reason: str | None
    varying: Headline | None
    """The QSNR of what varies between samples."""
    every: Columns
    unseen: Columns

    @property
    def can_be_decided(self) -> bool:
        """Whether it has a grade, or could get one from less noise or from more samples."""
        return self.grade != "unknown" or bool(self.headline and self.headline.bounds)


def conclude(known: Verdict, sums: VerdictSums) -> Verdict:
    """Complete a verdict with its grade and figures. `known` has the part that needs no run."""
    blank = Verdict(
        tensors=known.tensors,
        samples=sums.samples,
        unseen=known.unseen,
        calibration_unknown=known.calibration_unknown,
        size_ratio=known.size_ratio,
        speedup=known.speedup,
        untimed=known.untimed,
        zero_inputs=known.zero_inputs,
        selected=known.selected,
        stand_in=known.stand_in,
    )
    if known.device is not None:
        figures = [errors.qsnr for errors in sums.simulated.values()]
        qsnr = least([*figures, *(parts.qsnr for parts in sums.simulated_varying.values())])
        blank = replace(blank, device=replace(known.device, simulated_qsnr=qsnr))
    if sums.failure is not None:
        how = "" if known.device else "under its default options, "
        return replace(blank, grade="broken", reason=how + sums.failure)
    if sums.void is not None:
        return replace(blank, unseen=False, reason=sums.void)
    graded = [found for task in sums.tasks if (found := _grade(task)) is not None]
    problems = {name: errors.problem for name, errors in sums.errors.items() if errors.problem}
    problems |= {task.output: task.problem for task in sums.tasks if task.problem}
    verdict = replace(
        blank,
        qsnr=_qsnr(sums, graded),
        metrics=_metrics(sums, graded),
        drift=drift_points(sums.steps),
        streams=sums.streams,
    )
    if not sums.tasks and verdict.qsnr is not None:
        return replace(verdict, reason=_NO_TASK_SUMS)
    if not graded:
        why = next(iter(problems.values()), "no tensor has values")
        return replace(blank, reason=f"nothing could be compared: {why}.")
    verdict = _with_worst_grade(verdict, graded, sums, list(problems))
    return as_estimate(verdict, sums.caveats) if known.stand_in else verdict


def as_estimate(verdict: Verdict, caveats: Sequence[str] = ()) -> Verdict:
    """Mark a verdict as made on generated samples. It keeps its figures, but has no grade."""
    reason = ", and ".join([_STAND_IN, *caveats]) + ". Pass real samples with --data."
    return replace(verdict, grade="unknown", samples_needed=None, reason=reason, stand_in=True)


def lacking_decibels(verdict: Verdict) -> float:
    """Estimate the dB by which the noise must fall for a good verdict. It is at most 0 if good."""
    headline = verdict.headline
    if headline is None:  # the task gives no figure, so the QSNR is used
        return math.inf if verdict.qsnr is None else GOOD_DB - verdict.qsnr
    limits = next(task.limits for task in TASKS.values() if task.limits.metric == headline.name)
    lacking = limits.lacking(headline.bounds[0] if headline.bounds else headline.value)
    is_objected = lacking <= 0 and verdict.grade in ("degraded", "broken")
    return _FOR_AN_OBJECTION if is_objected else lacking


def _with_worst_grade(
    verdict: Verdict, graded: Sequence[_Graded], sums: VerdictSums, uncompared: list[str]
) -> Verdict:
    # An output that is constant, such as a table of anchors, leaves the others to decide.
    telling = [g for g in graded if g.can_be_decided or g.sums.task != Regression.name]
    worst = min(telling or graded, key=lambda g: (WORST_FIRST.index(g.grade), g.sums.basis is None))
    grade, reasons = worst.grade, [worst.reason] if worst.reason else []
    loss = _loss(graded[0])
    further = [*_changed_integers(sums)]
    if loss is not None and (objection := lost_accuracy(loss, sums.max_drop)):
        further.append(objection)
    further += [f"{listing(uncompared, 2)} could not be compared"] if uncompared else []
    if further and grade in ("good", "unknown"):
        grade, reasons = "degraded", further
    elif uncompared:
        reasons.append(further[-1])
    needed = samples_needed(worst.headline, sums.data_samples) if grade == "unknown" else None
    reasons += sums.caveats
    return replace(
        verdict,
        grade=grade,
        task=worst.sums.task,
        task_basis=worst.sums.basis,
        presumed=worst.sums.presumed,
        headline=worst.headline,
        loss=loss,
        labelled_samples=len(graded[0].every["sample"]) if loss else 0,
        samples_needed=needed,
        one_answer=len(worst.every["sample"]) >= _LEAST_FOR_NOISE
        and TASKS[worst.sums.task].gives_one_answer(worst.every),
        reason=", and ".join(reasons) + "." if reasons else None,
        uncompared=uncompared,
    )


def _grade(sums: TaskSums) -> _Graded | None:
    """Grade one task. The result is None if the task has nothing to grade."""
    every = sums.samples.columns()
    if sums.problem or not np.any(every.get("unseen", 0)):
        return None
    kind, unseen = TASKS[sums.task], select(every, every["unseen"] == 1)
    varying = Regression.headline(sums.output, unseen)
    headline = _headline(kind, sums.output, unseen, every)
    if headline is not None and varying is not None and kind.counts_answers:
        headline = _bounded_by_noise(kind, headline, varying, len(every["sample"]))
    if headline is None and (sums.presumed or not kind.counts_answers):
        headline = varying
        if headline is None:
            return None
    grade: Grade = "unknown" if headline is None else headline.grade
    reason = None
    if sums.presumed and varying is not None and headline is not varying:
        # If the answer never changes, keeping it proves nothing, and the guessed task is in more
        # doubt.
        needed = GOOD_DB if kind.gives_one_answer(every) else DEGRADED_DB
        if grade == "broken" and varying.value >= DEGRADED_DB:
            grade, reason = "degraded", f"the task is only presumed, and {varying.phrase}"
        elif grade in ("good", "unknown") and varying.value < needed:
            grade = "degraded"
            reason = (
                f"the task is only presumed, so what varies must keep {needed:g} dB too, and it "
                f"keeps {brief_figure(varying.name, varying.value)}"
            )
    if grade in ("good", "unknown"):
        reason = next(objections(kind, sums, every), None)
        grade = grade if reason is None else "degraded"
    if grade in ("good", "unknown") and headline is not None and _is_constant(every):
        grade, headline = "unknown", replace(headline, low=None, high=None)
    if grade == "unknown":
        reason = (
            kind.nothing_to_judge if headline is None else doubt(headline, len(every["sample"]))
        )
    return _Graded(sums, grade, headline, reason, varying, every, unseen)


def _headline(kind: type[Task], output: str, unseen: Columns, every: Columns) -> Headline | None:
    counted = kind.headline(output, unseen)
    if counted is not None and counted.is_decided and counted.grade != "broken":
        return counted
    estimate = None if counted is None else kind.estimate(counted, unseen, every)
    if counted is not None and counted.is_decided:
        # A few close calls among a few samples are enough to make a count look broken.
        return counted if estimate is None or estimate.grade == "broken" else estimate
    if estimate is not None:
        return estimate
    if not kind.counts_answers or len(every["sample"]) == len(unseen["sample"]):
        return counted
    pooled, scale = kind.headline(output, every), _noise_ratio(unseen, every)
    if pooled is None or pooled.low is None or pooled.high is None or not scale <= _MOST_SCALED:
        return counted
    # Answers change in proportion to the noise's amplitude.
    ideal = kind.limits.ideal
    value, low, high = (
        max(ideal + scale * (figure - ideal), 0.0)
        for figure in (pooled.value, pooled.low, pooled.high)
    )
    is_estimate = counted is None or value != counted.value
    return kind.limits.headline(output, value, (low, high), estimated=is_estimate)


def _bounded_by_noise(
    kind: type[Task], headline: Headline, varying: Headline, samples: int
) -> Headline:
    """Tighten an undecided headline's bounds, as very little noise can change only few answers."""
    if headline.grade != "unknown" or varying.low is None or samples < _LEAST_FOR_NOISE:
        return headline
    reach = _CHANGES_PER_NOISE * 10 ** (-max(varying.low, 0) / 20)
    if kind.limits.ideal > kind.limits.good:
        return replace(headline, low=max(headline.low or 0.0, headline.value - reach))
    return replace(headline, high=min(headline.high or math.inf, headline.value + reach))


def _is_constant(columns: Columns) -> bool:
    """Whether nothing varies between the samples, so that they are worth no more than one."""
    has_energies = len(columns.get(ENERGIES, ())) > 0
    return has_energies and not varies(energies_by_sample(columns).sum(0)).any()


def _noise_ratio(unseen: Columns, every: Columns) -> float:
    """The noise's amplitude on the unseen samples over that on all of them, and at least 1."""
    if not len(unseen.get(ENERGIES, ())):
        return math.inf
    new, usual = (energies_by_sample(part)[..., NOISE].mean(0) for part in (unseen, every))
    with np.errstate(invalid="ignore"):
        return math.sqrt(np.max(new[usual > 0] / usual[usual > 0], initial=1.0))


def doubt(headline: Headline, samples: int) -> str:
    """Why a headline gives no grade, as a clause that follows "but"."""
    if headline.low is None or headline.high is None:
        return _NOTHING_VARIES if samples > 1 else "one sample cannot show that a model is good"
    low, high, limit = (
        brief_figure(headline.name, figure)
        for figure in (headline.low, headline.high, headline.good_from)
    )
    return f"the true figure may be anything from {low} to {high}, and good needs {limit}"


def samples_needed(headline: Headline | None, samples: int) -> int | None:
    """Estimate how many samples would decide the grade. An interval narrows with their root."""
    if headline is None or headline.bounds is None:
        return None
    worst, best = headline.bounds
    reach = abs((worst if headline.band(headline.value) == "good" else best) - headline.value)
    ratio = reach / max(abs(headline.value - headline.good_from), 1e-9)
    # The bounds of a figure that is perfect so far narrow as 1/n, and others as 1/√n.
    is_perfect = headline.value == best
    needed = min(samples * max(ratio if is_perfect else ratio**2, 2), _MOST_NEEDED)
    step = 10 ** max(math.floor(math.log10(needed)) - 1, 1)
    return int(math.ceil(needed / step) * step)


def _loss(graded: _Graded) -> Score | None:
    """The change in the main metric against the labels, or None without labels.

    Calibration uses no labels, so the calibration samples count too.
    """
    metrics = TASKS[graded.sums.task].metrics(graded.every)
    main = next(metrics, None)
    if main is None or words_of(main.name).between_models:
        return None
    return main.score(seed=0)


def _changed_integers(sums: VerdictSums) -> Iterator[str]:
    """Objections to the integer outputs that no task judges."""
    for name in sums.unjudged:
        mean = sums.mean("agreement", name)
        if mean.mean is not None and mean.share_interval()[1] < Classification.limits.good:
            yield f"the output {name!r} keeps only {mean.mean:.0%} of its values"


def _qsnr(sums: VerdictSums, graded: Sequence[_Graded]) -> float | None:
    """The QSNR of the worst deciding tensor.

    For regression and signals it is that of what varies.
    """
    plain = [g for g in graded if issubclass(TASKS[g.sums.task], Regression) and g.varying]
    measured = {name for found in plain for name in found.sums.tensors}
    figures = [errors.qsnr for name, errors in sums.errors.items() if name not in measured]
    figures += [found.varying.value for found in plain if found.varying]
    return min((figure for figure in figures if figure is not None), default=None)


def _metrics(sums: VerdictSums, graded: Sequence[_Graded]) -> list[VerdictMetric]:
    """Each task's metrics between the models, and the agreement of each integer output."""
    found: dict[tuple[str, str], VerdictMetric] = {}
    for task in graded:
        kind, tensor = TASKS[task.sums.task], task.sums.logits or task.sums.output
        is_pooled = bool(np.any(task.unseen.get("is_pooled", 0)))
        for metric in (m for m in kind.metrics(task.unseen) if words_of(m.name).between_models):
            score = metric.score(None if metric.spread is None else 0)
            low, high = (x if x is None else score.reference + x for x in (score.low, score.high))
            found[score.name, tensor] = VerdictMetric(
                name=score.name,
                tensor=tensor,
                value=score.candidate,
                low=low,
                high=high,
                pooled=is_pooled,
            )
        found |= {(m.name, tensor): m for m in kind.further_figures(tensor, task.unseen)}
    for tensor, mean in sums.means.get("agreement", {}).items():
        if mean.mean is not None:
            low, high = mean.share_interval()
            found["agreement", tensor] = VerdictMetric(
                name="agreement", tensor=tensor, value=mean.mean, low=low, high=high
            )
    return [metric for metric in found.values() if not math.isnan(metric.value)]
