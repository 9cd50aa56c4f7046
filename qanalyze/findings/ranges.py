"""Causes that lie in the range of an activation."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from qanalyze.findings.profile import (
    POOR,
    WIDE_ACTIVATIONS,
    ErrorProfile,
    Remedy,
    Symptom,
    decibels,
    noise,
    peak,
)
from qanalyze.graph.operators import OPERATORS
from qanalyze.quant.losses import CROWD
from qanalyze.results.findings import NO_EDIT, RecipeEdit
from qanalyze.results.stats import NodeRow, QuantizerRow

_RUINED = 20.0
"""In dB: a part of a tensor with less than this has collapsed."""
_DAMAGED = 25.0
"""In dB: a part that has less than this only because it shares a range is worth a finding."""
_MOST = 0.7
"""The share of crowded values that marks outliers. A Gaussian has 0.1, a Laplacian 0.3."""
_GAP = 8.0
"""Parts or channels this many times apart in size are of different kinds."""
_RANGE_GAP = 4.0
"""An input of a Concat whose range is this many times narrower than another's loses two bits."""
_LEAST_PART = 0.1
"""A smaller share of the channels is a few idle ones, and no part."""
_ONLY_PRODUCTS = (
    'op_types_to_quantize=["Conv", "Gather", "Gemm", "MatMul"], '
    'extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]}'
)
_NEARLY_ALL = 0.9
_SPOILT = 40.0
"""In dB. With nearly all values crowded, the outliers themselves prop the QSNR up to this."""
_FAINT = 25.0
"""In dB. Most probabilities are small by nature, so theirs must be this poor to count."""


def quantized_mask(profile: ErrorProfile) -> Iterator[Symptom]:
    """A mask sentinel sets a scale, and so the scores that the mask is added to are lost."""
    masks = [q for q in profile.result.quantizers if q.sentinels and q.nodes and _is_scaled(q)]
    if not any(
        noise(q.qsnr) > noise(_RUINED) and profile.added_by(*q.nodes) > noise(POOR) for q in masks
    ):
        return
    # A tool that quantizes masks quantizes every tensor, so the fix is a narrower placement.
    remedy = Remedy(
        "leave out --recipe, as the default placement spares masks"
        if profile.is_ours
        else "quantize only the inputs of MatMul and Conv, as `qanalyze quantize` does",
        ort_option=_ONLY_PRODUCTS,
    )
    for q in masks:
        scale = "its scale" if q.scale is None else f"a step of {q.scale:.3g}"
        lost = "" if q.qsnr is None else f", which leaves its other values {q.qsnr:.1f} dB"
        evidence = f"A mask sentinel gives {q.tensor} {scale}{lost}."
        yield Symptom(q.nodes, noise(q.qsnr), evidence, [remedy])


def clipping(profile: ErrorProfile) -> Iterator[Symptom]:
    """The data leaves the range, and a range that covered it would lose less."""
    calibrated_apart = profile.settings.get("calib") or profile.settings.get("from_recipe")
    if profile.settings.get("random_inputs") and (calibrated_apart or not profile.is_ours):
        return  # random inputs say nothing about a range that was calibrated on real ones
    for q in profile.quantizers:
        if not (q.scale and q.clip_share and q.low is not None and q.high is not None):
            continue
        clipped = noise(q.qsnr) * q.clip_share
        widening = (max(q.max or 0, q.high) - min(q.min or 0, q.low)) / (q.high - q.low)
        rounding = (_step_noise(q, q.rms) * widening**2) if _is_int(q) else noise(q.qsnr) - clipped
        added = min(clipped, profile.added_by(*q.nodes))
        if added > noise(POOR) and clipped > 2 * rounding:
            evidence = (
                f"{q.tensor} spans {q.min:.3g} to {q.max:.3g}, but its range is {q.low:.3g} to "
                f"{q.high:.3g}. Clipping {_percent(q.clipped)} of its values leaves "
                f"{decibels(clipped):.1f} dB."
            )
            symptom = profile.symptom(q.nodes, added, evidence, [_recalibration(profile)])
            yield replace(symptom, tensor=q.tensor)


