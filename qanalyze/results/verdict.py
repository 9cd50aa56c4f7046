"""The verdict on a second model, and the gates and refusals that rest on it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from qanalyze.errors import listing
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.figures import OutputRow
from qanalyze.results.metrics import Score, TaskName, brief_figure, words_of
from qanalyze.units import check_decibels

Grade = Literal["good", "degraded", "broken", "unknown"]
GOOD_DB, DEGRADED_DB = 20.0, 10.0
RUINED_DB = 5.0
"""With 4 bits, some models that are still of use keep only 5 to 10 dB. None keeps less."""
GOOD_AGREEMENT = 0.97
"""In a gate, the upper end of the 95% interval of an integer output's agreement must reach this."""
CONTINUED_TOKENS = 16
"""The length of the greedy continuations that a language model's verdict compares."""
AS_FAST = 0.95
"""A speedup between this and its inverse is within the noise of a short timing."""


@dataclass(frozen=True, kw_only=True)
class VerdictMetric:
    """A figure of one tensor, with its 95% interval."""

    name: str
    tensor: str
    value: float
    low: float | None = None
    high: float | None = None
    pooled: bool = False
    """A cosine is that of the mean of each sample's tokens."""


@dataclass(frozen=True, kw_only=True)
class Headline:
    """The task's own figure, against the float model. The grade rests on it."""

    name: str
    value: float
    low: float | None = None
    high: float | None = None
    """Each is a bound that holds with 95% confidence. None if the samples give no bound."""
    good_from: float
    """The limit of `good`: the least value, or the greatest where less is better."""
    broken_beyond: float
    output: str
    estimated: bool = False
    """The unseen samples were too few to count on, so the figure is estimated with the others."""

    @property
    def phrase(self) -> str:
        """Such as "98.9% of top-1 answers kept"."""
        figure = ("about " if self.estimated else "") + brief_figure(self.name, self.value)
        return (words_of(self.name).headline or "{}").format(figure)

    @property
    def is_higher_better(self) -> bool:
        """False for a measure of error, such as a word error rate."""
        return self.good_from > self.broken_beyond

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The worst and the best that the true figure may be."""
        if self.low is None or self.high is None:
            return None
        return (self.low, self.high) if self.is_higher_better else (self.high, self.low)

    def band(self, value: float) -> Grade:
        """The grade of a figure that is known exactly."""
        sign = 1 if self.is_higher_better else -1
        if sign * value >= sign * self.good_from:
            return "good"
        return "degraded" if sign * value >= sign * self.broken_beyond else "broken"

    @property
    def is_decided(self) -> bool:
        """Whether every figure within the bounds has the same grade."""
        return self.bounds is not None and len(set(map(self.band, self.bounds))) == 1

    @property
    def grade(self) -> Grade:
        """`broken` goes by the estimate. `good` and `degraded` need the evidence to decide."""
        if self.band(self.value) == "broken":
            return "broken"
        worst, best = self.bounds or (None, self.value)
        if self.band(best) != "good":
            return "degraded"
        return "good" if worst is not None and self.band(worst) == "good" else "unknown"


@dataclass(frozen=True, kw_only=True)
class DriftPoint:
    """The QSNR over some steps of all streams, in which each model carries its own state."""

    step: int
    """The first of them, counted from a stream's start."""
    qsnr: float | None


@dataclass(frozen=True, kw_only=True)
class DeviceRun:
    """How a model for another runtime than onnxruntime was judged."""

    target: str
    runtime: str | None = None
    """The target's own, if the verdict was measured on it. Otherwise the CPU simulated it."""
    install: str | None = None
    """The package that has that runtime, if it is absent."""
    simulated_qsnr: float | None = None
    """Beside a measured verdict: what the simulation gives on the same samples."""
    parts_at: str | None = None
    """If that is much more: the first node at which the runtime does worse."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Whether a model can be shipped, as it runs under the runtime's default options."""

    grade: Grade = "unknown"
    task: TaskName | None = None
    task_basis: str | None = None
    """What the task was told from. None if nothing showed one, so that it is regression."""
    presumed: bool = False
    """The task is only a guess, so the QSNR of what varies has a say in the grade too."""
    headline: Headline | None = None
    loss: Score | None = None
    """With labels: the task's main metric for both models, on `labelled_samples` samples."""
    labelled_samples: int = 0
    samples_needed: int | None = None
    """Where the evidence cannot decide: about how many samples of data would."""
    qsnr: float | None = None
    """That of the worst of `tensors`. For regression and signals, it is of what varies."""
    tensors: list[str] = field(default_factory=list)
    """Those that decide the answers."""
    samples: int = 0
    unseen: bool = False
    """Whether calibration and search never saw the samples."""
    calibration_unknown: bool = False
    """The model was given as it is, so `unseen` holds only if its maker did not use the samples."""
    metrics: list[VerdictMetric] = field(default_factory=list)
    size_ratio: float | None = None
    speedup: float | None = None
    """The float model's time over this one's, as timed on this machine."""
    untimed: Literal["large", "unsteady"] | None = None
    """Why there is no `speedup`, although one was wanted."""
    reason: str | None = None
    """What the grade is due to, if not to the headline, and what it does not cover."""
    uncompared: list[str] = field(default_factory=list)
    """The deciding tensors that could not be compared."""
    zero_inputs: list[str] = field(default_factory=list)
    """The inputs that were always zero, and so stay in float with all that depends on them."""
    selected: list[str] = field(default_factory=list)
    """The outputs whose rows a NonMaxSuppression or a TopK picks. In gates, `tensors` stand in."""
    device: DeviceRun | None = None
    drift: list[DriftPoint] = field(default_factory=list)
    streams: int = 0
    """With `--state`, the number that the samples are steps of."""
    one_answer: bool = False
    """The float model gives the same answer to every sample that was judged."""
    stand_in: bool = False
    """The samples were generated, so the figures are an estimate, and give no grade."""

    @property
    def fault(self) -> str | None:
        """Why the model's figures are missing or say nothing. That fails every gate."""
        has_figures = self.task is not None and not self.uncompared and not self.stand_in
        return None if has_figures else self.reason

    @property
    def is_measured(self) -> bool:
        """Whether samples or stand-ins ran, even if they could not give a grade."""
        return self.grade != "unknown" or self.qsnr is not None

    @property
    def looks_good(self) -> bool:
        """Whether it is good, or lacks only the samples to show that."""
        if self.grade != "unknown":
            return self.grade == "good"
        if self.headline is None:
            return self.qsnr is not None and self.qsnr >= GOOD_DB
        return self.headline.band(self.headline.value) == "good"


