"""The record that describes a target."""

from dataclasses import dataclass, field, replace
from typing import Literal

from qanalyze.errors import OptionError, listing
from qanalyze.recipes.formats import FLOAT, FLOAT_TYPES, Format
from qanalyze.recipes.schemes import SCHEMES, Scheme

Storage = Literal["unsigned", "signed", "mixed"]
_INTEGERS = [f"{sign}int{bits}" for bits in (4, 8, 16) for sign in ("", "u")]
FP4 = "fp4-e2m1"
TYPES = (*_INTEGERS, *FLOAT_TYPES, FP4, "dynamic", "float")
"""What a tensor can be stored as. Dynamic is uint8 with a range that is set at run time."""


def words(text: str) -> list[str]:
    """A list of names, written as one string."""
    return text.split()


@dataclass(frozen=True, kw_only=True)
class SpeedModel:
    """A model of a target's speed, in float multiply-accumulates. The defaults are an x86 CPU's.

    `quantize` decides by these costs and not by timing, so every machine gives the same model.
    """

    integer_saving: float = 0.65
    """The share of a MatMul's or a Conv's time that integers save."""
    grouped_saving: float = 0.0
    """The same for a depthwise or grouped Conv."""
    weight: float = 13.3
    """The cost of reading one float weight. A byte costs a quarter of that."""
    conversion: float = 6.0
    """The cost of quantizing or dequantizing one value."""
    convolution_conversion: float = 40.0
    """The same at a Conv, where the layout changes too."""
    element: float = 20.0
    """The cost of writing one element of a node's output."""
    call: float = 3e5
    """The cost of running one more node, such as a conversion."""
    narrow: float = 64
    """Integers save nothing in a Conv whose filters, and weights per filter, are at most this."""
    allowance: float = 3e6
    """What each quantized node adds to the time that a slowdown is measured against. A model that
    takes only microseconds can so spend more of its time on accuracy."""

    def __post_init__(self) -> None:
        if not all(0 <= value < 2**31 for value in vars(self).values()):
            raise OptionError("its times must be finite, and not negative.")


Values = list[int | float | str]
TYPE_PROPERTIES = words(
    """activations activation_types activation_scales activation_zero_points second_input weights
    weight_scales weight_zero_points last_block bias quantized_inputs unstored_inputs"""
)
"""The properties of a node that depend on how it is quantized."""
PROPERTIES = TYPE_PROPERTIES + words(
    """domain rank axis changed_axes last_window padded pad_value shuffle matrix_product input_count
    computed_inputs outputs"""
)


