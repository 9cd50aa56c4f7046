"""Recipes: all that is needed to make the same quantized model again, without data."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal, Self

import numpy as np
from numpy.typing import NDArray

from qanalyze.errors import FormatError, OptionError, listing
from qanalyze.files import PathLike, write_text
from qanalyze.recipes.formats import Format
from qanalyze.recipes.packing import pack, unpack
from qanalyze.recipes.schemes import DEFAULT_SCHEME, Scheme, scheme_named
from qanalyze.recipes.targets import CPU, TARGETS, Storage, Target, load_target
from qanalyze.records import dumps, from_plain, read_json

VERSION = 1
Edition = Literal[1, 2, 3]
LATEST_EDITION: Final = 3
ReadRange = tuple[float | None, float | None]
Rewrite = Literal["unfuse", "float32", "balance-groups"]
CALIBRATORS = ("minmax", "percentile", "mse", "entropy")
DEFAULT_PERCENTILE = 99.99
_LEAST_SCALE, _MOST_SCALE = 1e-12, 1e12
_MOST_LISTED = 4096
_LARGEST = float(np.finfo(np.float32).max)
DEFAULT_OPS = "default"
"""In `ops`, this stands for the default placement."""


@dataclass(frozen=True)
class Override:
    """What differs for one node or operator type. None keeps what applies otherwise."""

    scheme: str | None = None
    weights: Format | None = None
    activations: Format | None = None
    inputs: list[int] | None = None
    """The positions of the inputs to quantize, weights included."""
    output: bool | None = None
    """Whether to quantize its output."""

    def __post_init__(self) -> None:
        self.over(scheme_named("float"))

    def over(self, scheme: Scheme) -> Scheme:
        """`scheme` with these changes."""
        base = scheme if self.scheme is None else scheme_named(self.scheme)
        return Scheme(self.weights or base.weights, self.activations or base.activations)


KEEP_FLOAT = Override("float")


@dataclass(frozen=True)
class Range:
    """The range of one activation."""

    low: float
    high: float
    bits: int | None = None
    """The width that a calibrator clipped it for. A wider format takes `seen` instead."""
    seen: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for low, high in ((self.low, self.high), self.seen or (0, 0)):
            if not (math.isfinite(low) and math.isfinite(high) and low <= high):
                raise OptionError(f"a range is two finite numbers in order, not {low}, {high}.")

    def bounds(self, format: Format) -> tuple[float, float]:
        """The range for a tensor in `format`."""
        wider = self.bits is not None and format.bits > self.bits
        return self.seen if wider and self.seen else (self.low, self.high)


@dataclass(frozen=True)
class WeightScales:
    """Scales that replace a weight's min-max ones while it keeps their width and number."""

    bits: int
    scale: list[float] | str
    zero_point: list[int] | str
    """As for signed storage. Where there are many, the two are packed: float32, and int16."""
    rounding: str = field(default="", repr=False)
    """How far each integer is from the nearest one: packed int8."""

    def __post_init__(self) -> None:
        (least, most), (scale, zero_point) = Format(bits=self.bits).limits, self.arrays()
        if len(scale) != len(zero_point) or not (
            ((np.abs(scale) > 1e-45) & (np.abs(scale) < 3e38)).all()
            and ((zero_point >= least) & (zero_point <= most)).all()
        ):
            raise OptionError(
                "each scale must be finite, not zero, and have a zero point in range."
            )

    @classmethod
    def of(cls, bits: int, scale: NDArray[Any], zero_point: NDArray[Any], rounding: str) -> Self:
        """From arrays of any shape."""
        if scale.size <= _MOST_LISTED:
            return cls(bits, scale.ravel().tolist(), zero_point.ravel().tolist(), rounding)
        return cls(bits, pack(scale.astype("<f4")), pack(zero_point.astype("<i2")), rounding)

    def arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The scales and the zero points, flat."""
        scale, zero_point = (
            unpack(part, kind) if isinstance(part, str) else np.array(part)
            for part, kind in ((self.scale, "<f4"), (self.zero_point, "<i2"))
        )
        return scale, zero_point


@dataclass(frozen=True)
class Adjustment:
    """Input channel c of `node` is divided by `scales[c]`, and its weights are multiplied by it."""

    kind: Literal["smooth", "equalize", "gate", "head"]
    """To equalize, the layer ahead does the dividing. To smooth, a Mul does, unless the factors
    of a normalisation can. "gate" equalizes through a HardSwish or a SiLU. With "head",
    `shared` has every node that stores the weight, and each gets a Mul: a lookup, after it."""
    node: str
    scales: list[float]
    shared: list[str] | None = None
    """The other nodes that read the same tensor, and get the same scales. With a list, even an
    empty one, a node that reads only the tensor's shape does not keep the division from folding."""

    def __post_init__(self) -> None:
        if not (self.scales and all(_LEAST_SCALE <= s <= _MOST_SCALE for s in self.scales)):
            raise OptionError(f"scales are numbers from {_LEAST_SCALE:g} to {_MOST_SCALE:g}.")

    @property
    def nodes(self) -> list[str]:
        """All whose weights it multiplies."""
        return [self.node, *(self.shared or ())]


