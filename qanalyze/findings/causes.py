"""The table of causes, and the ranked findings that it gives for a result."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from qanalyze.findings import limits, nodes, ranges
from qanalyze.findings.fixes import write_fix
from qanalyze.findings.profile import ErrorProfile, Symptom, noise
from qanalyze.results.stats import Finding, StatsResult

_NEGLIGIBLE = 45.0
"""In dB: a cause that leaves the output better than this is not worth a finding."""
_LEAST_SHARE = 0.15
"""Nor is one with less than this share of the noise that worse causes leave unexplained."""
_FIXED_SHARE = 0.8
_MOST_FIXED = 8
"""A fix keeps the worst places in float: that share of the harm, in at most this many."""


@dataclass(frozen=True)
class Cause:
    """One reason for error."""

    name: str
    find: Callable[[ErrorProfile], Iterable[Symptom]]
    fault: bool = False
    """It is wrong wherever it shows, however small its share, so the fix covers every place."""
    yields_to: Sequence[str] = ()
    """Earlier causes that explain the same symptom better, where they have the same nodes."""


_NOT_IN_ROWS = ("accumulator-overflow", "runtime-gap")
"""The rows are measured without these, so they explain none of the rows' noise."""
_FAULTS = ("quantized-mask", "float-overflow", "bias-saturation")
_ROOTS = (*_FAULTS, "mixed-ranges", "clipping", "weight-channel-spread")

CAUSES = (
    Cause("quantized-mask", ranges.quantized_mask, fault=True),
    Cause("float-overflow", limits.float_overflow, fault=True),
    Cause("accumulator-overflow", limits.accumulator_overflow, fault=True),
    Cause("bias-saturation", limits.bias_saturation, fault=True),
    Cause("runtime-gap", limits.runtime_gap, fault=True),
    Cause("mixed-ranges", ranges.mixed_ranges, yields_to=_FAULTS),
    Cause("clipping", ranges.clipping, yields_to=_FAULTS),
    Cause("weight-channel-spread", nodes.weight_channel_spread, yields_to=_FAULTS),
    Cause("activation-outliers", ranges.activation_outliers, yields_to=(*_FAULTS, "mixed-ranges")),
    Cause("mean-shift", nodes.mean_shift, yields_to=(*_ROOTS, "activation-outliers")),
    Cause("error-amplifier", nodes.error_amplifier, yields_to=(*_ROOTS, "activation-outliers")),
)
"""Where two do the same harm, the earlier ranks first."""


def with_findings(result: StatsResult) -> StatsResult:
    """`result` with the findings that its figures give."""
    return replace(result, findings=find_causes(result))


def find_causes(result: StatsResult) -> list[Finding]:
    """One finding for each cause that the figures show, the most harmful first."""
    profile = ErrorProfile(result)
    blamed: dict[str, set[str]] = {}
    found = []
    for cause in CAUSES:
        explained = set().union(*(blamed.get(name, ()) for name in cause.yields_to))
        symptoms = [s for s in cause.find(profile) if not s.exclude or set(s.exclude) - explained]
        symptoms.sort(key=lambda symptom: -symptom.harm)
        harm = sum(symptom.harm for symptom in symptoms)
        if symptoms and (cause.fault or harm > noise(_NEGLIGIBLE)):
            blamed[cause.name] = {name for symptom in symptoms for name in symptom.exclude}
            found.append((min(harm, 1), cause, symptoms))
    findings, unexplained = [], profile.total * profile.gain
    for harm, cause, symptoms in sorted(found, key=lambda item: -item[0]):
        if cause.fault or harm > _LEAST_SHARE * min(unexplained, 1):
            findings.append(_finding(profile, cause, symptoms))
            unexplained -= 0 if cause.name in _NOT_IN_ROWS else harm
    return findings


def _finding(profile: ErrorProfile, cause: Cause, symptoms: Sequence[Symptom]) -> Finding:
    """`symptoms` come worst first."""
    worst, sums = symptoms[0], list(accumulate(symptom.harm for symptom in symptoms))
    enough = 1 + sum(harm < _FIXED_SHARE * sums[-1] for harm in sums)
    fixed = symptoms if cause.fault else symptoms[: min(enough, _MOST_FIXED)]
    names = [name for symptom in fixed for name in symptom.exclude]
    fix, flags, exclude = write_fix(profile, worst.remedies, names)
    more = f" That is the worst of {len(symptoms):,} such places." if len(symptoms) > 1 else ""
    return Finding(
        cause=cause.name,
        nodes=list(dict.fromkeys(name for symptom in symptoms for name in symptom.nodes)),
        evidence=worst.evidence + more,
        fix=fix,
        flags=flags,
        exclude=exclude,
    )
