"""The step that rounds each weight, and sets its bias, for the input that its layer really gets.

1. Fit the weight to that input, so that it makes up what earlier layers lost (`regression.py`).
2. Round the fitted weight by GPTQ. Keep that if it beats the nearest integers of the original.
3. Set the bias so that the mean of each output channel is the float model's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from qanalyze.algorithms.bias_correction import by_output_channel
from qanalyze.algorithms.layers import Layer
from qanalyze.algorithms.regression import RIDGES, Regression
from qanalyze.algorithms.rounding import Effort, Rounding
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal
from qanalyze.algorithms.sweep import InputNeeds, LayerInputs, LayerResult
from qanalyze.graph.operators import operator
from qanalyze.quant.weights import stored_rounding
from qanalyze.recipes.recipe import Recipe

_COARSE = Effort(64, 16384, 4608, Rounding.coarse.shrinks)
_FINE = Effort(32, 8192, 4608, Rounding.fine.shrinks)


@dataclass(frozen=True, kw_only=True)
class LayerFit(Rounding):
    """Rounds each weight, and sets its bias, for the input that the layer really gets."""

    name: ClassVar[str] = "layer-fit"
    detail: ClassVar[str] = "fitted to its input"
    is_local: ClassVar[bool] = False

    min_gain: float = 0.0
    always: bool = False
    """Also fit an int8 model whose hard layers can stay in float. That takes about half as long
    again, so by default the step is for the schemes and the targets that need it."""
    coarse: Effort = _COARSE
    fine: Effort = _FINE
    """A layer with more inputs than `widest_hessian` is left to GPTQ."""
    least_rows: int = 4096
    ridges: tuple[float, ...] = RIDGES
    """Those to try, as shares of the Hessian's diagonal, in units of the inputs over the rows."""

    def propose(self, state: ModelState) -> Proposal:
        scheme = state.recipe.default
        weights, activations = scheme.weights, scheme.activations
        is_coarse = min(weights.bits, activations.bits) < 8 or weights.per == "tensor"
        is_hard = is_coarse or weights.pow2 or state.recipe.placement == "everything"
        return super().propose(state) if is_hard or self.always else Proposal(state.recipe, [])

    def needs(self, layer: Layer) -> InputNeeds | None:
        needs = super().needs(layer)
        groups, inputs, _ = layer.layout.sizes
        if needs is None or groups * inputs**2 > needs.widest_hessian**2 or layer.twins:
            return None
        return replace(needs, hessian_rows=max(needs.hessian_rows, self.least_rows), quantized=True)

    def refine(self, layer: Layer, inputs: LayerInputs, recipe: Recipe) -> Iterator[LayerResult]:
        if inputs.paired is None:
            return
        weight, has_bias = layer.matrices(layer.weight), operator(layer.node).bias is not None
        parts = [
            part._replace(quantized=layer.rounded_input(part.quantized, recipe))
            for part in inputs.paired
        ]
        regression = Regression(weight, parts, centred=has_bias)
        if regression.hessian is None:
            return
        fitted = layer.weight.copy()
        layer.matrices(fitted)[...] += regression.change(self.ridges)
        grid, codes = self.rounded(replace(layer, weight=fitted), regression.hessian)
        rounded, nearest = (
            layer.matrices(values) - weight
            for values in (grid.decode(codes), layer.quantized_weight(recipe))
        )
        if is_better := regression.error(rounded) < regression.error(nearest):
            yield stored_rounding(layer.weight.reshape(layer.use.shape), grid, codes)
        if has_bias:
            shift = regression.shift(rounded if is_better else nearest)
            yield layer.correction(by_output_channel(layer, shift))
