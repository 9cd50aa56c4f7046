"""Matching by structure: the same operation on the same inputs gives the same tensor.

Every quantity of the reference is represented by one of its tensors. Reshaping keeps the quantity,
and so does repeating a node. The walk then finds the quantity of each tensor of the other model,
from the inputs onwards.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from qanalyze.graph.dependence import is_random
from qanalyze.graph.traverse import subgraphs
from qanalyze.graph.weights import constant
from qanalyze.matching.folding import Folding
from qanalyze.matching.nodes import NodeMatcher, family
from qanalyze.matching.steps import Operand, Step, Tensor
from qanalyze.matching.view import View

Evidence = Literal["structure", "name", "values", "file"]
"""A name counts only where the structure gives out, and only if the values bear it out."""


@dataclass(frozen=True)
class Pair:
    """A tensor of the reference, and the one that stands for it in the other model."""

    own: Tensor
    its: Tensor
    evidence: Evidence


class Alignment:
    """What is known so far about which tensors are the same."""

    def __init__(self, reference: View, other: View) -> None:
        self.reference, self.other = reference, other
        self.quantity: dict[Tensor, Tensor] = {tensor: tensor for tensor in reference.inputs}
        """For tensors of both models, the reference tensor that represents their quantity."""
        self.heads: dict[Step, Step] = {}
        """The other model's step for each reference step that was recognised."""
        self.absorbed: set[Step] = set()
        """Reference steps that the other model folded into the step before them."""
        self.smoothed: dict[Tensor, Step] = {}
        """Tensors that hold their quantity times a constant, which the next weight divides out."""
        self.undecided: set[Step] = set()
        """Reference steps that fit a step of the other model no better than a rival does."""
        self._evidence: dict[Tensor, Evidence] = {}
        self._pinned: dict[Tensor, Tensor] = {}
        self._settled: set[Step] = set()
        self._likeness = NodeMatcher(reference, other)
        self._folding = Folding(reference, other, self._likeness)
        self._readers: dict[Tensor, list[Step]] = defaultdict(list)
        self._copies: Counter[Step] = Counter()
        self._number_reference()

    def pin(self, own: Tensor, its: Tensor, evidence: Evidence) -> None:
        """Take two tensors to be the same, on evidence other than structure."""
        self.quantity[its] = self.quantity[own]
        self._evidence[its] = evidence
        self._pinned[own] = its
        if own.step and its.step and family(own.step) == family(its.step):
            is_alike = evidence == "file" or self._likeness.score(own.step, its.step) > 0.5
            if is_alike:
                self.heads.setdefault(own.step, its.step)

    def advance(self) -> None:
        """Follow the structure as far as it leads from what is known."""
        for step in self.other.steps:
            if step in self._settled:
                continue
            if (source := step.reshaped) is not None:
                if source in self.quantity and source not in self.smoothed:
                    self.quantity.setdefault(step.outputs[0], self.quantity[source])
            elif (own := self._counterpart(step)) is not None:
                self._settle(own, step)
            elif self._is_smoothing(step):
                self.quantity[step.outputs[0]] = self.quantity[step.sources[0]]
                self.smoothed[step.outputs[0]] = step
                self._settled.add(step)

    def is_open(self) -> bool:
        """Whether both models have real-valued tensors left that might be the same."""
        matched = self.matched()
        own = {t.size for t in self.reference.tensors if t.is_real and self._is_free(t, matched)}
        left = (t for t in self.other.tensors if t.is_real and t not in self.quantity)
        return any(tensor.size in own and tensor.step not in self._settled for tensor in left)

    def matched(self) -> set[Tensor]:
        """The quantities that the other model is known to have."""
        return {self.quantity[tensor] for tensor in self.other.tensors if tensor in self.quantity}

    def _is_free(self, own: Tensor, matched: set[Tensor]) -> bool:
        return self.quantity[own] not in matched and own.follower not in self.absorbed

    def pairs(self) -> list[Pair]:
        """Each reference tensor that has a counterpart of its own shape, in order."""
        offers: dict[Hashable, list[Tensor]] = defaultdict(list)
        taken = set(self._pinned.values())
        for its in self.other.tensors:
            if its in self.quantity and its not in self.smoothed and its not in taken:
                offers[self.quantity[its], its.shape].append(its)
        found = []
        for own in self.reference.tensors:
            if own in self._pinned:
                its = self._pinned[own]
                found.append(Pair(own, its, self._evidence[its]))
            elif offered := offers[self.quantity[own], own.shape]:
                its = next((tensor for tensor in offered if tensor.name == own.name), offered[0])
                offered.remove(its)
                found.append(Pair(own, its, "structure"))
        return found

    def _number_reference(self) -> None:
        seen: dict[Hashable, Step] = {}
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

    def _signature(self, step: Step) -> Hashable:
        def key(operand: Operand | None) -> Hashable:
            if operand is None or operand.tensor is not None:
                tensor = operand and operand.tensor
                return tensor and (self.quantity[tensor], tensor.shape)
            array = constant(operand.value)
            is_small = array is not None and array.size <= 16 and array.dtype.kind in "biuf"
            return repr(array.tolist()) if array is not None and is_small else operand.value

        attributes = [attribute.value for attribute in step.plain.attributes.values()]
        is_plain = all(isinstance(value, int | float | str | tuple | list) for value in attributes)
        if is_random(step.node) or subgraphs(step.node) or not is_plain:
            return step
        settings = repr(dict(zip(step.plain.attributes, attributes, strict=True)))
        return step.op, settings, len(step.outputs), *map(key, step.inputs)

    def _same(self, own: Tensor, its: Tensor) -> bool:
        return self.quantity.get(its) is self.quantity[own]

    def _counterpart(self, step: Step) -> Step | None:
        known = next((tensor for tensor in step.sources if tensor in self.quantity), None)
        if known is None:
            return None
        fitting = [
            own
            for own in self._readers[self.quantity[known]]
            if self._likeness.fits(own, step, self._same)
        ]
        if len(fitting) == 1:
            only = fitting[0]
            rivals = [its for its in known.readers if self._likeness.fits(only, its, self._same)]
            if len(rivals) <= self._copies[only] or not self._has_constants(step):
                return only
            if best := _clear_best({its: self._likeness.score(only, its) for its in rivals}):
                return only if best is step else None
        elif chosen := _clear_best({own: self._likeness.score(own, step) for own in fitting}):
            return chosen
        named = [own for own in fitting if _share_a_name(own, step)]
        if len(named) == 1:
            return named[0]
        self.undecided.update(fitting)
        return None

    def _has_constants(self, step: Step) -> bool:
        return any(operand and operand.tensor is None for operand in step.inputs)

    def _settle(self, own: Step, its: Step) -> None:
        self.heads.setdefault(own, its)
        own_run, its_run = self._folding.runs(own, its)
        self.absorbed.update(own_run[1:])
        self._settled.update(its_run)
        for mine, theirs in zip(own_run[-1].outputs, its_run[-1].outputs, strict=False):
            self.quantity.setdefault(theirs, self.quantity[mine])

    def _is_smoothing(self, step: Step) -> bool:
        """Whether a step only moves range from an activation into weights, as SmoothQuant does."""
        if step.constant_term("Mul", "Div") is None or step.sources[0] not in self.quantity:
            return False
        tensor = step.outputs[0]
        if tensor in self.quantity or tensor.is_output or tensor.shape != step.sources[0].shape:
            return False
        kinds = {family(own) for own in self._readers[self.quantity[step.sources[0]]]}
        return all(
            reader.multiplies and len(reader.sources) == 1 and family(reader) in kinds
            for reader in tensor.readers
        )


def _share_a_name(own: Step, its: Step) -> bool:
    names = {its.name, *(tensor.name for tensor in its.outputs)}
    names.update(tensor.final.value.name or "" for tensor in its.outputs)
    return not names.isdisjoint([own.name, *(tensor.name for tensor in own.outputs)])


def _clear_best(scores: dict[Step, float]) -> Step | None:
    """The step whose constants are plainly the most alike."""
    if len(scores) < 2:
        return None
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    high, low = scores[best], scores[second]
    stands_out = high > 2 * low or 1 - low > 3 * (1 - high) + 1e-6
    return best if high > 0.3 and stands_out else None
