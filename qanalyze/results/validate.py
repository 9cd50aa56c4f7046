"""The result of `validate`."""

from dataclasses import dataclass

from qanalyze.results.base import Result
from qanalyze.results.metrics import Score, TaskName
from qanalyze.results.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class Changed:
    """A sample whose output moved."""

    sample: int
    file: str | None = None
    distance: float
    """How far it moved, in the task's own measure, such as KL divergence or 1 − cosine."""
    flips: int | None = None
    """Its answers that changed: its class, or else its tokens, pixels, labels or boxes."""
    label: int | float | None = None
    reference: int | float | None = None
    candidate: int | float | None = None
    """The class or the value, where a sample has just one."""
    reference_confidence: float | None = None
    candidate_confidence: float | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ValidateResult(Result):
    """Task metrics of the float model and of the candidate."""

    kind: str = "validate"
    verdict: Verdict | None = None
    task: TaskName
    output: str
    samples: int
    metrics: list[Score]
    """The main one first."""
    flipped: int | None = None
    """The answers that changed, as `Changed.flips` counts them."""
    broken: int | None = None
    mended: int | None = None
    """Predictions that went from right to wrong, and from wrong to right."""
    nonfinite: int = 0
    """Samples for which either output holds NaN or an infinity."""
    changed: list[Changed]
    """The samples that changed most."""
    distance_quantiles: list[float]
    """`Changed.distance` over all samples, at 0%, 1%, ... 100%."""
    classes: list[str] | None = None
    target_met: bool | None = None
    """Whether the main metric dropped by at most `max_drop`, with and without optimisations."""
    missed: str | None = None
    """Why not."""
    _table = "metrics"
