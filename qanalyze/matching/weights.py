"""Each weight of the reference beside the other model's, in one layout and on one scale."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qanalyze.graph.weight_layout import weight_axes
from qanalyze.matching import stored
from qanalyze.matching.nodes import family
from qanalyze.matching.steps import Operation
from qanalyze.matching.structure import Alignment
from qanalyze.metrics.figures import Array
from qanalyze.quant.coding import Coding


@dataclass(frozen=True)
class WeightPair:
    """Two arrays of one shape."""

    ref: Array
    """The reference's weight, times any gains that the other model folded in, such as a norm's."""
    other: Array
    axis: int | None
    """The output channels' axis."""
    coding: Coding | None
    """How the other model stores it, with `axis` as in this layout. None for plain floats."""
    gain: Array | float = 1.0
    """The factor on each output channel that the other model stores with it."""


def pair_weight(alignment: Alignment, ref: Operation, index: int) -> WeightPair | None:
    """Pair weight `index` of a reference step with the other model's, if that has one."""
    other, operand = alignment.heads.get(ref), ref.inputs[index]
    if other is None or operand is None:
        return None
    if family(other) != family(ref) or index not in stored.weight_indices(other):
        return None
    expected = stored.weight(alignment.reference, ref, index)
    found = stored.weight(alignment.other, other, index)
    if expected is None or found is None or expected.ndim != found.ndim:
        return None
    gains = [stored.gain(alignment.reference, step) for step in _absorbed(alignment, ref)]
    factor = np.asarray(math.prod(gain for gain in gains if gain is not None))
    if (factor != 1).any() and (expected := stored.scaled(ref, expected, factor)) is None:
        return None
    axis, summed = weight_axes(ref.plain, index, expected.ndim)
    flipped = weight_axes(other.plain, index, expected.ndim)[0] != axis
    found = found.T if flipped else found
    if found.shape != expected.shape:
        return None
    if (alpha := _alpha(other) / _alpha(ref)) != 1:
        found = found * alpha
    coding = stored.weight_coding(alignment.other, other, index)
    is_bare = other.multiplies and not all(tensor.is_real for tensor in other.sources)
    if is_bare and coding and coding.scale is not None:
        # The file holds only the product of the input's scale and the weight's, so the weight's
        # share of it is the one that fits best.
        share = float(np.vdot(found, expected)) / (float(np.vdot(found, found)) or 1.0) or 1.0
        found, coding = found * share, replace(coding, scale=coding.scale * share)
    smoothing = alignment.smoothed.get(other.sources[0]) if other.sources else None
    if smoothing is not None:
        gain = stored.gain(alignment.other, smoothing)
        if gain is None or (gain.size != 1 and summed != weight_axes(ref.plain, 1, found.ndim)[1]):
            return None
        if (found := stored.scaled(ref, found, gain, inputs=True)) is None:
            return None
    if coding is not None and flipped:
        coding = coding.transposed()
    return WeightPair(expected, found, axis, coding, factor / alpha)


def pair_projection(
    alignment: Alignment, ref: Operation, attention: Operation
) -> WeightPair | None:
    """Pair a query, key or value weight with the nearest part of an Attention's packed weight."""
    if stored.weight_indices(attention) != [1] or stored.weight_indices(ref) != [1]:
        return None
    expected = stored.weight(alignment.reference, ref, 1)
    packed = stored.weight(alignment.other, attention, 1)
    if expected is None or packed is None:
        return None
    widths = attention.attribute("qkv_hidden_sizes") or [packed.shape[1] // 3] * 3
    parts = [packed, *np.split(packed, np.cumsum(widths[:2]), axis=1)]
    if not (fitting := [part for part in parts if part.shape == expected.shape]):
        return None
    found = min(fitting, key=lambda part: float(np.linalg.norm(part - expected)))
    return WeightPair(expected, found, 1, stored.weight_coding(alignment.other, attention, 1))


def pair_constant(alignment: Alignment, ref: Operation, index: int) -> WeightPair | None:
    """Pair any other float constant of a reference step, such as the gain of a normalization."""
    other = alignment.heads.get(ref)
    if other is None or other.op != ref.op:
        return None
    places = [at for at, operand in enumerate(other.inputs) if operand and not operand.tensor]
    place = places[0] if len(places) == 1 and len(ref.inputs) == 2 else index
    expected = stored.real_constant(alignment.reference, ref.input(index))
    found = stored.real_constant(alignment.other, other.input(place))
    if (
        expected is None
        or found is None
        or expected.size != found.size
        or expected.dtype.kind != "f"
    ):
        return None
    coding = stored.weight_coding(alignment.other, other, place)
    return WeightPair(expected, found.reshape(expected.shape), None, coding)


def pair_bias(alignment: Alignment, ref: Operation) -> WeightPair | None:
    """Pair a layer's bias, after applying all that the other model folded into it."""
    other, view = alignment.heads.get(ref), alignment.reference
    found = stored.real_constant(alignment.other, other.input(2)) if other else None
    if other is None or found is None or found.dtype.kind != "f":
        return None
    given = stored.real_constant(view, ref.input(2))
    expected = np.zeros(1) if given is None else given.ravel() * ref.attribute("beta", 1.0)
    for step in _absorbed(alignment, ref):
        gain = stored.gain(view, step)
        added = stored.real_constant(view, step.constant_term("Add"))
        if step.op == "BatchNormalization":
            added, mean = (stored.real_constant(view, step.input(at)) for at in (2, 3))
            expected = expected if mean is None else expected - mean
        expected = expected * (1 if gain is None else gain) + (
            0 if added is None else added.ravel()
        )
    if expected.size != found.size:
        return None
    found = found.ravel() * other.attribute("beta", 1.0)
    return WeightPair(expected, found, None, stored.weight_coding(alignment.other, other, 2))


def _absorbed(alignment: Alignment, ref: Operation) -> Iterator[Operation]:
    step = ref.outputs[0].follower
    while step is not None and step in alignment.absorbed:
        yield step
        step = step.outputs[0].follower


def _alpha(step: Operation) -> float:
    return float(step.attribute("alpha", 1.0) or 1.0) if step.op == "Gemm" else 1.0
