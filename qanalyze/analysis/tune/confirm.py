"""Running a finished model whole, with and without onnxruntime's optimisations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from qanalyze.analysis.outputs import OutputObserver, OutputRow, optimizer_notes
from qanalyze.analysis.sensitivity.cases import Outcome
from qanalyze.analysis.tune.result import Quality
from qanalyze.analysis.tune.target import at_worst
from qanalyze.analysis.tune.workshop import Candidate, Workshop
from qanalyze.data import Dataset
from qanalyze.execute.walk import Walk
from qanalyze.graph.traverse import name_of
from qanalyze.rewrite.branches import inline_branches


@dataclass(frozen=True)
class Figures:
    """A model on one part of the data."""

    quality: Quality
    outputs: list[OutputRow]
    notes: list[str]


class Finished:
    """The model of a candidate, as it would be written."""

    def __init__(self, shop: Workshop, candidate: Candidate) -> None:
        self._shop, self.candidate = shop, candidate
        subject = shop.subject
        self.simulation = shop.simulator_for(candidate.recipe).simulate(candidate.recipe)
        model = self.simulation.model
        top = {name_of(value) for node in subject.nested.graph for value in node.outputs}
        if not top.issuperset(shop.outputs):  # a tensor in a branch shows only once that is inlined
            model = inline_branches(model, subject.branches)
        self._model = model

    @cached_property
    def searched(self) -> Figures:
        """On the search samples."""
        return self._measure(self._shop.search)

    @cached_property
    def confirmed(self) -> Figures:
        """On the held-out samples, if there are any."""
        held_out = self._shop.held_out
        return self.searched if held_out is None else self._measure(held_out)

    @property
    def figures_to_meet(self) -> list[Quality]:
        """The figures that decide whether it meets the target."""
        return [at_worst(self.confirmed.quality), at_worst(self.searched.quality)]

    def _measure(self, data: Dataset) -> Figures:
        shop = self._shop
        observer = OutputObserver(shop.subject, self._model, {name: name for name in shop.outputs})
        Walk(shop.subject.reference, [observer], mask=shop.subject.mask).run(data, "Confirming")
        sums = list(observer.sums.values())
        notes = optimizer_notes(sums)
        plain, fast = Outcome([s.plain for s in sums]), Outcome([s.optimized for s in sums])
        quality = Quality(
            samples=data.samples,
            output_qsnr=plain.qsnr,
            cos=plain.cos,
            qsnr_optimized=None if notes else fast.qsnr,
            cos_optimized=None if notes else fast.cos,
            drop=shop.drop(self.simulation.model, data),
        )
        return Figures(quality, [own.row(name, True) for name, own in observer.sums.items()], notes)
