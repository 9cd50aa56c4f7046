"""The table of causes, and the ranked findings that it gives for a result."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from qanalyze.findings import limits, nodes, ranges, structure
from qanalyze.findings.account import SPREAD, account
from qanalyze.findings.fixes import with_neighbours, write_fix
from qanalyze.findings.profile import ErrorProfile, Symptom, noise
from qanalyze.results.findings import Finding
from qanalyze.results.stats import StatsResult

_NEGLIGIBLE = 45.0
"""In dB: a cause that leaves the output better than this is not worth a finding."""
_LEAST_SHARE = 0.15
"""Nor is one with less than this share of the noise that worse causes leave unexplained."""
_EXPLAINS = 0.45
"""A cause must have this share of the harm to stand for a model that is not good."""
_ROOM_TO_GAIN = 25.0
"""In dB: under this, a good model that was not repaired gets an account too."""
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
    names_readers: bool = False
    """Its symptoms name every reader of a tensor, of which an earlier cause may explain some."""


SLOW = "slower-than-float"
HIDDEN = ("accumulator-overflow", "kernel-saturation", "float-weights")
"""No verdict on this CPU shows these."""
_NOT_IN_ROWS = (*HIDDEN, "runtime-gap", SLOW)
"""The rows are measured without these, so they explain none of the rows' noise."""
_OF_ACTIVATIONS = ("mixed-ranges", "clipping", "activation-outliers")
_FAULTS = ("quantized-mask", "float-overflow", "bias-saturation", "lost-activation")
_ROOTS = (*_FAULTS, "mixed-ranges", "clipping", "weight-channel-spread")

CAUSES = (
    Cause("quantized-mask", ranges.quantized_mask, fault=True),
    Cause("float-overflow", limits.float_overflow, fault=True),
    Cause("accumulator-overflow", limits.accumulator_overflow, fault=True),
    Cause("bias-saturation", limits.bias_saturation, fault=True),
    Cause("lost-activation", structure.lost_activation, fault=True),
    Cause("kernel-saturation", limits.kernel_saturation, fault=True),
    Cause("runtime-gap", limits.runtime_gap, fault=True),
    Cause("mixed-ranges", ranges.mixed_ranges, yields_to=_FAULTS),
    Cause("clipping", ranges.clipping, yields_to=_FAULTS),
    Cause("weight-channel-spread", nodes.weight_channel_spread, yields_to=_FAULTS),
    Cause(
        "activation-outliers",
        ranges.activation_outliers,
        yields_to=(*_FAULTS, "mixed-ranges"),
        names_readers=True,
    ),
    Cause("mean-shift", nodes.mean_shift, yields_to=(*_ROOTS, "activation-outliers")),
    Cause("error-amplifier", nodes.error_amplifier, yields_to=(*_ROOTS, "activation-outliers")),
    Cause("float-weights", structure.float_weights, fault=True),
    Cause(SLOW, structure.slower_than_float, fault=True),
)
"""Where two do the same harm, the earlier ranks first."""


@dataclass(frozen=True)
class Diagnosis:
    """A cause that the figures show."""

    cause: str
    symptoms: Sequence[Symptom]
    """The worst first."""
    harm: float
    fault: bool = False

    @property
    def sources(self) -> list[str]:
        """The nodes that a fix acts on."""
        return list(dict.fromkeys(name for symptom in self.symptoms for name in symptom.exclude))


def with_findings(result: StatsResult, data: str | None = None) -> StatsResult:
    """`result` with the findings that its figures give. Their fixes are not tried."""
    profile = ErrorProfile(result, data)
    return replace(result, findings=[untried(profile, found) for found in diagnose(profile)])


