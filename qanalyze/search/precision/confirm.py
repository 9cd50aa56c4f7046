"""Running a finished model whole, with and without onnxruntime's optimisations."""

from dataclasses import replace
from functools import cached_property

from qanalyze.data import Dataset
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.graph.traverse import name_of
from qanalyze.results.tune import Quality
from qanalyze.rewrite.branches import inline_branches
from qanalyze.search.precision.context import ScoredRecipe, TuningContext
from qanalyze.search.precision.target import at_worst


class FinalModel:
    """The model of a candidate, as it would be written."""

    def __init__(self, tuning: TuningContext, candidate: ScoredRecipe) -> None:
        self._tuning, self.candidate = tuning, candidate
        context = tuning.context
        self.simulation = tuning.simulator_for(candidate.recipe).simulate(candidate.recipe)
        model = self.simulation.model
        top = {name_of(value) for node in context.nested.graph for value in node.outputs}
        if not top.issuperset(tuning.evaluator.tensors):  # a branch hides its tensors
            model = inline_branches(model, context.branches)
        self._model = model

    @cached_property
    def searched(self) -> tuple[Quality, Evaluation]:
        """On the search samples."""
        return self._measure(self._tuning.data)

    @cached_property
    def confirmed(self) -> tuple[Quality, Evaluation]:
        """On the held-out samples, if there are any."""
        held_out = self._tuning.held_out
        return self.searched if held_out is None else self._measure(held_out)

    @property
    def figures_to_meet(self) -> list[Quality]:
        """The figures that decide whether it meets the target."""
        return [at_worst(self.confirmed[0]), at_worst(self.searched[0])]

    def _measure(self, data: Dataset) -> tuple[Quality, Evaluation]:
        evaluation = self._tuning.evaluator.measure(self._model, data, label="Confirming")
        quality, fast = self._tuning.quality(evaluation, data), evaluation.optimized()
        return replace(quality, qsnr_optimized=fast.qsnr, cos_optimized=fast.cos), evaluation
