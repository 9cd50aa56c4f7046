"""Matching by structure: the same operation on the same inputs gives the same tensor.

A quantity is a set of tensors that hold the same numbers, such as a tensor and its reshapes, or the
outputs of two identical nodes. One tensor of the reference represents each quantity.
`Alignment.advance` finds the quantity of each tensor of the other model, from the inputs onwards.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from qanalyze.graph.dependence import is_random
from qanalyze.graph.traverse import subgraphs
from qanalyze.graph.weights import constant
from qanalyze.matching.folding import Folding
from qanalyze.matching.nodes import NodeMatcher, family
from qanalyze.matching.steps import Operand, Operation, Tensor
from qanalyze.matching.view import View

Evidence = Literal["structure", "name", "values", "file"]
"""Names are used only where the structure gives no match, and only if the values agree too."""


@dataclass(frozen=True)
class Pair:
    """A tensor of the reference, and the one that stands for it in the other model."""

    ref: Tensor
    other: Tensor
    evidence: Evidence


class Alignment:
    """What is known so far about which tensors are the same."""

    def __init__(self, reference: View, other: View) -> None:
        self.reference, self.other = reference, other
        self.quantity: dict[Tensor, Tensor] = {tensor: tensor for tensor in reference.inputs}
        """For tensors of both models, the reference tensor that represents their quantity."""
        self.heads: dict[Operation, Operation] = {}
        """The other model's step for each reference step that was recognised."""
        self.absorbed: set[Operation] = set()
        """Reference steps that the other model folded into the step before them."""
        self.smoothed: dict[Tensor, Operation] = {}
        """Tensors that hold their quantity times a constant, which the next weight divides out."""
        self.undecided: set[Operation] = set()
        """Reference steps that fit a step of the other model no better than a rival does."""
        self._evidence: dict[Tensor, Evidence] = {}
        self._pinned: dict[Tensor, Tensor] = {}
        self._settled: set[Operation] = set()
        self._matcher = NodeMatcher(reference, other)
        self._folding = Folding(reference, other, self._matcher)
        self._readers: dict[Tensor, list[Operation]] = defaultdict(list)
        self._copies: Counter[Operation] = Counter()
        self._number_reference()

    def pin(self, ref: Tensor, other: Tensor, evidence: Evidence) -> None:
        """Take two tensors to be the same, on evidence other than structure."""
        self.quantity[other] = self.quantity[ref]
        self._evidence[other] = evidence
        self._pinned[ref] = other
        if not (ref.step and other.step and family(ref.step) == family(other.step)):
            return
        if evidence == "file" or self._matcher.score(ref.step, other.step) > 0.5:
            self.heads.setdefault(ref.step, other.step)

    def advance(self) -> None:
        """Follow the structure as far as it leads from what is known."""
        for step in self.other.steps:
            if step in self._settled:
                continue
            if (source := step.reshaped) is not None:
                if source in self.quantity and source not in self.smoothed:
                    self.quantity.setdefault(step.outputs[0], self.quantity[source])
            elif (ref := self._counterpart(step)) is not None:
                self._settle(ref, step)
            elif self._is_smoothing(step):
                self.quantity[step.outputs[0]] = self.quantity[step.sources[0]]
                self.smoothed[step.outputs[0]] = step
                self._settled.add(step)
            elif (
                source := _transposed_back(step)
            ) in self.quantity and source not in self.smoothed:
                self.quantity.setdefault(step.outputs[0], self.quantity[source])

    def is_open(self) -> bool:
        """Whether both models have real-valued tensors left that might be the same."""
        matched = self.matched()
        free = (t for t in self.reference.tensors if self.quantity[t] not in matched)
        sizes = {t.size for t in free if t.is_real and t.follower not in self.absorbed}
        left = (t for t in self.other.tensors if t.is_real and t not in self.quantity)
        return any(tensor.size in sizes and tensor.step not in self._settled for tensor in left)

    def matched(self) -> set[Tensor]:
        """The quantities that the other model is known to have."""
        return {self.quantity[tensor] for tensor in self.other.tensors if tensor in self.quantity}

    def pairs(self) -> list[Pair]:
        """Each reference tensor that has a counterpart of its own shape, in order."""
        offers: dict[Hashable, list[Tensor]] = defaultdict(list)
        taken = set(self._pinned.values())
        for other in self.other.tensors:
            if other in self.quantity and other not in self.smoothed and other not in taken:
                offers[self.quantity[other], other.shape].append(other)
        found = []
        for ref in self.reference.tensors:
            if ref in self._pinned:
                other = self._pinned[ref]
                found.append(Pair(ref, other, self._evidence[other]))
            elif offered := offers[self.quantity[ref], ref.shape]:
                other = next((tensor for tensor in offered if tensor.name == ref.name), offered[0])
                offered.remove(other)
                found.append(Pair(ref, other, "structure"))
        return found

    def _number_reference(self) -> None:
        seen: dict[Hashable, Operation] = {}
        for step in self.reference.steps:
            if (source := step.reshaped) is not None:
                self.quantity[step.outputs[0]] = self.quantity[source]
                continue
            first = seen.setdefault(self._signature(step), step)
            self.quantity.update(zip(step.outputs, first.outputs, strict=True))
            self._copies[first] += 1
            if first is step:
                for quantity in dict.fromkeys(self.quantity[tensor] for tensor in step.sources):
                    self._readers[quantity].append(step)

    def _signature(self, step: Operation) -> Hashable:
        def key(operand: Operand | None) -> Hashable:
            if operand is None:
                return None
            if operand.tensor is not None:
                return self.quantity[operand.tensor], operand.tensor.shape
            array = constant(operand.value)
            if array is not None and array.size <= 16 and array.dtype.kind in "biuf":
                return repr(array.tolist())
            return operand.value

        attributes = [attribute.value for attribute in step.plain.attributes.values()]
        is_plain = all(isinstance(value, int | float | str | tuple | list) for value in attributes)
        if is_random(step.node) or subgraphs(step.node) or not is_plain:
            return step
        settings = repr(dict(zip(step.plain.attributes, attributes, strict=True)))
        return step.op, settings, len(step.outputs), *map(key, step.inputs)

    def _same(self, ref: Tensor, other: Tensor) -> bool:
        return self.quantity.get(other) is self.quantity[ref]

    def _counterpart(self, step: Operation) -> Operation | None:
        known = next((tensor for tensor in step.sources if tensor in self.quantity), None)
        if known is None:
            return None
        fits = partial(self._matcher.fits, same=self._same)
        fitting = [ref for ref in self._readers[self.quantity[known]] if fits(ref, step)]
        if len(fitting) == 1:
            only = fitting[0]
            rivals = [rival for rival in known.readers if fits(only, rival)]
            if len(rivals) <= self._copies[only] or all(o.tensor for o in step.inputs if o):
                return only
            if best := _clear_best({other: self._matcher.score(only, other) for other in rivals}):
                return only if best is step else None
        elif chosen := _clear_best({ref: self._matcher.score(ref, step) for ref in fitting}):
            return chosen
        named = [ref for ref in fitting if _share_a_name(ref, step)]
        if len(named) == 1:
            return named[0]
        self.undecided.update(fitting)
        return None

    def _settle(self, ref: Operation, other: Operation) -> None:
        self.heads.setdefault(ref, other)
        ref_run, other_run = self._folding.runs(ref, other)
        self.absorbed.update(ref_run[1:])
        self._settled.update(other_run)
        for source, target in zip(ref_run[-1].outputs, other_run[-1].outputs, strict=False):
            self.quantity.setdefault(target, self.quantity[source])

    def _is_smoothing(self, step: Operation) -> bool:
        """Whether a step only moves range from an activation into weights, as SmoothQuant does."""
        if step.constant_term("Mul", "Div") is None or step.sources[0] not in self.quantity:
            return False
        tensor = step.outputs[0]
        if tensor in self.quantity or tensor.is_output or tensor.shape != step.sources[0].shape:
            return False
        kinds = {family(ref) for ref in self._readers[self.quantity[step.sources[0]]]}
        return all(
            reader.multiplies and len(reader.sources) == 1 and family(reader) in kinds
            for reader in tensor.readers
        )


def _transposed_back(step: Operation) -> Tensor | None:
    """The tensor whose layout a Transpose restores, as from NHWC after a quantizer."""
    if step.op != "Transpose":
        return None
    tensor, order = step.outputs[0], np.arange(len(step.outputs[0].shape or ()))
    while (maker := tensor.step) is not None and maker.op == "Transpose" and maker.sources:
        order = np.asarray(maker.attribute("perm") or range(len(order))[::-1], int)[order]
        tensor = maker.sources[0]
        if (order == np.arange(len(order))).all():
            return tensor
    return None


def _share_a_name(ref: Operation, other: Operation) -> bool:
    names = {other.name, *(tensor.name for tensor in other.outputs)}
    names.update(tensor.final.value.name or "" for tensor in other.outputs)
    return not names.isdisjoint([ref.name, *(tensor.name for tensor in ref.outputs)])


def _clear_best(scores: dict[Operation, float]) -> Operation | None:
    """The step whose constants are plainly the most alike."""
    if len(scores) < 2:
        return None
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    high, low = scores[best], scores[second]
    stands_out = high > 2 * low or 1 - low > 3 * (1 - high) + 1e-6
    return best if high > 0.3 and stands_out else None
