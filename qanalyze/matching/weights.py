"""Each weight of the reference beside the other model's, in one layout and on one scale."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qanalyze.graph.weight_layout import WeightLayout, weight_axes
from qanalyze.matching import stored
from qanalyze.matching.nodes import family
from qanalyze.matching.steps import Coding, Step
from qanalyze.matching.structure import Alignment
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class WeightPair:
    """Two arrays of one shape."""

    own: Array
    """With the gains that the other model folded into it, such as a BatchNormalization's."""
    its: Array
    axis: int | None
    """The output channels' axis."""
    coding: Coding | None
    """How the other model stores it, with `axis` as in this layout. None for plain floats."""
    gain: Array | float = 1.0
    """The factor on each output channel that the other model stores with it."""


def pair_weight(alignment: Alignment, own: Step, index: int) -> WeightPair | None:
    """Weight `index` of a reference step, or None when the other model has no like weight."""
    its, operand = alignment.heads.get(own), own.inputs[index]
    if its is None or operand is None or family(its) != family(own):
        return None
    if index not in stored.weight_indices(its):
        return None
    mine = stored.weight(alignment.reference, own, index)
    theirs = stored.weight(alignment.other, its, index)
    if mine is None or theirs is None or mine.ndim != theirs.ndim:
        return None
    gains = [stored.gain(alignment.reference, step) for step in _absorbed(alignment, own)]
    factor = np.asarray(math.prod(gain for gain in gains if gain is not None))
    if (factor != 1).any() and (mine := stored.folded(own, mine, factor)) is None:
        return None
    axis, summed = weight_axes(own.plain, index, mine.ndim)
    flipped = weight_axes(its.plain, index, mine.ndim)[0] != axis
    theirs = theirs.T if flipped else theirs
    if theirs.shape != mine.shape:
        return None
    if (alpha := _alpha(its) / _alpha(own)) != 1:
        theirs = theirs * alpha
    smoothing = alignment.smoothed.get(its.sources[0]) if its.sources else None
    if smoothing is not None:
        gain = stored.gain(alignment.other, smoothing)
        if gain is None or (theirs := _unsmoothed(own, theirs, gain, summed)) is None:
            return None
    coding = stored.weight_coding(alignment.other, its, index)
    if coding is not None and flipped:
        coding = coding.transposed()
    return WeightPair(mine, theirs, axis, coding, factor / alpha)


def pair_constant(alignment: Alignment, own: Step, index: int) -> WeightPair | None:
    """Any other float constant of a reference step, such as the gain of a normalization."""
    its = alignment.heads.get(own)
    if its is None or its.op != own.op:
        return None
    places = [at for at, operand in enumerate(its.inputs) if operand and not operand.tensor]
    place = places[0] if len(places) == 1 and len(own.inputs) == 2 else index
    mine = stored.real_constant(alignment.reference, own.input(index))
    theirs = stored.real_constant(alignment.other, its.input(place))
    if mine is None or theirs is None or mine.size != theirs.size or mine.dtype.kind != "f":
        return None
    coding = stored.weight_coding(alignment.other, its, place)
    return WeightPair(mine, theirs.reshape(mine.shape), None, coding)


def pair_bias(alignment: Alignment, own: Step) -> WeightPair | None:
    """The bias of a product, with all that the other model folded into it."""
    its, view = alignment.heads.get(own), alignment.reference
    theirs = stored.real_constant(alignment.other, its.input(2)) if its else None
    if its is None or theirs is None or theirs.dtype.kind != "f":
        return None
    given = stored.real_constant(view, own.input(2))
    mine = np.zeros(1) if given is None else given.ravel() * own.attribute("beta", 1.0)
    for step in _absorbed(alignment, own):
        gain = stored.gain(view, step)
        added = stored.real_constant(view, step.constant_term("Add"))
        if step.op == "BatchNormalization":
            added, mean = (stored.real_constant(view, step.input(at)) for at in (2, 3))
            mine = mine if mean is None else mine - mean
        mine = mine * (1 if gain is None else gain) + (0 if added is None else added.ravel())
    if mine.size != theirs.size:
        return None
    theirs = theirs.ravel() * its.attribute("beta", 1.0)
    return WeightPair(mine, theirs, None, stored.weight_coding(alignment.other, its, 2))


def _absorbed(alignment: Alignment, own: Step) -> Iterator[Step]:
    step = own.outputs[0].follower
    while step is not None and step in alignment.absorbed:
        yield step
        step = step.outputs[0].follower


def _alpha(step: Step) -> float:
    return float(step.attribute("alpha", 1.0) or 1.0) if step.op == "Gemm" else 1.0


def _unsmoothed(step: Step, weight: Array, gain: Array, summed: int | None) -> Array | None:
    """The weight that acts on the unscaled input as `weight` does on the scaled one."""
    if gain.size == 1:
        return np.asarray(weight * gain.item(), np.float32)
    layout = WeightLayout.of(step.plain, weight.shape)
    if layout is None or layout.input_axis != summed or layout.inputs != gain.size:
        return None
    return layout.scale_inputs(weight, gain).astype(np.float32)
