"""The other model's placement and scales, as a recipe for the float model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qanalyze.analysis.compare.formats import activation_grid
from qanalyze.analysis.compare.placement import Placed
from qanalyze.analysis.compare.rows import Row
from qanalyze.analysis.compare.weights import Stored, Weights
from qanalyze.analysis.subject import Subject
from qanalyze.errors import OptionError
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import constant
from qanalyze.quant.formats import FLOAT, Format
from qanalyze.quant.grid import Grid
from qanalyze.quant.recipe import Override, Range, Recipe, WeightScales, fingerprint
from qanalyze.quant.weights import weight_use
from qanalyze.rewrite.fusion import Unit, find_units, foldable_norm
from qanalyze.rewrite.matching import stored
from qanalyze.rewrite.matching.steps import Tensor
from qanalyze.rewrite.matching.view import View

_MOST_SCALES = 1 << 21
"""In all. Weights past this get min-max scales, or the recipe would outgrow the model."""


class RecipeWriter:
    """Builds the recipe one unit at a time, and counts what a recipe cannot say."""

    def __init__(
        self, subject: Subject, view: View, placed: Mapping[Row, Placed], weights: Weights
    ) -> None:
        self._subject, self._view = subject, view
        self._steps = {step.node: step for step in view.steps}
        self._stored = {(s.step.node, s.index): s for kept in weights.stored.values() for s in kept}
        self._row_of = {node: row for row in placed for node in row.unit.nodes}
        self._placed = placed
        self._outputs = {row.tensor: own.output for row, own in placed.items() if own.roundings}
        self._ranges: dict[str, Range] = {}
        self._scales: dict[str, WeightScales] = {}
        self._room = _MOST_SCALES
        self._inexact: dict[str, None] = {}
        grids = (activation_grid(r.coding) for own in placed.values() for r in own.roundings)
        self._symmetric = all(grid.format.symmetric for grid in grids if grid)

    def write(self) -> tuple[Recipe, list[str]]:
        """The recipe, and the nodes for which it is only close to the other model."""
        units = find_units(self._subject.reference.nodes)
        overrides = {unit.name: own for unit in units if (own := self._override(unit))}
        for row, placed in self._placed.items():
            if any(r.own is None or not self._is_kept(row, r.own) for r in placed.roundings):
                self._inexact[row.unit.name] = None
        recipe = Recipe(
            model=fingerprint(self._subject.loaded.model),
            ops=[],
            node_overrides=overrides,
            ranges=self._ranges,
            weight_scales=self._scales,
            masks=[],
            branches=self._subject.branches,
        )
        return recipe, list(self._inexact)

    def _is_kept(self, row: Row, tensor: Tensor) -> bool:
        """Whether a quantizer is not between the nodes of a row, where qanalyze puts none."""
        return tensor is row.pair.own or tensor.step not in row.steps

    def _override(self, unit: Unit) -> Override | None:
        row, step = self._row_of.get(unit.head), self._steps.get(unit.head)
        if row is None or step is None:
            return None
        roundings = self._placed[row].roundings
        grids: dict[int, Grid | None] = {}
        for index, operand in enumerate(step.inputs[: len(unit.head.inputs)]):
            tensor = (
                operand.tensor
                if operand and self._is_kept(row, operand.tensor or row.pair.own)
                else None
            )
            if coding := next((r.coding for r in roundings if tensor and r.own is tensor), None):
                grids[index] = activation_grid(coding)
        outputs = {name_of(value): self._outputs.get(name_of(value)) for value in unit.outputs}
        taps = {name_of(unit.head.inputs[index]): grid for index, grid in grids.items()}
        taps |= {name: activation_grid(coding) for name, coding in outputs.items() if coding}
        constants = [self._stored.get((unit.head, index)) for index in range(len(step.inputs))]
        kept = [own for own in constants if own is not None]
        activations = self._activations(unit, taps)
        weights = self._weights(unit, kept)
        if activations == weights == FLOAT:
            return None
        positions = sorted([*grids, *(own.index for own in kept)])
        return Override(None, weights, activations, positions, any(outputs.values()))

    def _activations(self, unit: Unit, taps: Mapping[str, Grid | None]) -> Format:
        """The one format of a unit's activations. Their ranges are recorded on the way."""
        formats = []
        for name, grid in taps.items():
            if grid is None:
                self._inexact[unit.name] = None
                continue
            format = grid.format
            if format.is_static_int:
                format = replace(format, symmetric=self._symmetric, pow2=False)
            if format.needs_range:
                low, high = grid.bounds
                own = Range(-high if format.symmetric else low, high)
                if self._ranges.setdefault(name, own) != own:
                    self._inexact[unit.name] = None
            formats.append(format)
        if len(set(formats)) > 1:
            self._inexact[unit.name] = None
        return max(formats, key=lambda format: format.bits, default=FLOAT)

    def _weights(self, unit: Unit, kept: Sequence[Stored]) -> Format:
        if not kept:
            return FLOAT
        first = kept[0]
        grid = self._folded(unit, first)
        format = replace(grid.format if grid else first.format or FLOAT, pow2=False)
        if format.is_static_int and grid is not None and grid.scale.size <= self._room:
            scale, zero_point = (part.ravel().tolist() for part in (grid.scale, grid.zero_point))
            try:
                self._scales[unit.name] = WeightScales(format.bits, scale, zero_point)
                self._room -= len(scale)
            except OptionError:  # a scale of zero, as for a channel that BatchNormalization mutes
                self._inexact[unit.name] = None
        elif format.is_static_int or format == FLOAT:
            self._inexact[unit.name] = None
        return format

    def _folded(self, unit: Unit, kept: Stored) -> Grid | None:
        """The grid for the weight as qanalyze quantizes it: with BatchNormalization folded in."""
        grid, array = kept.grid, constant(unit.head.inputs[kept.index])
        if grid is None or kept.gain is None or array is None:
            return None
        norm = foldable_norm(unit.head)
        gain = stored.gain(self._view, self._steps[norm]) if norm else None
        factor = np.asarray((1.0 if gain is None else gain) / kept.gain)
        if grid.format.is_static_int and not np.allclose(factor, 1):
            use = weight_use(unit.head, kept.index, array.shape, Format(per="channel"))
            if use.axis is None or grid.format.per == "block" or grid.axis not in (None, use.axis):
                return None
            if factor.size not in (1, count := array.shape[use.axis]):
                return None
            parts = (grid.scale * factor, grid.zero_point)
            scale, zero_point = (np.broadcast_to(part, count) for part in parts)
            grid = Grid(replace(grid.format, per="channel"), scale, zero_point, use.axis)
        use = weight_use(unit.head, kept.index, array.shape, grid.format)
        return grid if use.axis == grid.axis else None
