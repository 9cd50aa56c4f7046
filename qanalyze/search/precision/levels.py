"""The precisions that a node may be raised to, and the recipe that a choice of them makes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from qanalyze.errors import OptionError, listing
from qanalyze.graph.names import comma_separated
from qanalyze.graph.operators import operator
from qanalyze.graph.traverse import name_of
from qanalyze.quant.calibrators import with_headroom
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.recipes.recipe import KEEP_FLOAT, Override, Range, Recipe
from qanalyze.recipes.schemes import SCHEMES, Scheme
from qanalyze.recipes.targets import Target
from qanalyze.search.precision.context import TuningContext

DEFAULT_ALLOW = ("int8", "int16", "float")
DYNAMIC = SCHEMES["dynamic"].activations
_AS_GOOD_AS = {"float": math.inf, "fp16": 14, "bf16": 11, "fp8-e4m3": 7, "fp8-e5m2": 6}
"""The integer width that is about as noisy, on bell-shaped values."""


def read_allow(allow: str | Sequence[str] | None, minimize: str, target: Target) -> list[str]:
    """The names of the schemes that `--allow` lists."""
    names = comma_separated(allow)
    for name in names:
        if name not in SCHEMES:
            raise OptionError(f"--allow has no {name!r}. Choose from {listing(SCHEMES, 20)}.")
        if name != "float" or target.placement == "everything":
            target.require(target.nearest(SCHEMES[name]) if name == "int8" else SCHEMES[name])
    usual = [*DEFAULT_ALLOW, *["dynamic"] * (minimize == "latency")]
    if not target.runs(SCHEMES["int16"]):
        usual[usual.index("int16")] = "w8a16"
    usual = [name for name in usual if name == "int8" or target.runs(SCHEMES[name])]
    return list(dict.fromkeys(names or usual))


@dataclass(frozen=True)
class Level:
    """How a node differs from the start. None leaves a format as it is."""

    weights: Format | None = None
    activations: Format | None = None
    float_output: bool = False

    def of(self, unit: NodeQuantConfig) -> NodeQuantConfig:
        """The unit alone at this level."""
        format, weights = self.activations, self.weights
        inputs = {i: replace(q, format=format or q.format) for i, q in unit.inputs.items()}
        outputs = [replace(q, format=format or q.format) for q in unit.outputs]
        return replace(
            unit,
            inputs={} if format == FLOAT else inputs,
            outputs=[] if format in (FLOAT, DYNAMIC) or self.float_output else outputs,
            weights={} if weights == FLOAT else {i: weights or f for i, f in unit.weights.items()},
        )

    def describe(self, unit: NodeQuantConfig) -> str:
        """Such as "int16 activations"."""
        named = {"weights": self.weights, "activations": self.activations}
        held = {"weights": unit.weights, "activations": unit.quantizers}
        raised = {part: format.label for part, format in named.items() if format and held[part]}
        raised |= {"activations": "dynamic"} if self.activations == DYNAMIC else {}
        parts = [f"{label} {part}" for part, label in raised.items()]
        if len(raised) == 2 and self.weights and len(set(raised.values())) == 1:
            parts = [self.weights.label]
        return ", ".join([*parts, *(["float output"] if self.float_output else [])])


START = Level()


def noise_left(old: Format, new: Format | None) -> float:
    """The share of a format's noise that a wider one has."""
    if new is None or old == FLOAT:
        return 1.0
    bits = [_AS_GOOD_AS.get(format.type, format.bits) for format in (old, new)]
    return float(4.0 ** (bits[0] - bits[1]))


def activation_format(unit: NodeQuantConfig) -> Format:
    """The format of a unit's quantizers."""
    return unit.quantizers[0].format if unit.quantizers else FLOAT


def levels_of(
    units: Sequence[NodeQuantConfig], allow: Sequence[str], *, has_output: bool, fused: bool
) -> list[Level]:
    """The levels above the start for units that rise together. Either operand may rise alone.

    In a `fused` placement, none keeps 8-bit quantizers that no kernel would be left to use.
    """
    weights = [format for unit in units for format in unit.weights.values()]
    activations = [quantizer.format for unit in units for quantizer in unit.quantizers]
    for_weights = _wider(weights, (SCHEMES[name].weights for name in allow))
    for_activations = _wider(activations, (SCHEMES[name].activations for name in allow))
    products = all(unit.op in ("MatMul", "Gemm") and unit.weights for unit in units)
    if "dynamic" in allow and products and {f.needs_range and f.bits for f in activations} == {8}:
        for_activations.append(DYNAMIC)
    levels = [
        Level(one, other)
        # Two formats for one weight can only be overridden by a third.
        for one in [*([None] if len(set(weights)) < 2 else []), *for_weights]
        for other in [None, *for_activations]
        if one is None
        or not activations
        or one.type == "int"
        or one.type == (other or activations[0]).type
    ]
    if fused and any(format.bits > 8 for format in for_activations):
        levels = [
            level
            for level in levels
            if (level.weights or Format()).bits <= 8 or (level.activations or Format()).bits > 8
        ]
    elif has_output and FLOAT in for_activations:
        levels += [
            replace(level, float_output=True) for level in levels if level.activations is None
        ]
    return [level for level in levels if level != START]