@dataclass(frozen=True)
class Limit:
    """What a target asks of some operators, in terms of their attributes and other properties.

    `Limit(["Pad"], {"mode": ["constant"]}, where={"rank": [5]})` says that a tensor of rank 5 can
    only be padded with a constant. `quant/limits.py` has the properties.
    """

    operators: list[str] | None
    """The operators that the limit applies to. None stands for all."""
    allows: dict[str, Values]
    """The values that each property may have."""
    where: dict[str, Values] = field(default_factory=dict)
    """The limit holds only for the nodes whose properties have one of these values each."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a runtime or a chip accepts. With its default value, a field sets no rule."""

    name: str
    runtime: Literal["onnxruntime", "openvino", "qnn", "litert", "none"] = "none"
    """The runtime that gives the verdict. With "none", or if it is missing, the CPU simulates."""
    placement: Literal["fused", "inputs", "everything"] = "everything"
    """Where the quantizers go. "fused": where a CPU's kernels absorb them. "inputs": on the inputs
    of layers and on residual branches. "everything": around every operator, leaving no float."""
    float_outputs: bool = False
    """Its integer kernels can give floats, and absorb the elementwise nodes that follow. So with
    "fused", an output is quantized only if another integer node reads it."""
    integer_deconvolution: bool = False
    """With "fused", a ConvTranspose has an integer kernel too."""
    storage: Storage = "signed"
    activations: list[str] = field(default_factory=lambda: list(TYPES))
    weights: list[str] = field(default_factory=lambda: list(TYPES))
    weights_only: list[str] = field(default_factory=list)
    """More types for weights, which it takes only beside float activations."""
    symmetric_activations: bool = False
    symmetric_weights: bool = False
    """Signed weights have the zero point 0."""
    narrow_weights: bool = False
    """Signed weights leave out their type's lowest integer, such as −128."""
    pow2_scales: bool = False
    """Every scale is a power of two, so that a shift can do the rescaling."""
    channel_activations: bool = False
    """An activation may have a scale for each channel, though `quantize` never writes that."""
    per_channel: list[str] | None = None
    """The operators whose weights may have a scale for each output channel. None: all."""
    block_sizes: list[int] | None = None
    """The block sizes that a matrix may have, if they divide it evenly. None allows any."""
    blocks_by_type: dict[str, list[int]] = field(default_factory=dict)
    """Block sizes for single types. Such a type needs blocks, unless 0 is among its sizes."""
    bias: Literal["int32", "float"] | None = None
    least_range: float = 0.0
    pairs: Literal["flat", "channels"] | None = None
    """Set if its x86 kernels add two neighbouring products in 16 bits, which can saturate. The
    neighbours lie along the whole sum ("flat"), or only along the input channels."""
    shared_grid: list[str] = field(default_factory=list)
    """The operators whose inputs and outputs have one scale and zero point."""
    fixed_grids: dict[str, dict[str, tuple[float, int]]] = field(default_factory=dict)
    """By operator and type: the scale and zero point of the output."""
    narrow_operands: list[str] = field(default_factory=list)
    """The operators whose second input has 8 bits, whatever the first has."""
    operators: list[str] | None = None
    """The operators that it runs. None stands for all."""
    limits: list[Limit] = field(default_factory=list)
    """The ranks, attributes and types with which it runs them."""
    advisory: list[str] = field(default_factory=list)
    """The rules that our models follow, but that its compiler does not insist on. `check` gives a
    note for them. A record that is `like` another does not inherit this."""
    only_qdq: bool = False
    """It has no operators that read integers, such as QLinearConv."""
    native_weights: bool = False
    """It has onnxruntime's MatMulNBits and GatherBlockQuantized."""
    static_shapes: bool = False
    fallback: Literal["float", "int16"] | None = None
    """The type that `quantize` gives to the activations that 8 bits would ruin."""
    speed: SpeedModel = field(default_factory=SpeedModel)

    def __post_init__(self) -> None:
        fixed = [kind for grids in self.fixed_grids.values() for kind in grids]
        named = {*self.activations, *self.weights, *self.weights_only, *self.blocks_by_type, *fixed}
        for kind in named - set(TYPES):
            raise OptionError(f"there is no type {kind!r}. Choose from {listing(TYPES, 20)}.")
        scales = [scale for grids in self.fixed_grids.values() for scale, _ in grids.values()]
        if not all(
            0 < x < 2**31 for x in (*scales, *(self.block_sizes or ()), 1 + self.least_range)
        ):
            raise OptionError("its scales, ranges and block sizes must be positive and finite.")
        if not any(map(self.runs, self._schemes())):
            raise OptionError(f"no scheme has those types in {self.storage} storage.")

    @property
    def joins_in_16_bits(self) -> bool:
        """Whether a Concat that 8 bits would ruin gets 16 bits. Otherwise it stays in float."""
        wide = self.type_of(Format(bits=16), weight=False)
        return self.placement == "everything" and wide in self.activations

    def type_of(self, format: Format, *, weight: bool) -> str:
        """The type that a format is stored as."""
        if format.type != "int" or format.dynamic:
            return "dynamic" if format.dynamic else format.type
        signed = self.storage == "signed" or (weight and self.storage == "mixed")
        return f"{'' if signed else 'u'}int{format.container_bits(weight=weight)}"

    def runs(self, scheme: Scheme) -> bool:
        """Whether it takes these formats."""
        weights, activations = scheme.weights, scheme.activations
        if self.with_its_scales(scheme) != scheme or (self.pow2_scales and activations.dynamic):
            return False
        more = self.weights_only if activations == FLOAT else []
        if self.type_of(weights, weight=True) not in (*self.weights, *more):
            return False
        if self.type_of(activations, weight=False) not in self.activations:
            return False
        sizes = self.blocks_by_type.get(self.type_of(weights, weight=True))
        if sizes is not None and (weights.block_size or 0) not in sizes:
            return False
        if weights.block_size and self.block_sizes is not None:
            return weights.block_size in self.block_sizes
        if not activations.is_static_int:
            return not (self.placement == "everything" and activations == FLOAT)
        # Other widths need a float Clip before each quantizer.
        whole = activations.bits in (8, 16) or self.placement == "fused"
        return whole and (activations.symmetric or not self.symmetric_activations)

    def with_its_scales(self, scheme: Scheme) -> Scheme:
        """`scheme`, with powers of two for its scales if the target asks for them."""
        formats = scheme.weights, scheme.activations
        if not self.pow2_scales:
            return scheme
        return Scheme(*(replace(f, pow2=True) if f.is_static_int else f for f in formats))

    def nearest(self, scheme: Scheme) -> Scheme:
        """`scheme` if it runs that, and otherwise the most similar one that it does."""

        def distance(other: Scheme) -> float:
            pairs = (scheme.weights, other.weights), (scheme.activations, other.activations)
            widths = sum(abs(a.bits.bit_length() - b.bits.bit_length()) for a, b in pairs)
            kinds = sum((a.type == "int") != (b.type == "int") for a, b in pairs)
            return widths + 0.6 * kinds + 0.1 * sum(a != b for a, b in pairs)

        return min(
            filter(self.runs, [self.with_its_scales(scheme), *self._schemes()]), key=distance
        )

    def require(self, scheme: Scheme, subject: str = "") -> None:
        """Refuse a scheme that it cannot run."""
        if not self.runs(scheme):
            other = self.nearest(scheme)
            size = other.weights.block_size
            names = (name for name, s in SCHEMES.items() if self.with_its_scales(s) == other)
            flags = next(names, f"w4 --block-size {size}")
            raise OptionError(
                f"the target {self.name} cannot run {scheme.name}{subject}. The nearest that it "
                f"can is --scheme {flags}."
            )

    def _schemes(self) -> list[Scheme]:
        w4, named = SCHEMES["w4"], [s for name, s in SCHEMES.items() if name != "float"]
        sizes = (replace(w4.weights, block_size=size) for size in self.block_sizes or ())
        every = [*named, *(replace(w4, weights=weights) for weights in sizes)]
        return list(map(self.with_its_scales, every))
