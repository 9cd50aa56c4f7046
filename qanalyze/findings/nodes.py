"""Causes that lie in a node's weight, or in what it does with error."""

import math
from collections.abc import Iterator

from qanalyze.findings.profile import (
    INTEGER_FORMS,
    POOR,
    ErrorProfile,
    Remedy,
    Symptom,
    decibels,
    noise,
)
from qanalyze.results.findings import RecipeEdit

_SPREAD = 3.0
"""The largest channel over the median one, from which a shared scale costs 1.5 bits."""
_WEAK_CHANNELS = 30.0
"""In dB. With a scale of its own, an 8-bit channel has about 40."""
_MOSTLY = 0.5
_LEAST_IN_CHANNEL = 4
_GAIN = 10.0
"""In dB: how much an amplifier's output is worse than what it receives."""
_LITTLE = 0.25
"""The most of its output's noise that an amplifier adds itself."""
_LOOK_BACK = 3
"""A square root only gives back the QSNR that a square, this many rows before, had added."""
_MOST_SOURCES = 8


def weight_channel_spread(profile: ErrorProfile) -> Iterator[Symptom]:
    """One scale covers output channels of very different size."""
    for weight in profile.result.weights:
        weak, whole, spread = weight.chan_qsnr_quartile, weight.qsnr, weight.peak_spread
        if weight.per != "tensor" or weak is None or whole is None or spread is None:
            continue
        if weak > _WEAK_CHANNELS or (spread < _SPREAD and whole - weak < 10):
            continue
        evidence = (
            f"One scale covers all of {weight.name}, whose largest channel reaches {spread:.3g} "
            f"times as far as its median one. A quarter of the channels keep {weak:.1f} dB or less."
        )
        # The tensor's QSNR understates the harm, and the weak channels' overstates it.
        added = math.sqrt(noise(whole) * noise(weak))
        remedies = _finer_weights(profile, weight.q_format)
        yield profile.symptom(weight.nodes, added, evidence, remedies)


def mean_shift(profile: ErrorProfile) -> Iterator[Symptom]:
    """A node's own error is mostly a constant in each channel."""
    for row in profile.rows.values():
        share = row.offset_share if row.local_qsnr is None else row.local_offset_share
        each = row.elements / len(row.chan_err or [0])
        added = profile.added_by(row.name)
        if share is None or each < _LEAST_IN_CHANNEL or added < noise(POOR):
            continue
        # Of pure noise, the mean of n values takes 1/n.
        if (share := (share * each - 1) / (each - 1)) > _MOSTLY:
            evidence = (
                f"{row.name} keeps {decibels(added):.1f} dB by itself, and {share:.0%} of that "
                "error is a constant offset in each channel."
            )
            remedy = Remedy("let `qanalyze tune` correct the biases", first=False)
            if profile.is_ours and profile.settings.get("plain"):
                corrected = RecipeEdit(repair=("bias-correction",))
                remedy = Remedy("correct the biases", corrected, first=False)
            yield profile.symptom([row.name], added * share, evidence, [remedy])


def error_amplifier(profile: ErrorProfile) -> Iterator[Symptom]:
    """A node adds little itself, but its output is far worse than its inputs."""
    for row in profile.rows.values():
        given = noise(row.qsnr)
        if given < noise(POOR) or row.nonfinite or row.sentinels:
            continue
        received, before = profile.received(row), profile.received(row, _LOOK_BACK)
        measured = row.local_qsnr is not None or row.format is None
        if not (measured and 0 < received < given * noise(_GAIN) and before < given * _LITTLE):
            continue
        # A later node may take it back, as the Tanh of a GELU does for the cube before it.
        left = given * profile.surviving([row.name])
        lasts = received < left * _LITTLE and profile.added_by(row.name) < given * _LITTLE
        if lasts and (sources := _sources(profile, row.name)):
            evidence = (
                f"{row.name} ({row.op}) receives {decibels(received):.1f} dB and gives "
                f"{row.qsnr:.1f} dB, though it adds little error itself."
            )
            yield Symptom([row.name], left, evidence, sources=sources)


def _sources(profile: ErrorProfile, name: str) -> list[str]:
    """The nodes upstream that add the most error."""
    names = [row.name for row in profile.ancestors(profile.rows[name])]
    ranked = sorted(names, key=profile.added_by, reverse=True)[:_MOST_SOURCES]
    return [node for node in ranked if profile.added_by(node) > profile.added_by(ranked[0]) / 100]


def _finer_weights(profile: ErrorProfile, q_format: str | None) -> list[Remedy]:
    scheme = profile.settings.get("scheme")
    if profile.is_ours and q_format is not None:
        return [Remedy("use 16-bit weights", RecipeEdit(weight_bits=16), first=False)]
    if profile.settings.get("from_recipe") and scheme != "int8-per-tensor":
        return []
    advice = "give each channel its own scale" + ("" if profile.is_ours else " (from opset 13)")
    return [Remedy(advice, RecipeEdit(scheme="int8"), "per_channel=True", forms=INTEGER_FORMS)]
