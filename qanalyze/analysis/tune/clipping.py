"""Proposing a calibrator for each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from qanalyze.analysis.tune.proposals import Proposal, helps
from qanalyze.analysis.tune.result import Change
from qanalyze.analysis.tune.workshop import Candidate, Workshop, gain_from
from qanalyze.quant.calibrators import CALIBRATORS
from qanalyze.quant.formats import Format
from qanalyze.quant.placement import Placed
from qanalyze.quant.recipe import Range, Recipe

_MINOR = 4
"""A tensor whose nodes have less than this many times the negligible noise is left alone."""
_ALIKE = 0.08
"""Ranges whose ends differ by less than this share of the width need no separate trial."""


def propose_calibrators(shop: Workshop, current: Candidate) -> list[Proposal]:
    """The ranges that lower their tensors' noise at the output."""
    recipe, (whole, least) = current.recipe, shop.yardstick(current)
    units = shop.own_parts(current.plan)
    alone = shop.each_alone(units, recipe, "Quantizing each node alone")
    users: dict[str, list[Placed]] = {}
    for unit in units:
        for source in dict.fromkeys(tap.source for tap in unit.taps if tap.format.needs_range):
            users.setdefault(source, []).append(unit)
    before = {source: sum(alone[unit.name] for unit in own) for source, own in users.items()}
    users = {source: own for source, own in users.items() if before[source] > _MINOR * least}
    shop.simulator.watch(list(users), histograms=True)
    tried = {source: [recipe.ranges[source]] for source in users}
    harmful: dict[str, list[Range]] = {source: [] for source in users}
    best: dict[str, tuple[float, str, Range]] = {}
    for calibrator in CALIBRATORS:
        trials: dict[tuple[str, str], tuple[Placed, Recipe]] = {}
        for source, own in users.items():
            format = _narrowest(own, source)
            chosen = shop.simulator.seen[source].range(format, calibrator, recipe.percentile)
            hopeless = any(_within(chosen, other) for other in harmful[source])
            if not hopeless and not any(_alike(chosen, other) for other in tried[source]):
                tried[source].append(chosen)
                trials |= {(source, u.name): (u, _apply(source, chosen, recipe)) for u in own}
        noises = shop.alone(trials, f"Trying {calibrator} ranges")
        for source in dict.fromkeys(source for source, _ in trials):
            noise = sum(noises[source, unit.name] for unit in users[source])
            if noise > before[source] and _within(tried[source][-1], recipe.ranges[source]):
                harmful[source].append(tried[source][-1])  # clipping more would be worse still
            if source not in best or noise < best[source][0]:
                best[source] = noise, calibrator, tried[source][-1]
    return [
        Proposal(
            Change(
                name=source,
                action="calibrate",
                detail=calibrator,
                gain=gain_from(whole, before[source] - noise),
            ),
            partial(_apply, source, own),
        )
        for source, (noise, calibrator, own) in best.items()
        if helps(before[source], noise, least)
    ]


def _narrowest(units: Sequence[Placed], source: str) -> Format:
    formats = (tap.format for unit in units for tap in unit.taps if tap.source == source)
    return min((own for own in formats if own.needs_range), key=lambda own: own.bits)


def _within(one: Range, other: Range) -> bool:
    return other.low <= one.low and one.high <= other.high


def _alike(one: Range, other: Range) -> bool:
    apart = abs(one.low - other.low) + abs(one.high - other.high)
    return apart <= _ALIKE * (other.high - other.low)


def _apply(source: str, own: Range, recipe: Recipe) -> Recipe:
    return replace(recipe, ranges=recipe.ranges | {source: own})
