"""Finding where one model does in a single node what the other does in several."""

import math

import numpy as np

from qanalyze.graph.operators import is_op
from qanalyze.matching import stored
from qanalyze.matching.nodes import NodeMatcher, clip_bounds, family
from qanalyze.matching.steps import Operation, Tensor
from qanalyze.matching.view import View
from qanalyze.metrics.figures import Array


class Folding:
    """Extends a matched pair of steps until both have reached the same tensor."""

    def __init__(self, reference: View, other: View, matcher: NodeMatcher) -> None:
        self._reference, self._other, self._matcher = reference, other, matcher

    def runs(self, ref: Operation, other: Operation) -> tuple[list[Operation], list[Operation]]:
        """The steps from `ref` on, and those from `other` on, that end in the same tensor."""
        if len(ref.outputs) != 1:
            return [ref], [other]
        ref_run, other_run = self._affine(ref, other) if ref.multiplies else ([ref], [other])
        after = ref_run[-1].outputs[0].follower
        if after is not None and self._is_dropped(after, other_run[-1]):
            ref_run.append(after)
        return ref_run, other_run

    def _affine(self, ref: Operation, other: Operation) -> tuple[list[Operation], list[Operation]]:
        """Extend both runs over the biases, gains and norms that only one model has folded."""
        ref_run, other_run = [ref], [other]
        wants_bias, has_bias = ref.input(2) is not None, other.input(2) is not None
        gains: list[Array] = []
        while True:
            tensor = other_run[-1].outputs[0]
            ref_next, other_next = ref_run[-1].outputs[0].follower, tensor.follower
            if wants_bias and not has_bias and other_next and other_next.constant_term("Add"):
                other_run.append(other_next)
                has_bias = True
                continue
            if ref_next is None or any(
                self._repeats(ref_next, reader) for reader in tensor.readers
            ):
                break
            if has_bias and _is_bias(self._reference, ref_next, ref):
                if wants_bias and not self._bias_moved(ref, other, ref_next):
                    break
                wants_bias = True
            else:
                gain = stored.gain(self._reference, ref_next)
                if gain is None or not self._is_folded(ref, other, gains, gain):
                    break
                gains.append(gain)
                wants_bias |= ref_next.op == "BatchNormalization"
            ref_run.append(ref_next)
        return ref_run, other_run

    def _repeats(self, ref: Operation, other: Operation) -> bool:
        if ref.op != other.op:
            return False
        return ref.op == "BatchNormalization" or self._matcher.same_term(ref, other)

    def _bias_moved(self, ref: Operation, other: Operation, added: Operation) -> bool:
        """Whether a second bias was added to the first, as the other model's values tell."""
        first, second = (
            stored.real_constant(self._reference, operand)
            for operand in (ref.input(2), added.constant_term("Add"))
        )
        found = stored.real_constant(self._other, other.input(2))
        if first is None or second is None or found is None or first.size != found.size:
            return True
        left = found.ravel() - first.ravel()
        return bool(np.linalg.norm(left - second.ravel()) <= np.linalg.norm(left))

    def _is_folded(self, ref: Operation, other: Operation, gains: list[Array], gain: Array) -> bool:
        """Whether the other weight is nearer to the reference's with `gain` than without."""
        if stored.weight_indices(ref) != [1] or stored.weight_indices(other) != [1]:
            return False
        plain, found = stored.weight(self._reference, ref, 1), stored.weight(self._other, other, 1)
        if plain is None or found is None:
            return False
        found = stored.channels_first(other, 1, found)
        distances = []
        for factors in (gains, [*gains, gain]):
            array = stored.scaled(ref, plain, np.asarray(math.prod(factors)))
            array = None if array is None else stored.channels_first(ref, 1, array)
            if array is None or array.shape != found.shape:
                return False
            distances.append(float(np.linalg.norm(array - found)))
        # A BatchNormalization that was never trained has a gain of 1, and only its offset shows.
        return distances[1] <= distances[0] * 1.05

    def _is_dropped(self, activation: Operation, other: Operation) -> bool:
        """Whether the reference's `activation` has no node of its own after `other`."""
        if other.attribute("activation") is not None:
            return bool(other.attribute("activation") == activation.op)
        if not is_op(activation.plain, "Relu", "Clip") or len(activation.sources) != 1:
            return False
        tensor = other.outputs[0]
        if any(reader.op in ("Relu", "Clip") for reader in tensor.readers):
            return False
        coding = tensor.final.coding
        if coding and coding.scale is not None and (span := coding.span()):
            low, high = clip_bounds(self._reference, activation)
            slack = float(np.max(coding.scale))
            if low - slack <= span[0] and span[1] <= high + slack:
                return True
        # No quantizer range replaces it either. If the tool lost it, this row reports the error.
        return _feeds_the_same(activation.outputs[0], tensor)


def _is_bias(view: View, added: Operation, product: Operation) -> bool:
    array = stored.real_constant(view, added.constant_term("Add"))
    shape = product.outputs[0].shape or ()
    channels = shape[1] if product.op.startswith("Conv") else shape[-1] if shape else 1
    return array is not None and array.size == channels and added.outputs[0].shape == shape


def _feeds_the_same(ref: Tensor, other: Tensor) -> bool:
    kinds = [sorted(family(reader) for reader in tensor.readers) for tensor in (ref, other)]
    ends = ref.is_output or any(reader.multiplies for reader in ref.readers)
    return ends and kinds[0] == kinds[1] and ref.is_output == other.is_output
