"""Proposing equalization and smoothing, with a strength for each node."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.sensitivity.bench import Variant
from qanalyze.analysis.tune.channels import Watch, watch_channels
from qanalyze.analysis.tune.levels import sharing_groups
from qanalyze.analysis.tune.proposals import Proposal, helps
from qanalyze.analysis.tune.result import Change
from qanalyze.analysis.tune.workshop import Candidate, Workshop, gain_from
from qanalyze.data import Dataset
from qanalyze.graph.operators import multiplies, weight_axes
from qanalyze.graph.traverse import all_nodes, name_of, values_by_name
from qanalyze.graph.weights import float_constant
from qanalyze.metrics.figures import Array
from qanalyze.quant import adjust
from qanalyze.quant.adjust import Adjustment
from qanalyze.quant.placement import Placed
from qanalyze.quant.recipe import Range, Recipe
from qanalyze.rewrite.fusion import fold_norms

_CLASSIC, _OTHER_LAYER = "strength 0.5", "equal weight ranges"
_POWERS = {
    "strength 0.75": (0.75, 0.25),
    "strength 0.75, activations only": (0.75, 0.0),
    "strength 1": (1.0, 0.0),
    _CLASSIC: (0.5, 0.5),
}
"""A channel's scale is its activations' peak to one power, over its weights' to the other."""
_MINOR = 8
"""A node with less than this many times the negligible noise gets only the first try."""
_MAJOR = 20
"""A node with more than this many may yet be raised, and then do better unsmoothed."""
_WEIGHT_FLOOR, _ACTIVATION_FLOOR = 0.01, 1.0
"""A channel counts as at least this share of the median one. A quiet activation channel is never
stretched, as it may be livelier on other data."""
_DIGITS = 5


@dataclass(frozen=True)
class _Site:
    """A node that can be rescaled."""

    node: ir.Node
    path: Sequence[ir.Node]
    """The nodes whose outputs would be divided."""
    units: Sequence[Placed]
    """The quantized ones among them, and last the node's own."""

    @property
    def sources(self) -> list[str]:
        """The tensors whose ranges change."""
        divided = {name_of(self.node.inputs[0]), *(name_of(n.outputs[0]) for n in self.path)}
        taps = (tap.source for unit in self.units for tap in unit.taps if tap.tensor in divided)
        return list(dict.fromkeys([name_of(self.node.inputs[0]), *taps]))


def propose_rescaling(shop: Workshop, current: Candidate, kind: str) -> list[Proposal]:
    """The adjustments of one kind that lower their nodes' noise."""
    sites = {name_of(s.node): s for s in _sites(shop, current) if adjust.kind_of(s.path) == kind}
    if not sites:
        return []
    recipe, (whole, least) = current.recipe, shop.yardstick(current)
    label = f"Trying to {kind}"
    before = shop.screen({name: _variant(shop, s, recipe) for name, s in sites.items()}, label)
    sites = {name: site for name, site in sites.items() if before[name] > 2 * least}
    # Scales are judged on samples that did not set them, as it is on those that they clip.
    parts = [_extremes(shop, sites.values(), part) for part in shop.calib_parts]
    sites = {n: s for n, s in sites.items() if all(own.keys() >= {*s.sources} for own in parts)}
    options = {name: _options(shop, site, parts[0]) for name, site in sites.items()}
    best: dict[str, tuple[float, str]] = {}

    def is_promising(name: str, how: str) -> bool:
        if name not in best or how == _OTHER_LAYER:
            return True
        noise, leader = best[name]
        weights_matter = _POWERS[leader][1] > 0 or noise > before[name]
        if how == _CLASSIC:  # it leans further towards the weights
            return weights_matter and min(noise, before[name]) > _MINOR * least
        return before[name] > _MINOR * least

    for how in (*_POWERS, _OTHER_LAYER):
        variants = {
            name: _variant(shop, sites[name], recipe, own[how], parts[0])
            for name, own in options.items()
            if how in own and is_promising(name, how)
        }
        for name, noise in shop.screen(variants, f"{label}, {how}").items():
            best[name] = min(best.get(name, (noise, how)), (noise, how))
    if kind == "smooth":
        major = (s.units[-1] for n, s in sites.items() if n in best and before[n] > _MAJOR * least)
        bare = [replace(unit, inputs={}, outputs=[]) for unit in major if unit.inputs]
        shop.unsmoothed = shop.each_alone(bare, recipe, "Quantizing each weight alone")
    proposals = []
    for name, (noise, how) in best.items():
        if helps(before[name], noise, least):
            site, gain = sites[name], gain_from(whole, before[name] - noise)
            extremes = {n: np.max([own[n] for own in parts], axis=0) for n in site.sources}
            adjustment = _options(shop, site, extremes)[how]
            change = Change(name=name, action=adjustment.kind, detail=how, gain=gain)
            proposals.append(Proposal(change, partial(_apply, site, adjustment)))
    return proposals


