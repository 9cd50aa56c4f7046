"""Bias correction (Nagel et al., 2019): adding back each output channel's mean error.

1. Average the layer's error in each output channel, over example inputs of the training samples.
2. Keep that shift if it removes enough of the error on the examples of the validation samples.

A correction joins the node's bias, or becomes one Add after a MatMul.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qanalyze.algorithms.layers import WIDEST_REPAIRED, Layer
from qanalyze.algorithms.step import LayerStep
from qanalyze.algorithms.sweep import InputNeeds, LayerInputs, LayerResult
from qanalyze.graph.operators import is_op, operator
from qanalyze.metrics.figures import Array
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.steps import Action


@dataclass(frozen=True, kw_only=True)
class BiasCorrection(LayerStep):
    """Adds back the mean error of each output channel, through the layer's bias."""

    name: ClassVar[str] = "bias-correction"
    action: ClassVar[Action] = "correct"
    detail: ClassVar[str] = "bias"

    min_saving: float = 0.05
    """The share of a layer's squared error that its correction must remove."""
    adds_nodes: bool = False
    """Also correct the layers that have no bias. Each of them then costs one more Add at run
    time."""

    def needs(self, layer: Layer) -> InputNeeds | None:
        has_place = self.adds_nodes or operator(layer.node).bias is not None
        is_wanted = has_place and layer.bits <= WIDEST_REPAIRED
        return InputNeeds() if is_wanted else None

    def is_done(self, layer: Layer, recipe: Recipe) -> bool:
        known = recipe.bias_corrections.get(layer.name)
        return known is not None and (known.weights, known.activations) == layer.config.formats

    def refine(self, layer: Layer, inputs: LayerInputs, recipe: Recipe) -> Iterator[LayerResult]:
        weight, rounded = map(layer.matrices, (layer.weight, layer.quantized_weight(recipe)))
        train, validation = (
            None if rows is None else rows @ weight - layer.rounded_input(rows, recipe) @ rounded
            for rows in (inputs.exact.training_examples, inputs.exact.examples)
        )
        if train is None or validation is None:
            return
        shift = train.mean(axis=1, keepdims=True)
        left = np.square(validation - shift).sum()
        if left < (1 - self.min_saving) * np.square(validation).sum():
            yield layer.correction(by_output_channel(layer, shift))


def by_output_channel(layer: Layer, shift: Array) -> Array:
    """Turn the mean error in each column of the layer's matrices into one shift per channel."""
    if not is_op(layer.node, "ConvTranspose"):
        return shift * layer.node.attributes.get_float("alpha", 1.0)
    # Each tap of the kernel has a column, and a stride spreads the taps over as many outputs.
    spread = np.prod(layer.node.attributes.get_ints("strides") or 1)
    return np.asarray(shift.reshape(layer.layout.outputs, -1).sum(axis=1) / spread)