def mixed_ranges(profile: ErrorProfile) -> Iterator[Symptom]:
    """A Concat or an output joins parts of very different size under one scale."""
    outputs = {row.name for row in profile.result.outputs}
    for q in filter(_is_int, profile.quantizers):
        origin = origin_of(profile, q.tensor)
        join = origin if origin is not None and origin.op == "Concat" else None
        passed_on = (profile.rows[name].tensor for name in q.nodes if is_mover(profile.rows[name]))
        is_output = not outputs.isdisjoint([q.tensor, *passed_on])
        if join is None and (not is_output or _holds_probabilities(profile, q)):
            continue
        sized = join if join and _has_sizes(profile, join) else None
        found = _small_input(profile, sized) if sized else _small_channels(q)
        limit = _RUINED
        if found is None and join is not None:
            found, limit = _narrow_input(profile, join), _DAMAGED
        if found is not None and (lost := _step_noise(q, found[1])) > noise(limit):
            evidence = (
                f"In {q.tensor}, {found[0]}. With one step of {_step(q):.3g} for all, the small "
                f"part keeps about {decibels(lost):.0f} dB."
            )
            nodes = [*([join.name] if join else []), *q.nodes]
            # A weight that evens the parts out has small values of its own, which need bits too.
            weighted = any(name in w.nodes for w in profile.result.weights for name in q.nodes)
            wider = [] if weighted else _wider(profile, q)
            symptom = profile.symptom(q.nodes, lost, evidence, wider)
            yield replace(symptom, nodes=nodes, sources=q.nodes, tensor=q.tensor)


def activation_outliers(profile: ErrorProfile) -> Iterator[Symptom]:
    """A few values set the range, and the rest crowd into a few steps."""
    for q in profile.quantizers:
        if q.crowded is None or q.crowded < _MOST or (q.clip_share or 0) > 0.5:
            continue
        added = max(_share_of(profile, q, profile.rows[name]) for name in q.nodes)
        bar = _SPOILT if q.crowded > _NEARLY_ALL else POOR
        if added * profile.gain > noise(_FAINT if _holds_probabilities(profile, q) else bar):
            evidence = (
                f"{q.tensor} {_extent(q)}, while {_percent(q.crowded)} of its values that are not "
                f"zero lie in the innermost 1/{CROWD} of the range. It keeps {q.qsnr:.1f} dB."
            )
            symptom = profile.symptom(q.nodes, added, evidence, _wider(profile, q))
            yield replace(symptom, tensor=q.tensor)


def _share_of(profile: ErrorProfile, q: QuantizerRow, row: NodeRow) -> float:
    """The part of a node's own noise that is due to one quantizer."""
    parts = [noise(profile.result.quantizers[index].qsnr) for index in row.quantizers]
    parts += [noise(weight.qsnr) for weight in profile.result.weights if row.name in weight.nodes]
    return profile.added_by(row.name) * min(noise(q.qsnr) / (sum(parts) or 1), 1)


def _extent(q: QuantizerRow) -> str:
    """Where the range comes from: the calibration, a few channels, or a few positions."""
    largest, peaks = peak(q.min, q.max), _peaks(q)
    if (calibrated := peak(q.low, q.high)) > _GAP * largest:
        return f"was calibrated up to {calibrated:.3g} but reaches only {largest:.3g} here"
    large = sorted((c for c in peaks if peaks[c] > largest / 4), key=lambda c: -peaks[c])
    if not large or len(large) > len(peaks) / 4:
        return f"reaches {largest:.3g} at a few tokens or positions"
    named = ", ".join(map(str, large[:3])) + (", ..." if len(large) > 3 else "")
    return f"reaches {largest:.3g} in {len(large)} of {len(q.chan_max or ())} channels ({named})"


def _wider(profile: ErrorProfile, q: QuantizerRow) -> list[Remedy]:
    """Suggest 16-bit activations, unless a recipe is in use: its overrides outrank the flag."""
    if q.scale is None or q.format == "int16" or profile.settings.get("from_recipe"):
        return []
    return [WIDE_ACTIVATIONS]


