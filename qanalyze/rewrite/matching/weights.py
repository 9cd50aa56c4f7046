"""Each weight of the reference beside the other model's, in one layout and on one scale."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qanalyze.graph.operators import weight_axes
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.matching import stored
from qanalyze.rewrite.matching.likeness import family
from qanalyze.rewrite.matching.steps import Coding, Step
from qanalyze.rewrite.matching.structure import Alignment


@dataclass(frozen=True)
class WeightPair:
    """Two arrays of one shape."""

    name: str
    own: Array
    """With the gains that the other model folded into it, such as a BatchNormalization's."""
    its: Array
    axis: int | None
    """The output channels' axis."""
    coding: Coding | None
    """How the other model stores it, with `axis` as in this layout. None for plain floats."""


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
    step = own.outputs[0].follower
    while mine is not None and step is not None and step in alignment.absorbed:
        if (gain := stored.gain(alignment.reference, step)) is not None:
            mine = stored.folded(own, mine, gain)
        step = step.outputs[0].follower
    if mine is None:
        return None
    axis, summed = weight_axes(own.plain, index, mine.ndim)
    flipped = weight_axes(its.plain, index, mine.ndim)[0] != axis
    theirs = theirs.T if flipped else theirs
    if theirs.shape != mine.shape:
        return None
    if (alpha := _alpha(its) / _alpha(own)) != 1:
        theirs = theirs * alpha
    if (smoothing := alignment.smoothed.get(its.sources[0])) is not None:
        gain = stored.gain(alignment.other, smoothing)
        if gain is None or (theirs := _unsmoothed(own, theirs, gain, summed)) is None:
            return None
    coding = stored.weight_coding(alignment.other, its, index)
    if coding is not None and flipped:
        coding = coding.transposed()
    return WeightPair(name_of(operand.value), mine, theirs, axis, coding)


def _alpha(step: Step) -> float:
    return float(step.attribute("alpha", 1.0) or 1.0) if step.op == "Gemm" else 1.0


def _unsmoothed(step: Step, weight: Array, gain: Array, summed: int | None) -> Array | None:
    """The weight that acts on the unscaled input as `weight` does on the scaled one."""
    if gain.size == 1:
        return np.asarray(weight * gain.item(), np.float32)
    groups = step.attribute("group", 1) if step.op == "Conv" else 1
    if summed is None or weight.shape[summed] * groups != gain.size:
        return None
    shape = [-1 if axis == summed else 1 for axis in range(weight.ndim)]
    if groups > 1:
        gain = gain.reshape(groups, -1).repeat(len(weight) // groups, axis=0)
        shape[0] = len(weight)
    return np.asarray(weight * gain.reshape(shape), np.float32)
