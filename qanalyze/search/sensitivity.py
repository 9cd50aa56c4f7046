"""The output's QSNR with chosen nodes quantized."""

from collections.abc import Sequence

from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.references import ReferenceOutputs
from qanalyze.evaluate.variants import VariantRunner
from qanalyze.graph.dependence import is_random
from qanalyze.progress import track
from qanalyze.quant.placement import NodeQuantConfig, QuantPlan
from qanalyze.quant.rewrite import quantize_model
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe
from qanalyze.rewrite.branches import inline_branches

Units = Sequence[NodeQuantConfig]


class UnitTrials:
    """Runs only the stages that differ, or each model whole if stages would change its values."""

    def __init__(
        self, simulator: Simulator, recipe: Recipe, plan: QuantPlan, evaluator: Evaluator
    ) -> None:
        self._simulator, self._recipe, self._evaluator = simulator, recipe, evaluator
        context, reference = simulator.context, simulator.reference
        whole = (
            reference.has_float16
            or simulator.branches != context.branches
            or any(map(is_random, reference.nodes))
        )
        nodes = {unit.name for unit in plan.units}
        self._runner = None if whole else VariantRunner(simulator, nodes, evaluator.tensors)
        self._references = ReferenceOutputs(evaluator, context.data, keep=False)

    def measure(self, base: Units, variants: Sequence[Units], label: str) -> list[float | None]:
        """The worst output's QSNR under each variant. They should differ little from `base`."""
        if (runner := self._runner) is None:
            return [self._whole(units) for units in track(variants, label)]
        made = [runner.variant(units, self._recipe) for units in variants]
        trunk = runner.variant(base, self._recipe)
        evaluations = runner.measure(trunk, made, self._references, label, trunk or None)
        return [evaluation.qsnr for evaluation in evaluations]

    def _whole(self, units: Units) -> float | None:
        simulator, context = self._simulator, self._simulator.context
        plan = QuantPlan(list(units), [])
        source = simulator.converted(plan.opset)[0]
        model = quantize_model(source, plan, self._recipe, simulator.weights).model
        flat = inline_branches(model, context.branches)
        return self._evaluator.measure(flat, context.data, optimize=False).qsnr
