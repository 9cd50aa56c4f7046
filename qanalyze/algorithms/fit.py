"""The step that rounds each weight, and sets its bias, for the input that its layer really gets.

1. Fit the weight to that input, so that it makes up what earlier layers lost (`regression.py`).
2. Round the fitted weight by GPTQ. Keep that if it beats the nearest integers of the original.
3. Set the bias so that the mean of each output channel is the float model's.

Each layer then depends on those before it. If one of them gets another format, the later ones make
up an error that is gone, so the model must be fitted again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from qanalyze.algorithms.bias_correction import by_output_channel
from qanalyze.algorithms.layers import Layer
from qanalyze.algorithms.regression import WIDEST_FITTED, LayerRegression, is_solvable
from qanalyze.algorithms.rounding import Effort, RoundingStep
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal
from qanalyze.algorithms.sweep import InputNeeds, LayerInputs, LayerResult
from qanalyze.context.model import ModelContext
from qanalyze.graph.operators import operator
from qanalyze.metrics.figures import Array
from qanalyze.quant.qparams import QuantParams
from qanalyze.quant.weights import stored_rounding, weight_codes, weight_qparams
from qanalyze.recipes.recipe import Recipe

_COARSE = replace(RoundingStep.coarse, most_rows=16384)
_FINE = replace(RoundingStep.fine, rows_per_input=32, most_rows=8192, widest_hessian=WIDEST_FITTED)


@dataclass(frozen=True, kw_only=True)
class LayerFit(RoundingStep):
    """Rounds each weight, and sets its bias, for the input that the layer really gets."""

    name: ClassVar[str] = "layer-fit"
    detail: ClassVar[str] = "fitted to its input"
    is_local: ClassVar[bool] = False

    min_gain: float = 0.0
    always: bool = False
    """Also fit an int8 model whose hard layers can stay in float, and a language model. The first
    gains little for the time. The second gains only on the very kind of text that it was given."""
    coarse: Effort = _COARSE
    fine: Effort = _FINE
    """`LayerFit` skips a layer with more inputs than `widest_hessian`, which leaves it to
    `GPTQ`."""
    least_rows: int = 4096
    ridges: tuple[float, ...] = (0.25, 2.0, 16.0)
    """The ridge strengths to try. Each is multiplied by the layer's inputs over its rows, and the
    Hessian's diagonal is raised by that share."""

    def runs_on(self, context: ModelContext, recipe: Recipe) -> bool:
        """Whether this step applies to the model under this recipe."""
        return self.always or (recipe.is_hard and context.language is None)

    def propose(self, state: ModelState) -> Proposal:
        is_wanted = self.runs_on(state.context, state.recipe)
        return super().propose(state) if is_wanted else Proposal(state.recipe, [])

    def needs(self, layer: Layer) -> InputNeeds | None:
        needs = super().needs(layer)
        if needs is None or not is_solvable(layer.layout, needs.widest_hessian) or layer.twins:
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
        regression = LayerRegression(weight, parts, centred=has_bias)
        if regression.hessian is None:
            return
        fitted = layer.weight.copy()
        layer.matrices(fitted)[...] += regression.change(self.ridges)
        rounded = self.rounded(replace(layer, weight=fitted), regression.hessian)
        plain = weight_qparams(layer.weight, layer.use, None)
        nearest = plain, weight_codes(layer.weight, layer.use, plain, None)

        def change(rounding: tuple[QuantParams, Array]) -> Array:
            return np.asarray(layer.matrices(rounding[0].decode(rounding[1])) - weight)

        best = min(nearest, rounded, key=lambda rounding: regression.error(change(rounding)))
        yield stored_rounding(layer.weight.reshape(layer.use.shape), *best)
        if has_bias:
            yield layer.correction(by_output_channel(layer, regression.shift(change(best))))
