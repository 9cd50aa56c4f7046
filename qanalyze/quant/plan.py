"""What to quantize: the quantizers of each node."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from qanalyze.quant.native import NATIVE_OPSET, has_native_form
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.recipes.recipe import Recipe, WeightScales


@dataclass(frozen=True)
class ActivationQuantizer:
    """A quantizer on an activation."""

    tensor: str
    format: Format
    source: str
    """The tensor whose range it takes: itself, or one whose values were only moved or picked."""
    dtype: str
    """onnxruntime's name for the tensor's type."""
    covers: tuple[str | float, ...] = ()
    """The further tensors, and the single values, that its range must hold."""
    fixed: tuple[float, int] | None = None
    """The scale, and the zero point as signed, where the target sets them."""
    clamp: tuple[float, float] = (-math.inf, math.inf)
    """The limits of the Relu or Clip before it. The range stays within them, so it clamps as
    well."""


@dataclass(frozen=True)
class NodeQuantConfig:
    """The quantizers of one unit, by input position."""

    name: str
    op: str
    tensor: str
    inputs: dict[int, ActivationQuantizer]
    weights: dict[int, Format]
    outputs: list[ActivationQuantizer] = field(default_factory=list)
    paired: bool = False
    """Whether its weight is bounded in pairs, so that it cannot saturate a kernel
    (`saturation.py`)."""
    operands: dict[int, Format] = field(default_factory=dict)
    """The constant inputs that are stored like activations, such as the constant of an Add."""
    native: bool = False
    """Whether its weight is stored for an operator of `native.py`, if that supports the format."""
    half_scales: bool = False
    """Whether that weight's scales are rounded to float16, and so take half the room."""
    twin: str | None = None
    """An earlier unit with the same weight. The two are rounded alike, and so stored once."""

    def scales_in(self, recipe: Recipe) -> WeightScales | None:
        """Its weight's scales and rounding, if the recipe has them."""
        return recipe.weight_scales.get(self.name) or recipe.weight_scales.get(self.twin or "")

    @property
    def quantizers(self) -> list[ActivationQuantizer]:
        """Its activation quantizers."""
        return [*self.inputs.values(), *self.outputs]

    @property
    def formats(self) -> tuple[Format, Format]:
        """The format of its first weight, and that of its first input quantizer."""
        inputs = (quantizer.format for quantizer in self.inputs.values())
        return next(iter(self.weights.values()), FLOAT), next(inputs, FLOAT)

    @property
    def label(self) -> str:
        """Its formats in brief, such as "int8" or "int4/int8" (weights, then activations)."""
        weights = [format.label for format in self.weights.values()][:1]
        activations = [quantizer.format.label for quantizer in self.quantizers][:1]
        if weights and not activations and self.op != "Gather":
            activations = [FLOAT.label]
        return "/".join(dict.fromkeys(weights + activations))


@dataclass(frozen=True)
class QuantPlan:
    """What to quantize, in graph order."""

    units: list[NodeQuantConfig]
    masks: list[str]
    """The tensors that get no quantizer only because they are masks."""
    passed_over: list[str] = field(default_factory=list)
    """Operator types that hold weights, but that nothing selects."""
    enclosed: list[str] = field(default_factory=list)
    """The layers that stay in float because they are inside a subgraph."""
    unmeasured: list[NodeQuantConfig] = field(default_factory=list)
    """The units of branches that the data never takes. Only their weights are quantized."""
    joins: dict[str, Format] = field(default_factory=dict)
    """With the placement "everything": the Concats that 8 bits would ruin, and their wider
    format."""

    @property
    def quantizers(self) -> list[ActivationQuantizer]:
        """Every activation quantizer, once."""
        return list(dict.fromkeys(q for unit in self.units for q in unit.quantizers))

    @cached_property
    def opset(self) -> int:
        """The first opset that has all its formats."""
        weights = (
            NATIVE_OPSET if unit.native and has_native_form(format) else format.opset(weight=True)
            for unit in (*self.units, *self.unmeasured)
            for format in unit.weights.values()
        )
        return max([0, *weights, *(q.format.opset(weight=False) for q in self.quantizers)])