def unsmoothed(
    shop: Workshop, candidate: Candidate, nodes: Collection[str]
) -> tuple[Recipe, list[Change]]:
    """A candidate's recipe and changes, without the smoothing of these nodes."""
    recipe = candidate.recipe
    adjustments = [own for own in recipe.adjustments if own.node not in nodes]
    known = values_by_name(adjust.apply_adjustments(shop.subject.nested, adjustments).model.graph)
    ranges = {name: own for name, own in recipe.ranges.items() if name in known}
    gone = {*nodes, *(recipe.ranges.keys() - ranges.keys())}
    recipe = replace(_forget(nodes, recipe), adjustments=adjustments, ranges=ranges)
    return recipe, [change for change in candidate.changes if change.name not in gone]


def _sites(shop: Workshop, current: Candidate) -> Iterator[_Site]:
    simulator, plan = shop.simulator, current.plan
    nodes = {name_of(node): node for node in all_nodes(simulator.model.graph)}
    unit_of = {
        name_of(node): unit.name for unit in simulator.placement.units for node in unit.nodes
    }
    placed = {unit.name: unit for unit in plan.units}
    own = {unit.name: unit for unit in shop.own_parts(plan)}
    rounded = {tap.tensor for unit in plan.units for tap in unit.outputs}
    # Rescaling a shared weight would store it twice.
    shared = {u.name for group in sharing_groups(shop, plan.units) if group[1:] for u in group}
    taken = shared | {adjustment.node for adjustment in current.recipe.adjustments}
    for name, unit in own.items():
        node = nodes.get(name)
        if node is None or name in taken or 1 not in unit.weights:
            continue
        if adjust.input_channels(node) is None:
            continue
        path = adjust.folding_path(node)
        owners = list(dict.fromkeys(unit_of.get(name_of(step), "") for step in path))
        ahead = [placed[owner] for owner in owners if owner in placed]
        tap = unit.inputs.get(0)
        on_grid = name_of(node.inputs[0]) in rounded or (tap and tap.source != tap.tensor)
        judged = any(step.outputs[0].name in shop.outputs for step in path)
        if judged or not shared.isdisjoint(owners):
            continue
        # Values that are on a grid already would only be rounded twice.
        if ahead[0].name == owners[0] if ahead else not on_grid:
            yield _Site(node, path, [*ahead, unit])


def _extremes(shop: Workshop, sites: Collection[_Site], data: Dataset) -> dict[str, Array]:
    """[2, channels] for each tensor: minus its least values, and its greatest, zero included."""
    axes = {
        name: (adjust.input_channels(site.node) or (0, 0))[0]
        for site in sites
        for name in site.sources
    }

    def ends(rows: Array) -> Array:
        return np.array([-rows.min(axis=0, initial=0), rows.max(axis=0, initial=0)], np.float64)

    watches = [
        Watch([name], axis, lambda values, by_channel: ends(by_channel(values[0])), np.maximum)
        for name, axis in axes.items()
    ]
    found = zip(axes, watch_channels(shop, watches, data, "Watching channels"), strict=True)
    return {name: own for name, own in found if own is not None}