@dataclass(frozen=True)
class BiasShift:
    """What is added to each output channel, before any Relu, while a node has these formats."""

    weights: Format
    activations: Format
    shift: list[float]

    def __post_init__(self) -> None:
        if not all(abs(value) <= _LARGEST for value in self.shift):
            raise OptionError("each shift must be a finite number.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Overrides resolve by node name, then by operator type, then to `scheme`."""

    version: int = VERSION
    model: str | None = None
    """The fingerprint of the model that it is for."""
    scheme: Scheme | str = DEFAULT_SCHEME
    target: Target | str = CPU.name
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Of the inputs, for a target that needs them fixed."""
    placement: Literal["plain", "fused", "inputs", "everything"] = "plain"
    """Every product's inputs, as in a textbook; or else the target's."""
    storage: Storage = "unsigned"
    """Mixed is unsigned activations and signed weights, the fastest on x86."""
    native: bool = False
    """Under a weight-only scheme, matrices are stored for onnxruntime's own operators."""
    subgraphs: bool = False
    """Nodes are also quantized in loops, and in every branch of an If."""
    edition: Edition = 1
    """That of the rules of placement, so that a stored recipe gives the model that it gave. In the
    second, a Concat that only packs tensors of very different ranges together gets no 8-bit scale,
    a depthwise Conv has no bound on its pairs, and every embedding table has zero points. In the
    third, more operators are lowered for a chip without floats, and the vendors' records are those
    that agree with their compilers."""
    rewrites: list[Rewrite] = field(default_factory=list)
    """Made in the float model before anything else. The other keys name the nodes that they leave.
    """
    unreached: list[str] | None = None
    """The loop bodies and branches that no sample ran, apart from those that `branches` rules out.
    Only their weights are quantized. None takes them from the data."""
    ops: list[str] = field(default_factory=lambda: [DEFAULT_OPS])
    op_overrides: dict[str, Override] = field(default_factory=dict)
    node_overrides: dict[str, Override] = field(default_factory=dict)
    """By name or glob. A name beats a glob, and a later glob an earlier one."""
    calibrator: str = "minmax"
    percentile: float = DEFAULT_PERCENTILE
    ranges: dict[str, Range] = field(default_factory=dict)
    read_ranges: dict[str, ReadRange] = field(default_factory=dict)
    """The lowest and the highest value that a tensor's readers tell apart. None is no limit."""
    weight_scales: dict[str, WeightScales] = field(default_factory=dict)
    """By the name of the node that reads the weight."""
    masks: list[str] | None = None
    """Tensors that hold mask sentinels and stay in float. None has them found."""
    branches: dict[str, bool] | None = None
    """The condition of each If whose branch is quantized. None takes them from the data."""
    adjustments: list[Adjustment] = field(default_factory=list)
    """Made in the float model, in order. `ranges` and `masks` name the adjusted model's tensors."""
    bias_corrections: dict[str, BiasShift] = field(default_factory=dict)
    """By node name."""
    zero_inputs: list[str] = field(default_factory=list)
    """Inputs that were zero in all the calibration data. What depends on them stays in float,
    unless it has a range."""
    random_ranges: bool = False
    """Some ranges were set on random inputs, or on stand-ins without `--stand-in`."""
    seen: str = field(default="", repr=False)
    """Eight hexadecimal digits of a checksum for each sample that calibrated or tuned it."""
    checksum: str | None = field(default=None, compare=False)
    """Of the recipe and the quantized model together. It shows that they are an unedited pair."""
    _inputs: tuple[Path, ...] = field(default=(), compare=False, repr=False)
    """The files that it was made from, which `save` does not replace."""

    def __post_init__(self) -> None:
        _ = self.default
        if isinstance(self.target, str) and self.target not in TARGETS:
            raise OptionError(
                f"there is no target {self.target!r}. Choose from {listing(TARGETS)}."
            )
        if not re.fullmatch("[0-9a-f]*", self.seen) or len(self.seen) % 8:
            raise OptionError('"seen" is not a list of checksums. Delete that key.')
        if self.storage not in ("unsigned", "signed", "mixed"):
            raise OptionError(f"--storage is {self.storage!r}. Choose mixed, unsigned or signed.")
        if not isinstance(self.calibrator, str) or self.calibrator not in CALIBRATORS:
            raise OptionError(
                f"there is no calibrator {self.calibrator!r}. Choose from {listing(CALIBRATORS)}."
            )
        if not (isinstance(self.percentile, int | float) and 50 < self.percentile <= 100):
            raise OptionError(f"--percentile is above 50 and up to 100, not {self.percentile!r}.")

    @property
    def default(self) -> Scheme:
        """The formats of nodes without an override."""
        return self.scheme if isinstance(self.scheme, Scheme) else scheme_named(self.scheme)

    @property
    def is_hard(self) -> bool:
        """Whether its formats are coarser than int8's, or its target leaves nothing in float."""
        weights, activations = self.default.weights, self.default.activations
        is_coarse = min(weights.bits, activations.bits) < 8 or weights.per == "tensor"
        is_integer = weights.type == "int"
        return is_integer and (is_coarse or weights.pow2 or self.placement == "everything")

    @property
    def rules(self) -> Target:
        """Those of its target."""
        return load_target(self.target, self.edition)

    def save(self, path: PathLike) -> None:
        """Write the recipe as JSON, whole or not at all."""
        write_text(path, dumps(self), self._inputs)


RecipeSource = Recipe | Mapping[str, Any] | PathLike


def load_recipe(source: RecipeSource) -> Recipe:
    """Read a recipe from its file, or from the parsed JSON."""
    if isinstance(source, Recipe):
        return source
    is_path = isinstance(source, str | os.PathLike)
    where = f"the recipe {source}" if is_path else "the recipe"
    data = read_json(source, "recipe") if isinstance(source, str | os.PathLike) else source
    if isinstance(data, dict) and "kind" in data and isinstance(data.get("recipe"), dict):
        data = data["recipe"]  # a saved result carries its recipe
    if not isinstance(data, dict) or "version" not in data:
        raise FormatError(f'{where} has no "version" key. Save a recipe with --save-recipe FILE.')
    if type(data["version"]) is not int or data["version"] != VERSION:
        raise FormatError(
            f"{where} has version {data['version']!r:.20}, but this qanalyze reads version "
            f"{VERSION}. Upgrade qanalyze."
        )
    return from_plain(Recipe, data, where)
