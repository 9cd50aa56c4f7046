"""Finding where one model does in a single node what the other does in several."""

from __future__ import annotations

import math

import numpy as np

from qanalyze.graph.operators import is_op
from qanalyze.matching import stored
from qanalyze.matching.nodes import NodeMatcher, clip_bounds, family
from qanalyze.matching.steps import Step, Tensor
from qanalyze.matching.view import View
from qanalyze.metrics.figures import Array


class Folding:
    """Extends a matched pair of steps until both have reached the same tensor."""

    def __init__(self, reference: View, other: View, likeness: NodeMatcher) -> None:
        self._reference, self._other, self._likeness = reference, other, likeness

    def runs(self, own: Step, its: Step) -> tuple[list[Step], list[Step]]:
        """The steps from `own` on, and those from `its` on, that end in the same tensor."""
        if len(own.outputs) != 1:
            return [own], [its]
        own_run, its_run = self._affine(own, its) if own.multiplies else ([own], [its])
        after = own_run[-1].outputs[0].follower
        if after is not None and self._is_dropped(after, its_run[-1]):
            own_run.append(after)
        return own_run, its_run

    def _affine(self, own: Step, its: Step) -> tuple[list[Step], list[Step]]:
        """Biases, gains and BatchNormalization move in and out of a product."""
        own_run, its_run = [own], [its]
        wants_bias, has_bias = own.input(2) is not None, its.input(2) is not None
        gains: list[Array] = []
        while True:
            tensor = its_run[-1].outputs[0]
            mine, theirs = own_run[-1].outputs[0].follower, tensor.follower
            if wants_bias and not has_bias and theirs and theirs.constant_term("Add"):
                its_run.append(theirs)
                has_bias = True
                continue
            if mine is None or any(self._repeats(mine, reader) for reader in tensor.readers):
                break
            if has_bias and _is_bias(self._reference, mine, own):
                if wants_bias and not self._bias_moved(own, its, mine):
                    break
                wants_bias = True
            else:
                gain = stored.gain(self._reference, mine)
                if gain is None or not self._is_folded(own, its, gains, gain):
                    break
                gains.append(gain)
                wants_bias |= mine.op == "BatchNormalization"
            own_run.append(mine)
        return own_run, its_run

    def _repeats(self, own: Step, its: Step) -> bool:
        if own.op != its.op:
            return False
        return own.op == "BatchNormalization" or self._likeness.same_term(own, its)

    def _bias_moved(self, own: Step, its: Step, added: Step) -> bool:
        """Whether a second bias was added to the first, as the other model's values tell."""
        first, second = (
            stored.real_constant(self._reference, operand)
            for operand in (own.input(2), added.constant_term("Add"))
        )
        found = stored.real_constant(self._other, its.input(2))
        if first is None or second is None or found is None or first.size != found.size:
            return True
        left = found.ravel() - first.ravel()
        return bool(np.linalg.norm(left - second.ravel()) <= np.linalg.norm(left))

    def _is_folded(self, own: Step, its: Step, gains: list[Array], gain: Array) -> bool:
        """Whether the other weight is nearer to the reference's with `gain` than without."""
        if stored.weight_indices(own) != [1] or stored.weight_indices(its) != [1]:
            return False
        plain, found = stored.weight(self._reference, own, 1), stored.weight(self._other, its, 1)
        if plain is None or found is None:
            return False
        found = stored.channels_first(its, 1, found)
        distances = []
        for factors in (gains, [*gains, gain]):
            array = stored.folded(own, plain, np.asarray(math.prod(factors)))
            if (
                array is None
                or (array := stored.channels_first(own, 1, array)).shape != found.shape
            ):
                return False
            distances.append(float(np.linalg.norm(array - found)))
        # A BatchNormalization that was never trained has a gain of 1, and only its offset shows.
        return distances[1] <= distances[0] * 1.05

    def _is_dropped(self, activation: Step, its: Step) -> bool:
        """Whether the reference's `activation` has no node of its own after `its`."""
        if its.attribute("activation") is not None:
            return bool(its.attribute("activation") == activation.op)
        if not is_op(activation.plain, "Relu", "Clip") or len(activation.sources) != 1:
            return False
        tensor = its.outputs[0]
        if any(reader.op in ("Relu", "Clip") for reader in tensor.readers):
            return False
        coding = tensor.final.coding
        if coding and coding.scale is not None and (span := coding.span()):
            low, high = clip_bounds(self._reference, activation)
            slack = float(np.max(coding.scale))
            if low - slack <= span[0] and span[1] <= high + slack:
                return True
        # Nothing stands in for it: the tool lost it, and this is the row where that shows.
        return _feeds_the_same(activation.outputs[0], tensor)


def _is_bias(view: View, added: Step, product: Step) -> bool:
    array = stored.real_constant(view, added.constant_term("Add"))
    shape = product.outputs[0].shape or ()
    channels = shape[1] if product.op.startswith("Conv") else shape[-1] if shape else 1
    return array is not None and array.size == channels and added.outputs[0].shape == shape


def _feeds_the_same(own: Tensor, its: Tensor) -> bool:
    kinds = [sorted(family(reader) for reader in tensor.readers) for tensor in (own, its)]
    ends = own.is_output or any(reader.multiplies for reader in own.readers)
    return ends and kinds[0] == kinds[1] and own.is_output == its.is_output