def _options(shop: Workshop, site: _Site, extremes: Mapping[str, Array]) -> dict[str, Adjustment]:
    """Scales that balance the weight against the activation, or against the weight ahead."""
    weight = adjust.by_input_channel(site.node, _folded_weight(shop, site.units[-1]))
    weights = _floored(np.abs(weight).max(axis=(1, 3)).reshape(-1))
    activations = _floored(extremes[site.sources[0]].max(axis=0), _ACTIVATION_FLOOR)
    if activations.shape != weights.shape or not np.isfinite(weights).all():
        return {}
    scales = {how: activations**up / weights**down for how, (up, down) in _POWERS.items()}
    first = site.units[0]
    head = next(u.head for u in shop.simulator.placement.units if u.name == first.name)
    if site.units[1:] and 1 in first.weights and multiplies(head):
        ahead = np.abs(_folded_weight(shop, first))
        rows = np.moveaxis(ahead, weight_axes(head, 1, ahead.ndim)[0] or 0, 0)
        if len(rows) == len(weights) and np.isfinite(ahead).all():
            ranges = _floored(rows.reshape(len(rows), -1).max(axis=1))
            scales[_OTHER_LAYER] = np.sqrt(ranges / weights)
    kind, name = adjust.kind_of(site.path), name_of(site.node)
    return {how: Adjustment(kind, name, _tidy(own)) for how, own in scales.items()}


def _folded_weight(shop: Workshop, unit: Placed) -> Array:
    part = shop.bench.pieces.extract([unit], [unit.tensor])
    fold_norms(part)
    return np.asarray(float_constant(next(filter(multiplies, part.graph)).inputs[1]))


def _floored(sizes: Array, floor: float = _WEIGHT_FLOOR) -> Array:
    live = sizes[sizes > 0].astype(np.float64)
    return np.maximum(sizes, floor * np.median(live)) if live.size else np.ones(sizes.shape)


def _tidy(scales: Array) -> list[float]:
    """Scales around 1, which keeps float16 in range, in few digits."""
    centred = np.clip(scales / np.median(scales), 1e-4, 1e4)
    return [float(f"{scale:.{_DIGITS}g}") for scale in centred.tolist()]


def _variant(
    shop: Workshop,
    site: _Site,
    recipe: Recipe,
    adjustment: Adjustment | None = None,
    extremes: Mapping[str, Array] | None = None,
) -> Variant:
    """Just the site quantized. Its divided tensors keep their names here, with new ranges."""
    shop.check()
    bench, (first, *others) = shop.bench, site.units
    if adjustment is None and not others:
        return bench.variant([first], recipe)
    part = bench.pieces.extract(site.units, [site.units[-1].tensor], site.path if others else ())
    if adjustment is not None and extremes is not None:
        adjusted = adjust.apply_adjustments(
            part, [adjustment if others else replace(adjustment, kind="smooth")]
        )
        part, values = adjusted.model, values_by_name(adjusted.model.graph)
        for name, rescaled in adjusted.rescaled.items():
            values[rescaled.name].name = name
        ends = {name: (extremes[name] / adjustment.scales).max(axis=1) for name in site.sources}
        ranges = {name: Range(-low, high) for name, (low, high) in ends.items()}
        recipe = replace(
            _forget([unit.name for unit in site.units], recipe), ranges=recipe.ranges | ranges
        )
    piece = bench.pieces.quantize(part, site.units, recipe)
    if not others:
        return {first.name: (piece,)}
    return {first.name: (*bench.in_float(first.name), piece), others[-1].name: ()}


def _forget(names: Collection[str], recipe: Recipe) -> Recipe:
    """`recipe` without what it knew of these nodes' weights."""
    return replace(
        recipe,
        weight_scales={n: own for n, own in recipe.weight_scales.items() if n not in names},
        bias_corrections={n: own for n, own in recipe.bias_corrections.items() if n not in names},
    )


def _apply(site: _Site, adjustment: Adjustment, recipe: Recipe) -> Recipe:
    gone = {name_of(step.outputs[0]) for step in site.path}
    return replace(
        _forget([unit.name for unit in site.units], recipe),
        ranges={name: own for name, own in recipe.ranges.items() if name not in gone},
        adjustments=[*recipe.adjustments, adjustment],
    )
