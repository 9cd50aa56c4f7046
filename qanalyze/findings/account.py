"""The account of a model that is not good, where no named cause explains most of its error."""

from collections.abc import Collection
from itertools import accumulate

from qanalyze.findings.profile import (
    INTEGER_FORMS,
    WIDE_ACTIVATIONS,
    ErrorProfile,
    Remedy,
    Symptom,
    decibels,
    noise,
)
from qanalyze.results.findings import RecipeEdit

SENSITIVE, SPREAD = "sensitive-nodes", "spread-error"
_FEW, _MOST = 3, 0.5
"""A few nodes are to blame if so many cause this share of the harm."""
_MAINLY = 0.65


def account(profile: ErrorProfile, explained: Collection[str]) -> tuple[str, Symptom]:
    """Of the nodes that are not `explained`: the name of the cause, and all that shows it."""
    names = profile.by_harm(n for n in profile.rows if n not in explained and profile.harm(n))
    if not names:
        evidence = "No node that was measured adds the error, so it arises in one that was skipped."
        return SPREAD, Symptom([], 0, evidence, [Remedy("see the skipped nodes, with --all")])
    sums = list(accumulate(map(profile.harm, names)))
    total, share = sum(map(profile.harm, profile.rows)), _weights_share(profile, names)
    half = 1 + sum(harm < _MOST * sums[-1] for harm in sums)
    carrier = (
        "the weights"
        if share > _MAINLY
        else "the activations"
        if share < 1 - _MAINLY
        else "both weights and activations"
    )
    carried = f"It comes from {carrier}: the weights' share is {share:.0%}."
    if profile.result.weights_share is None:
        carried = f"By a rough estimate, it comes from {carrier}."
    about = "" if profile.is_measured else "about "
    alone = f"{names[0]} alone leaves {about}{decibels(sums[0]):.1f} dB"
    if half <= _FEW and (2 * half <= len(names) or len(names) == 1):
        names = names[: 1 + sum(harm < 0.8 * sums[-1] for harm in sums[:_FEW])]
        harm = sums[len(names) - 1]
        evidence = f"{alone}, and these nodes cause {harm / total:.0%} of the error. {carried}"
        return SENSITIVE, Symptom(names, harm, evidence, _model_wide(profile, share))
    evidence = (
        f"The error is spread over many nodes: it takes {half} of {len(names)} to make half of "
        f"it, and {alone}. {carried}"
    )
    return SPREAD, Symptom(names, sums[-1], evidence, _model_wide(profile, share))


def _weights_share(profile: ErrorProfile, names: Collection[str]) -> float:
    result = profile.result
    if result.weights_share is not None:
        return result.weights_share
    of_weights: dict[str, float] = {}
    for weight in result.weights:
        of_weights |= {name: of_weights.get(name, 0) + noise(weight.qsnr) for name in weight.nodes}
    total = 0.0
    for name in names:
        rest = sum(noise(result.quantizers[at].qsnr) for at in profile.rows[name].quantizers)
        total += (
            profile.harm(name) * of_weights.get(name, 0) / (of_weights.get(name, 0) + rest or 1)
        )
    return total / sum(map(profile.harm, names))


def _model_wide(profile: ErrorProfile, share: float) -> list[Remedy]:
    formats = [(row.format or "").split("/") for row in profile.rows.values()]
    weights = {row.format for row in profile.result.weights}
    narrow = {f"int{bits}" for bits in range(2, 8)} & weights
    settings, remedies = profile.settings, list[Remedy]()
    is_free = not (profile.is_ours and settings.get("from_recipe"))
    is_integer = any(label.startswith("int") for label in weights)
    if share > 1 - _MAINLY and is_integer:
        if profile.is_ours and settings.get("plain") and settings.get("rounding") != "gptq":
            remedies.append(Remedy("round the weights by GPTQ", RecipeEdit(rounding="gptq")))
        if any(row.per == "tensor" for row in profile.result.weights) and not profile.is_ours:
            remedies.append(
                Remedy(
                    "give each channel its own scale",
                    ort_option="per_channel=True",
                    forms=INTEGER_FORMS,
                )
            )
        if profile.is_ours and is_free:
            bits = 8 if narrow else 16
            wider = RecipeEdit(weight_bits=bits)
            remedies.append(Remedy(f"use {bits}-bit weights", wider, first=False))
    is_static = any(q.scale is not None and q.format != "int16" for q in profile.quantizers)
    if share < _MAINLY and is_static and is_free and any(f[-1].startswith("int") for f in formats):
        if profile.is_ours and settings.get("plain") and settings.get("calibrator") == "minmax":
            clipped = RecipeEdit(calibrator="mse")
            remedies.append(Remedy("clip the rarest values", clipped, first=False))
        remedies.append(WIDE_ACTIVATIONS)
    return remedies
