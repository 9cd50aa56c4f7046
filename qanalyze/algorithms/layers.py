"""The layers of a model: its MatMul, Gemm, Conv and ConvTranspose nodes with integer weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.errors import OptionError
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.graph.weight_layout import WeightLayout
from qanalyze.graph.weights import float_constant
from qanalyze.memory import note_read
from qanalyze.metrics.figures import Array
from qanalyze.quant.adjust import scalable_layout
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.rewrite import activation_qparams
from qanalyze.quant.simulate import Simulator
from qanalyze.quant.weights import WeightUse, weight_codes, weight_qparams, weight_use
from qanalyze.recipes.recipe import BiasShift, Recipe

WIDEST_REPAIRED = 12
"""Integers of more bits than this have no error that is worth a step's time."""
_DIGITS = 5


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer, with the formats that it is quantized in."""

    config: NodeQuantConfig
    node: ir.Node
    layout: WeightLayout
    weight: Array
    """float32, with any BatchNormalization folded in."""
    twins: Sequence[ir.Node] = ()
    """The other nodes that multiply by the same weight."""
    is_shared: bool = False
    """Whether another node stores the same weight, even one in a branch that was ruled out."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def source(self) -> str:
        """The name of the input tensor that the weight multiplies."""
        return name_of(self.node.inputs[0])

    @property
    def bits(self) -> int:
        """The width of the narrower of its weight and its input."""
        return min(format.bits for format in self.config.formats)

    @property
    def use(self) -> WeightUse:
        """The layout of its weight's scales."""
        config = self.config
        limits = {"paired": config.paired, "half_scales": config.half_scales}
        return weight_use(self.node, 1, self.weight.shape, config.weights[1], **limits)

    def matrices(self, weight: Array) -> Array:
        """View an array of the weight's size as [groups, inputs, outputs], without a copy."""
        return self.layout.matrices(weight.reshape(self.weight.shape))

    def quantized_weight(self, recipe: Recipe) -> Array:
        """The values that its weight has under `recipe`."""
        given, use = self.config.scales_in(recipe), self.use
        qparams = weight_qparams(self.weight, use, given)
        return qparams.decode(weight_codes(self.weight, use, qparams, given)).reshape(
            self.weight.shape
        )

    def rounded_input(self, values: Array, recipe: Recipe) -> Array:
        """Round input values as the layer's input quantizer does, if that has a fixed range."""
        quantizer = self.config.inputs.get(0)
        if quantizer is None or not quantizer.format.needs_range:
            return values
        return activation_qparams(quantizer, recipe).round_trip(values)

    def correction(self, shift: Array) -> BiasShift:
        """Make the bias correction that adds `shift` to the layer's output channels."""
        if shift.size != self.layout.outputs:
            raise OptionError(
                f"a step corrects {shift.size} channels of {self.name!r}, which has "
                f"{self.layout.outputs}. Give layer.correction one number for each."
            )
        return BiasShift(*self.config.formats, few_digits(shift))


def few_digits(values: Array) -> list[float]:
    """Round values to a few significant digits, to keep the recipe's text short."""
    return [float(f"{value:.{_DIGITS}g}") for value in values.ravel().tolist()]


def find_layers(simulator: Simulator, plan: QuantPlan) -> Iterable[Layer]:
    """Yield the layers of a plan. A weight that nodes share in different formats is left out."""
    heads = {unit.name: unit.head for unit in simulator.placement.units}
    configs = {unit.name: unit for unit in (*plan.units, *plan.unmeasured) if unit.weights}
    folded = {name_of(node): node for node in all_nodes(simulator.folded(plan).graph)}
    for config in (unit for unit in plan.units if 1 in unit.weights):
        group = simulator.placement.sharing.group(config.name)
        others = [configs[name] for name in group if name in configs and name != config.name]
        layout = scalable_layout(heads[config.name])
        is_alone = all(o.twin == config.name and o.weights == config.weights for o in others)
        if layout is None or config.weights[1].type != "int" or not is_alone:
            continue
        weight = np.asarray(float_constant(folded[config.name].inputs[1]), np.float32)
        note_read(weight.nbytes)
        twins = [heads[other.name] for other in others if other.name in heads]
        if np.isfinite([weight.min(), weight.max()]).all():
            yield Layer(config, heads[config.name], layout, weight, twins, bool(others))
