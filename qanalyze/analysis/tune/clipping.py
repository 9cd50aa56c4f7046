"""Proposing a calibrator for each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from qanalyze.analysis.sensitivity.bench import Variant
from qanalyze.analysis.tune.proposals import Proposal, helps
from qanalyze.analysis.tune.result import Change
from qanalyze.analysis.tune.workshop import Candidate, Workshop
from qanalyze.quant.calibrators import CALIBRATORS
from qanalyze.quant.formats import Format
from qanalyze.quant.placement import Placed
from qanalyze.quant.recipe import Range, Recipe

_ALIKE = 0.06
"""Ranges whose ends differ by less than this share of the width need no separate trial."""


def propose_calibrators(shop: Workshop, current: Candidate) -> list[Proposal]:
    """The ranges that lower their tensors' noise at the output."""
    recipe, least = current.recipe, shop.negligible(current)
    users: dict[str, list[Placed]] = {}
    for unit in shop.own_parts(current.plan):
        for source in dict.fromkeys(tap.source for tap in unit.taps if tap.format.needs_range):
            users.setdefault(source, []).append(_rounding_only(unit, source))
    variants = {source: _variant(shop, units, recipe) for source, units in users.items()}
    before = shop.screen(variants, "Trying calibrators")
    users = {source: units for source, units in users.items() if before[source] > 2 * least}
    shop.simulator.watch(list(users), histograms=True)
    formats = {source: _narrowest(units) for source, units in users.items()}
    tried = {source: [recipe.ranges[source]] for source in users}
    best: dict[str, tuple[float, str, Range]] = {}
    for calibrator in CALIBRATORS:
        variants = {}
        for source, units in users.items():
            own = shop.simulator.seen[source].range(formats[source], calibrator, recipe.percentile)
            if not any(_alike(own, other) for other in tried[source]):
                tried[source].append(own)
                variants[source] = _variant(shop, units, _apply(source, own, recipe))
        for source, noise in shop.screen(variants, f"Trying {calibrator} ranges").items():
            if source not in best or noise < best[source][0]:
                best[source] = noise, calibrator, tried[source][-1]
    return [
        Proposal(
            Change(
                name=source,
                action="calibrate",
                detail=calibrator,
                gain=current.gain_from(before[source] - noise),
            ),
            partial(_apply, source, own),
        )
        for source, (noise, calibrator, own) in best.items()
        if helps(before[source], noise, least)
    ]


def _rounding_only(unit: Placed, source: str) -> Placed:
    inputs = {index: tap for index, tap in unit.inputs.items() if tap.source == source}
    outputs = [tap for tap in unit.outputs if tap.source == source]
    return replace(unit, inputs=inputs, weights={}, outputs=outputs)


def _narrowest(units: Sequence[Placed]) -> Format:
    formats = (tap.format for unit in units for tap in unit.taps if tap.format.needs_range)
    return min(formats, key=lambda format: format.bits)


def _variant(shop: Workshop, units: Sequence[Placed], recipe: Recipe) -> Variant:
    shop.check()
    return {unit.name: (shop.bench.pieces.make(unit, recipe),) for unit in units}


def _alike(one: Range, other: Range) -> bool:
    apart = abs(one.low - other.low) + abs(one.high - other.high)
    return apart <= _ALIKE * (other.high - other.low)


def _apply(source: str, own: Range, recipe: Recipe) -> Recipe:
    return replace(recipe, ranges=recipe.ranges | {source: own})
