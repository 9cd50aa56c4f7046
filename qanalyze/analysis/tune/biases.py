"""Proposing bias corrections, from the mean error of each node on the float model's inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qanalyze.analysis.sensitivity.pieces import Piece
from qanalyze.analysis.tune.channels import Watch, watch_channels
from qanalyze.analysis.tune.proposals import Proposal, helps
from qanalyze.analysis.tune.result import Change
from qanalyze.analysis.tune.workshop import Candidate, Workshop, gain_from, spread
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.quant.correct import BiasCorrection, output_channels
from qanalyze.quant.placement import Placed
from qanalyze.quant.recipe import Recipe
from qanalyze.rewrite.fusion import foldable_norm

_LEAST_OFFSET = 0.05
_MOST_BATCHES = 256
_DIGITS = 5


def propose_corrections(shop: Workshop, current: Candidate) -> list[Proposal]:
    """The corrections that lower their nodes' noise at the output."""
    recipe, (whole, least) = current.recipe, shop.yardstick(current)
    units = shop.own_parts(current.plan)
    before = shop.each_alone(units, recipe, "Quantizing each node alone")
    units = [unit for unit in units if unit.weights and before[unit.name] > 2 * least]
    shares = {u.name: max(_LEAST_OFFSET, 2 * least / before[u.name]) for u in units}
    found = measure_corrections(shop, units, recipe, shares)
    corrected = replace(recipe, bias_corrections=found)
    after = shop.each_alone(
        [u for u in units if u.name in found], corrected, "Trying bias corrections"
    )
    return [
        Proposal(
            Change(
                name=name,
                action="correct",
                detail="bias",
                gain=gain_from(whole, before[name] - noise),
            ),
            partial(_apply, name, found[name]),
        )
        for name, noise in after.items()
        if helps(before[name], noise, least)
    ]


def measure_corrections(
    shop: Workshop, units: Sequence[Placed], recipe: Recipe, least: Mapping[str, float]
) -> dict[str, BiasCorrection]:
    """For each unit that can take one, the correction for the formats that it has.

    It is left out unless it removes the share of the node's own squared error in `least`.
    """
    heads = {unit.name: unit.head for unit in shop.simulator.placement.units}
    bare, pieces = replace(recipe, bias_corrections={}), shop.bench.pieces
    watches = {}
    for unit in units:
        shop.check()
        head = heads[unit.name]
        if (channels := output_channels(head)) is None or 1 not in unit.weights:
            continue
        summed = name_of((foldable_norm(head) or head).outputs[0])
        product = replace(unit, tensor=summed, outputs=[])
        part = pieces.extract([product], [summed])
        piece = pieces.quantize(part, [product], bare, shop.simulator.weights)
        tensors = [summed, *(name for name in piece.segment.inputs if name not in piece.weights)]
        watches[unit.name] = Watch(tensors, channels[0], partial(_errors, piece, tensors), np.add)
    data = shop.calib.subset(spread(len(shop.calib), _MOST_BATCHES))
    sums = watch_channels(shop, list(watches.values()), data, "Measuring biases")
    formats, found = {unit.name: unit.formats for unit in units}, {}
    for name, own in zip(watches, sums, strict=True):
        if own is not None and own[0]:
            count, squared, means = own[0], own[1], own[2:] / own[0]
            if count * (means @ means) >= least.get(name, 0) * squared:
                shift = [float(f"{mean:.{_DIGITS}g}") for mean in means]
                found[name] = BiasCorrection(*formats[name], shift)
    return found


def _errors(
    piece: Piece,
    names: Sequence[str],
    values: Sequence[Array],
    by_channel: Callable[[Array], Array],
) -> Array:
    """The values in a channel, the squared error, and then each channel's summed error."""
    given: Mapping[str, Array] = dict(zip(names, values, strict=True))
    with np.errstate(invalid="ignore", over="ignore"):
        rows = by_channel(values[0] - piece.run(given)[names[0]])
        squared = np.square(rows, dtype=np.float64).sum()
        return np.append([len(rows), squared], rows.sum(axis=0, dtype=np.float64))


def _apply(name: str, correction: BiasCorrection, recipe: Recipe) -> Recipe:
    return replace(recipe, bias_corrections=recipe.bias_corrections | {name: correction})