def _recalibration(profile: ErrorProfile) -> Remedy:
    if not profile.is_ours:
        return Remedy(
            "calibrate on samples like these, and keep their whole range",
            ort_option="calibrate_method=CalibrationMethod.MinMax",
        )
    calibrator = profile.settings.get("calibrator")
    whole = RecipeEdit(calibrator="minmax")
    if calibrator == "percentile":
        whole = RecipeEdit(percentile=100.0)
    if not profile.settings.get("calib"):
        return Remedy("take the ranges from the whole of this data", whole)
    advice, edit = "calibrate on samples that cover this data", whole
    if calibrator == "minmax":
        edit = NO_EDIT
    if profile.data is None:
        return Remedy(f"{advice}, or leave out `calib`", edit)
    return Remedy(advice, replace(edit, calib=profile.data))


def is_mover(row: NodeRow) -> bool:
    """Whether a node only moves values."""
    return row.op in OPERATORS and OPERATORS[row.op].keeps_scale


def origin_of(profile: ErrorProfile, tensor: str) -> NodeRow | None:
    """The row that computed all of a tensor's values, which were at most moved since."""
    row = profile.producers.get(tensor)
    while row is not None and is_mover(row) and row.op not in ("Slice", "Split", "Gather"):
        row = next(iter(profile.inputs(row)), None)
    return row


def _holds_probabilities(profile: ErrorProfile, q: QuantizerRow) -> bool:
    origin = origin_of(profile, q.tensor)
    return origin is not None and origin.op in ("Softmax", "Sigmoid")


def _has_sizes(profile: ErrorProfile, join: NodeRow) -> bool:
    parts = profile.inputs(join)
    return len(parts) > 1 and all(part.chan_rms for part in parts)


def _small_input(profile: ErrorProfile, join: NodeRow) -> tuple[str, float] | None:
    """The smallest input in words, and its root mean square, if the largest dwarfs it."""
    sizes = sorted(
        (size, part.tensor)
        for part in profile.inputs(join)
        if (size := math.sqrt(statistics.fmean((rms or 0) ** 2 for rms in part.chan_rms or ())))
    )
    if not sizes or sizes[-1][0] < _GAP * sizes[0][0]:
        return None
    (small, name), (large, other) = sizes[0], sizes[-1]
    return f"{name} has a root mean square of {small:.3g} and {other} one of {large:.3g}", small


def _narrow_input(profile: ErrorProfile, join: NodeRow) -> tuple[str, float] | None:
    """The same for inputs whose usual values are alike, but whose ranges lie far apart."""
    parts = [
        (peak(q.min, q.max), q.rms, q.tensor)
        for part in profile.inputs(join)
        for q in profile.result.quantizers
        if q.tensor == part.tensor and q.rms and peak(q.min, q.max)
    ]
    if not parts or max(parts)[0] < _RANGE_GAP * min(parts)[0]:
        return None
    (narrow, size, name), (wide, _, other) = min(parts), max(parts)
    return f"{name} reaches {narrow:.3g} and {other} reaches {wide:.3g}", size


def _small_channels(q: QuantizerRow) -> tuple[str, float] | None:
    """The same for the channels below the first wide gap in size."""
    peaks = sorted(_peaks(q).values(), reverse=True)
    cut = next((at for at, (a, b) in enumerate(pairwise(peaks), start=1) if a > _GAP * b), None)
    if cut is None or len(peaks) - cut < _LEAST_PART * len(peaks):
        return None
    small = peaks[cut:]
    words = f"{cut} channels reach {peaks[0]:.3g} and {len(small)} only {small[0]:.3g}"
    return words, statistics.median(small) / 2


def _peaks(q: QuantizerRow) -> dict[int, float]:
    """The largest magnitude in each channel that is not all zeros."""
    ends = zip(q.chan_min or (), q.chan_max or (), strict=True)
    return {channel: largest for channel, pair in enumerate(ends) if (largest := peak(*pair))}


def _is_int(q: QuantizerRow) -> bool:
    return q.format.startswith("int")


def _is_scaled(q: QuantizerRow) -> bool:
    return _is_int(q) or q.scale is not None


def _step(q: QuantizerRow) -> float:
    """The scale. That of a dynamic quantizer is at most what all the data would give."""
    return q.scale or (max(q.max or 0, 0) - min(q.min or 0, 0)) / 255


def _step_noise(q: QuantizerRow, rms: float | None) -> float:
    """What rounding costs values of this root mean square."""
    return min(_step(q) / (math.sqrt(12) * rms), 1) ** 2 if rms else 0.0


def _percent(share: float | None) -> str:
    return f"{100 * (share or 0):.3g}%"