def diagnose(profile: ErrorProfile) -> list[Diagnosis]:
    """The causes, the most harmful first. A model that is not good gets at least one."""
    found, kept = sorted(_named(profile), key=lambda d: -d.harm), []
    total = unexplained = sum(map(profile.harm, profile.rows))
    for diagnosis in found:
        if diagnosis.fault or diagnosis.harm > _LEAST_SHARE * min(unexplained, 1):
            kept.append(diagnosis)
            unexplained -= 0 if diagnosis.cause in _NOT_IN_ROWS else diagnosis.harm
    worst = profile.by_harm(profile.rows)[:1]
    if not _needs_account(profile):
        return kept
    if any(d.cause == "runtime-gap" and d.harm > total for d in kept):
        return kept
    shown = [diagnosis for diagnosis in kept if diagnosis.cause not in _NOT_IN_ROWS]
    enough = _EXPLAINS * min(total, 1)
    if not profile.is_measured:
        if shown and sum(diagnosis.harm for diagnosis in shown) >= enough:
            return kept
        cause, symptom = account(profile, [name for d in shown for name in d.sources])
        return [*kept, Diagnosis(cause, [symptom], symptom.harm)]
    leader = next((d for d in shown if set(worst) <= set(d.sources) and d.harm >= enough), None)
    if leader is None:
        cause, symptom = account(profile, ())
        leader = Diagnosis(cause, [symptom], symptom.harm)
    ahead = [d for d in kept if d.fault and d.harm >= min(leader.harm, 1) and d is not leader]
    return [*ahead, leader, *(d for d in kept if d is not leader and d not in ahead)]


def _needs_account(profile: ErrorProfile) -> bool:
    if (verdict := profile.result.verdict) is None or not verdict.is_measured:
        return False
    is_near = verdict.qsnr is not None and verdict.qsnr < _ROOM_TO_GAIN
    return not verdict.looks_good or (is_near and bool(profile.settings.get("plain")))


def _named(profile: ErrorProfile) -> Iterator[Diagnosis]:
    blamed: dict[str, set[str]] = {}
    for cause in CAUSES:
        explained = set().union(*(blamed.get(name, ()) for name in cause.yields_to))
        symptoms = [s for s in cause.find(profile) if not s.exclude or set(s.exclude) - explained]
        if cause.names_readers:
            symptoms = [_without(symptom, explained) for symptom in symptoms]
        symptoms.sort(key=lambda symptom: -symptom.harm)
        harm = sum(symptom.harm for symptom in symptoms)
        if not symptoms or not (cause.fault or harm > noise(_NEGLIGIBLE)):
            continue
        blamed[cause.name] = {name for symptom in symptoms for name in symptom.exclude}
        harm = min(harm, 1)
        if profile.is_measured and cause.name not in _NOT_IN_ROWS:
            symptoms.sort(key=lambda s: -max(map(profile.harm, s.exclude), default=0))
            harm = sum(map(profile.harm, blamed[cause.name] - explained))
            if cause.name in _OF_ACTIVATIONS:
                share = 1 - (profile.result.weights_share or 0)
                harm = min(harm, share * sum(map(profile.harm, profile.rows)))
        yield Diagnosis(cause.name, symptoms, harm, cause.fault)


def _without(symptom: Symptom, explained: Collection[str]) -> Symptom:
    """A quantizer may also be read by a Concat, which the more basic cause already names."""
    return replace(symptom, nodes=[name for name in symptom.nodes if name not in explained])


def untried(
    profile: ErrorProfile,
    diagnosis: Diagnosis,
    names: Sequence[str] | None = None,
    simulated: str | None = None,
) -> Finding:
    """A finding with the advice that its cause suggests.

    `names` are the nodes to keep in float, and `simulated` is as for `write_fix`.
    """
    symptoms = diagnosis.symptoms
    worst, sums = symptoms[0], list(accumulate(symptom.harm for symptom in symptoms))
    enough = 1 + sum(harm < _FIXED_SHARE * sums[-1] for harm in sums)
    fixed = symptoms if diagnosis.fault else symptoms[: min(enough, _MOST_FIXED)]
    if names is None:
        most = _MOST_FIXED if diagnosis.cause == SPREAD else None
        names = [name for symptom in fixed for name in symptom.exclude][:most]
    more = f" That is the worst of {len(symptoms):,} such places." if len(symptoms) > 1 else ""
    blamed = [name for symptom in symptoms for name in symptom.nodes]
    is_ranked = profile.is_measured and set(blamed) == set(diagnosis.sources)
    is_ranked &= diagnosis.cause not in _NOT_IN_ROWS
    return Finding(
        cause=diagnosis.cause,
        nodes=profile.by_harm(blamed) if is_ranked else list(dict.fromkeys(blamed)),
        evidence=worst.evidence + more,
        **write_fix(profile, worst.remedies, with_neighbours(profile, symptoms, names), simulated),
    )
