"""The precisions that a node may be raised to, and the recipe that a choice of them makes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from qanalyze.analysis.tune.workshop import Workshop
from qanalyze.errors import OptionError, listing
from qanalyze.graph.names import as_list
from qanalyze.graph.operators import operator
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import float_constant
from qanalyze.quant.formats import FLOAT, Format
from qanalyze.quant.placement import Placed, Plan
from qanalyze.quant.recipe import KEEP_FLOAT, Override, Range, Recipe
from qanalyze.quant.schemes import SCHEMES

DEFAULT_ALLOW = ("int8", "int16", "float")
_AS_GOOD_AS = {"float": math.inf, "fp16": 14, "bf16": 11, "fp8-e4m3": 7, "fp8-e5m2": 6}
"""The integer width that is about as noisy, on bell-shaped values."""
_HEADROOM = 2.0
"""At 16 bits, giving up one keeps values past the calibrated range from being clipped."""


def read_allow(allow: str | Sequence[str] | None) -> list[str]:
    """The names of the schemes that `--allow` lists."""
    names = [part.strip() for item in as_list(allow) for part in str(item).split(",")]
    for name in names:
        if name not in SCHEMES or name == "dynamic":
            known = (own for own in SCHEMES if own != "dynamic")
            raise OptionError(f"--allow has no {name!r}. Choose from {listing(known, 20)}.")
    return list(dict.fromkeys(names or DEFAULT_ALLOW))


@dataclass(frozen=True)
class Level:
    """How a node differs from the start. None leaves a format as it is."""

    weights: Format | None = None
    activations: Format | None = None
    float_output: bool = False

    def describe(self, unit: Placed) -> str:
        """Such as "int16 activations"."""
        named = {"weights": self.weights, "activations": self.activations}
        held = {"weights": unit.weights, "activations": unit.taps}
        raised = {part: own.label for part, own in named.items() if own and held[part]}
        parts = [f"{label} {part}" for part, label in raised.items()]
        if len(raised) == 2 and self.weights and len(set(raised.values())) == 1:
            parts = [self.weights.label]
        return ", ".join([*parts, *(["float output"] if self.float_output else [])])


START = Level()


def noise_left(old: Format, new: Format | None) -> float:
    """The share of a format's noise that a wider one has."""
    if new is None or old == FLOAT:
        return 1.0
    bits = [_AS_GOOD_AS.get(own.type, own.bits) for own in (old, new)]
    return float(4.0 ** (bits[0] - bits[1]))


def activation_format(unit: Placed) -> Format:
    """The format of a unit's quantizers."""
    return unit.taps[0].format if unit.taps else FLOAT


def levels_of(units: Sequence[Placed], allow: Sequence[str], *, has_output: bool) -> list[Level]:
    """The levels above the start for units that rise together. Either operand may rise alone."""
    weights = [own for unit in units for own in unit.weights.values()]
    activations = [tap.format for unit in units for tap in unit.taps]
    for_weights = _wider(weights, (SCHEMES[name].weights for name in allow))
    for_activations = _wider(activations, (SCHEMES[name].activations for name in allow))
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
    if has_output and FLOAT in for_activations:
        levels += [replace(own, float_output=True) for own in levels if own.activations is None]
    return [level for level in levels if level != START]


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


def sharing_groups(shop: Workshop, units: Sequence[Placed]) -> list[list[Placed]]:
    """The units, with those that store one weight together, even if one reads it transposed."""
    heads = {unit.name: unit.head for unit in shop.simulator.placement.units}
    groups: dict[object, list[Placed]] = {}
    for unit in units:
        key: object = unit.name
        for index in unit.weights:
            array = float_constant(heads[unit.name].inputs[index])
            if array is not None and array.ndim > 1:
                key = (
                    *sorted(array.shape),
                    array.min(),
                    array.max(),
                    array.flat[0],
                    array.flat[-1],
                )
        groups.setdefault(key, []).append(unit)
    return list(groups.values())


def raised_recipe(shop: Workshop, start: Recipe, plan: Plan, levels: Mapping[str, Level]) -> Recipe:
    """`start`, whose plan is `plan`, with nodes at these levels.

    A node gains nothing from wider activations if they were rounded on their way to it, so those
    quantizers go too.
    """
    placement = shop.simulator.placement
    units = {unit.name: unit for unit in placement.units}
    levels, wanted = dict(levels), dict[str, Format]()
    for unit in reversed(plan.units):
        level = levels.get(unit.name, START)
        if operator(units[unit.name].head).keeps_scale and level.activations is None:
            ahead = [wanted[tap.source] for tap in unit.taps if tap.source in wanted]
            level = levels[unit.name] = replace(level, activations=next(iter(ahead), None))
        for tap in unit.inputs.values() if level.activations else ():
            both = (level.activations or FLOAT, wanted.get(tap.source, tap.format))
            wanted[tap.source] = max(both, key=lambda format: format.bits)
    overrides, ranges = dict(start.node_overrides), dict(start.ranges)

    def change(name: str, **changes: Format | bool | None) -> None:
        names = map(name_of, reversed(units[name].nodes))
        key = next((own for own in names if own in overrides), name)
        given = {field: own for field, own in changes.items() if own is not None}
        own = replace(overrides.get(key, Override()), **given)  # type: ignore[arg-type]
        overrides[key] = KEEP_FLOAT if own.weights == own.activations == FLOAT else own

    for unit in plan.units:
        if (level := levels.get(unit.name, START)) != START:
            output = False if level.float_output else None
            change(unit.name, weights=level.weights, activations=level.activations, output=output)
        if level.activations is not None and level.activations.needs_range:
            ranges |= _widened(shop, start, unit, level.activations)
    sources = {tap.tensor: tap.source for tap in plan.taps}
    for unit in placement.plan(replace(start, node_overrides=overrides)).units if wanted else ():
        for tap in unit.outputs:
            if wanted.get(sources.get(tap.tensor, ""), tap.format).bits > tap.format.bits:
                change(unit.name, output=False)
    return replace(start, node_overrides=overrides, ranges=ranges)


def _widened(shop: Workshop, start: Recipe, unit: Placed, format: Format) -> dict[str, Range]:
    """Ranges that clip nothing in `format`, and are as they were in the unit's old one."""
    room = _HEADROOM if format.bits == 16 else 1
    ranges = {}
    for tap in unit.taps:
        for name in {tap.tensor, tap.source} & shop.simulator.seen.keys():
            seen = shop.simulator.seen[name].range(format, "minmax", start.percentile)
            old = start.ranges.get(name, seen)
            low, high = min(old.low, seen.low), max(old.high, seen.high)
            spare = (room - 1) * (high - low) / (2 if low < 0 < high else 1)
            whole = low - spare * (low < 0), high + spare * (high > 0)
            ranges[name] = Range(*old.bounds(tap.format), tap.format.bits, whole)
    return ranges