def runnable(levels: Iterable[Level], recipe: Recipe) -> list[Level]:
    """Those whose formats the recipe's target takes."""
    usual = recipe.default
    return [
        level
        for level in levels
        if recipe.rules.runs(
            Scheme(level.weights or usual.weights, level.activations or usual.activations)
        )
    ]


def _wider(olds: Sequence[Format], allowed: Iterable[Format]) -> list[Format]:
    """Integers stay symmetric, powers of two or per tensor, as the hardware evidently needs."""
    if not olds:
        return []
    old = max(olds, key=lambda format: format.bits)
    found = []
    for new in allowed:
        if new.type == "int" and old.is_static_int:
            per_tensor = {"per": "tensor", "block_size": None} if old.per == "tensor" else {}
            symmetric, pow2 = old.symmetric or new.symmetric, old.pow2 or new.pow2
            new = replace(new, symmetric=symmetric, pow2=pow2, **per_tensor)  # type: ignore[arg-type]
        if new.bits > old.bits:
            found.append(new)
    return list(dict.fromkeys(found))


def leaves_quantized(
    tuning: TuningContext,
    groups: Mapping[str, Sequence[NodeQuantConfig]],
    levels: Mapping[str, Level],
) -> bool:
    """Whether any layer is still quantized at these levels. The float model is no answer."""
    units = [(unit, levels.get(name, START)) for name, group in groups.items() for unit in group]
    main = [(unit, level) for unit, level in units if unit.weights or tuning.costs.macs[unit.name]]
    return any(
        (unit.weights and level.weights != FLOAT)
        or (unit.quantizers and level.activations != FLOAT)
        for unit, level in main or units
    )


def raised_recipe(
    tuning: TuningContext, start: Recipe, plan: QuantPlan, levels: Mapping[str, Level]
) -> Recipe:
    """`start`, whose plan is `plan`, with nodes at these levels.

    A node gains nothing from wider activations if they were rounded on their way to it, so those
    quantizers go too, in the plain placement.
    """
    placement, units = tuning.simulator.placement, tuning.units
    levels, wanted = dict(levels), dict[str, Format]()
    for unit in reversed(plan.units):
        level = levels.get(unit.name, START)
        if operator(units[unit.name].head).keeps_scale and level.activations is None:
            ahead = (wanted[q.source] for q in unit.quantizers if q.source in wanted)
            level = levels[unit.name] = replace(level, activations=next(ahead, None))
        for quantizer in unit.inputs.values() if level.activations else ():
            both = (level.activations or FLOAT, wanted.get(quantizer.source, quantizer.format))
            wanted[quantizer.source] = max(both, key=lambda format: format.bits)
    overrides, ranges = dict(start.node_overrides), dict(start.ranges)

    def change(name: str, **changes: Format | bool | None) -> None:
        names = map(name_of, reversed(units[name].nodes))
        key = next((node for node in names if node in overrides), name)
        given = {field: new for field, new in changes.items() if new is not None}
        new = replace(overrides.get(key, Override()), **given)  # type: ignore[arg-type]
        overrides[key] = KEEP_FLOAT if new.weights == new.activations == FLOAT else new

    for unit in plan.units:
        if (level := levels.get(unit.name, START)) != START:
            output = False if level.float_output else None
            change(unit.name, weights=level.weights, activations=level.activations, output=output)
        if level.activations is not None and level.activations.needs_range:
            ranges |= _widened(tuning, start, unit, level.activations)
    sources = {quantizer.tensor: quantizer.source for quantizer in plan.quantizers}
    wanted = wanted if start.placement == "plain" else {}  # or the node ahead would not fuse
    for unit in placement.plan(replace(start, node_overrides=overrides)).units if wanted else ():
        for quantizer in unit.outputs:
            needed = wanted.get(sources.get(quantizer.tensor, ""), quantizer.format)
            if needed.bits > quantizer.format.bits:
                change(unit.name, output=False)
    return replace(start, node_overrides=overrides, ranges=ranges)


def _widened(
    tuning: TuningContext, start: Recipe, unit: NodeQuantConfig, format: Format
) -> dict[str, Range]:
    """Ranges that clip nothing in `format`, and are as they were in the unit's old one."""
    ranges = {}
    for quantizer in unit.quantizers:
        names = dict.fromkeys([quantizer.tensor, quantizer.source])
        for name, seen in tuning.ranges(names).items():
            old = start.ranges.get(name, seen)
            whole = with_headroom(Range(min(old.low, seen.low), max(old.high, seen.high)), format)
            clipped: tuple[float, float] = old.bounds(quantizer.format)
            ranges[name] = Range(*clipped, quantizer.format.bits, whole)
    return ranges