def gate_failure(
    verdict: Verdict | None, outputs: Sequence[OutputRow], fail_below: object
) -> str | None:
    """Why a model fails a gate or a target in dB. It must hold for the outputs and the verdict."""
    least = check_decibels("--fail-below", fail_below)
    if (
        verdict is not None
        and verdict.unseen
        and not verdict.samples
        and verdict.grade == "unknown"
    ):
        verdict = replace(verdict, reason=None)  # a shard that holds only calibration samples
    if verdict is not None and verdict.fault is not None:
        return verdict.fault
    floats = [r for r in outputs if r.is_float and not (verdict and r.name in verdict.selected)]
    for row in floats:
        if row.qsnr is None:
            return f"the output {row.name!r} could not be compared: {row.not_comparable}."
    figures = [(row.qsnr, "the output's QSNR") for row in floats]
    figures += [(row.qsnr_optimized, "the output's QSNR, as deployed,") for row in floats]
    if verdict is not None and verdict.tensors:
        figures.append((verdict.qsnr, f"the verdict's QSNR, at {listing(verdict.tensors, 2)},"))
    for qsnr, subject in figures:
        if qsnr is not None and not qsnr >= least:
            return f"{subject} is {qsnr:.2f} dB, under {least:g} dB."
    if verdict is None and not floats:
        return "no output could be compared."
    return disagreement(verdict, outputs)


def disagreement(
    verdict: Verdict | None, outputs: Sequence[OutputRow], apart_from: Collection[str] = ()
) -> str | None:
    """Which integer output misses the agreement that a gate needs, if one does."""
    highs = [(row.name, row.agreement_high) for row in outputs if not row.is_float]
    names = {name for name, _ in highs}
    highs += [(m.tensor, m.high) for m in (verdict.metrics if verdict else ()) if m.tensor in names]
    for name, high in highs:
        if high is not None and high < GOOD_AGREEMENT and name not in apart_from:
            return (
                f"the output {name!r} keeps at most {high:.1%} of its values, and it needs "
                f"{GOOD_AGREEMENT:.0%}."
            )
    return None


def passes(
    verdict: Verdict | None, outputs: Sequence[OutputRow], fail_below: object
) -> bool | None:
    """Whether a model passes the gate. No gate gives None."""
    return None if fail_below is None else gate_failure(verdict, outputs, fail_below) is None


def unfit_to_ship(verdict: Verdict | None, recipe: Recipe | None) -> str | None:
    """Why a quantized model is not written unless that is forced, and what to do."""
    has_stand_ins = verdict is not None and verdict.stand_in
    if recipe is not None and recipe.random_ranges:
        why = (
            "stand-in samples, which real ones may not fit. --stand-in accepts that. Or pass"
            if has_stand_ins
            else "random inputs, and real ones would not fit them. --stand-in has better ones "
            "only for images and text. Pass"
        )
        return (
            f"its activation ranges were set on {why} real samples with --calib or --data, or "
            "choose a scheme that needs none, such as w8 or dynamic. --force writes it even so."
        )
    if verdict and has_stand_ins and verdict.qsnr is not None and verdict.qsnr < RUINED_DB:
        return (
            f"even on the stand-in samples it keeps only {verdict.qsnr:.1f} dB. `qanalyze stats` "
            "shows the cause, and --force writes it as it is."
        )
    if verdict is not None and verdict.grade == "broken":
        why = verdict.fault or (f"{verdict.headline.phrase}." if verdict.headline else "")
        return (
            f"it is broken: {why} `qanalyze stats` shows the cause, `qanalyze tune` repairs it, "
            "and --force writes it as it is."
        )
    return None
