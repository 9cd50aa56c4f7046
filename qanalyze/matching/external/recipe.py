"""The other model's placement and scales, as a recipe for the float model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import starmap

import numpy as np

from qanalyze.context.model import ModelContext
from qanalyze.errors import OptionError
from qanalyze.graph.operators import multiplies
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.graph.weights import constant
from qanalyze.matching import stored
from qanalyze.matching.external.attribution import MatchedQuantizers
from qanalyze.matching.external.formats import activation_qparams
from qanalyze.matching.external.rows import MatchedRow
from qanalyze.matching.external.weights import Stored, Weights
from qanalyze.matching.steps import Operation, Tensor
from qanalyze.matching.view import View
from qanalyze.metrics.figures import Array
from qanalyze.quant.adjust import apply_adjustments, folding_path, scalable_layout
from qanalyze.quant.coding import Coding
from qanalyze.quant.qparams import QuantParams
from qanalyze.quant.weights import weight_use
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.recipes.recipe import Adjustment, Override, Range, Recipe, WeightScales
from qanalyze.rewrite.fusion import Unit, find_units, foldable_norm

_SAME_BIAS_DB = 20.0
_MOST_SCALES = 1 << 21
"""The most weight scales in one recipe. Further weights get min-max scales, or the recipe would
outgrow the model."""


class RecipeWriter:
    """Builds the recipe one unit at a time, and notes the nodes that it cannot reproduce."""

    def __init__(
        self,
        context: ModelContext,
        view: View,
        placed: Mapping[MatchedRow, MatchedQuantizers],
        weights: Weights,
    ) -> None:
        self._context, self._view = context, view
        self._steps = {step.node: step for step in view.steps}
        self._stored = {(s.step.node, s.index): s for kept in weights.stored.values() for s in kept}
        self._row_of = {node: row for row in placed for node in row.unit.nodes}
        self._placed = placed
        self._outputs = {
            row.tensor: found.output for row, found in placed.items() if found.roundings
        }
        self._ranges: dict[str, Range] = {}
        self._scales: dict[str, WeightScales] = {}
        self._room = _MOST_SCALES
        shifted = (row for row in weights.rows if (row.bias_qsnr or 0) < _SAME_BIAS_DB)
        self._inexact = {n: None for row in shifted if row.bias_qsnr is not None for n in row.nodes}
        all_qparams = (
            activation_qparams(r.coding) for found in placed.values() for r in found.roundings
        )
        self._symmetric = all(qparams.format.symmetric for qparams in all_qparams if qparams)
        gains = {
            row: found.smoothing for row, found in placed.items() if found.smoothing is not None
        }
        self._adjustments = list(filter(None, starmap(self._adjustment, gains.items())))
        adjusted = apply_adjustments(context.nested, self._adjustments).model
        names = {adjustment.node for adjustment in self._adjustments}
        self._smoothed = {
            name_of(node): name_of(node.inputs[0])
            for node in all_nodes(adjusted.graph)
            if node.name in names
        }
        """For each node that the recipe smooths, the tensor that it then reads."""

    def write(self) -> tuple[Recipe, list[str]]:
        """The recipe, and the nodes for which it is only close to the other model."""
        units = find_units(self._context.reference.nodes)
        overrides = {unit.name: change for unit in units if (change := self._override(unit))}
        for row, placed in self._placed.items():
            if not all(self._is_kept(row, rounding.ref) for rounding in placed.roundings):
                self._inexact[row.unit.name] = None
        recipe = Recipe(
            model=self._context.fingerprint,
            ops=[],
            node_overrides=overrides,
            ranges=self._ranges,
            weight_scales=self._scales,
            masks=[],
            adjustments=self._adjustments,
            branches=self._context.branches,
        )
        return recipe, list(self._inexact)

    def _is_kept(self, row: MatchedRow, tensor: Tensor | None) -> bool:
        """Whether a recipe has a place for a quantizer. Between the nodes of a row it has none."""
        if tensor is None:
            return row.unit.name in self._smoothed
        return tensor is row.pair.ref or tensor.step not in row.steps

    def _override(self, unit: Unit) -> Override | None:
        row, step = self._row_of.get(unit.head), self._steps.get(unit.head)
        if row is None and multiplies(unit.head):
            self._inexact[unit.name] = None
        if row is None or step is None:
            return None
        inputs = dict(self._inputs(row, step))
        outputs = {name_of(value): self._outputs.get(name_of(value)) for value in unit.outputs}
        codings = [*inputs.values(), *outputs.items()]
        all_qparams = {name: activation_qparams(coding) for name, coding in codings if coding}
        constants = [self._stored.get((unit.head, index)) for index in range(len(step.inputs))]
        kept = [entry for entry in constants if entry is not None]
        activations = self._activations(unit, all_qparams)
        weights = self._weights(unit, kept)
        if activations == weights == FLOAT:
            return None
        positions = sorted([*inputs, *(entry.index for entry in kept)])
        return Override(None, weights, activations, positions, any(outputs.values()))

    def _inputs(self, row: MatchedRow, step: Operation) -> Iterator[tuple[int, tuple[str, Coding]]]:
        """Yield each quantized input's position, with the name of its range and its coding."""
        rounded = {rounding.ref: rounding.coding for rounding in self._placed[row].roundings}
        if step.name in self._smoothed:
            if None in rounded:
                yield 0, (self._smoothed[step.name], rounded[None])
            return
        for index, operand in enumerate(step.inputs[: len(step.node.inputs)]):
            tensor = operand.tensor if operand else None
            if tensor is not None and tensor in rounded and self._is_kept(row, tensor):
                yield index, (name_of(step.node.inputs[index]), rounded[tensor])

    def _adjustment(self, row: MatchedRow, gain: Array) -> Adjustment | None:
        """The other model's smoothing of a row's input, if qanalyze can do the same."""
        head = row.unit.head
        size = layout.inputs if (layout := scalable_layout(head)) else 0
        renamed = (name_of(node.outputs[0]) for node in folding_path(head))
        if not size or gain.size not in (1, size) or any(map(self._outputs.get, renamed)):
            return None
        try:
            return Adjustment("smooth", row.unit.name, np.broadcast_to(1 / gain, size).tolist())
        except OptionError:  # a factor that is negative, or absurd
            return None

    def _activations(self, unit: Unit, all_qparams: Mapping[str, QuantParams | None]) -> Format:
        """Choose one format for a unit's activations, and record their ranges."""
        formats = []
        for name, qparams in all_qparams.items():
            if qparams is None or not np.isfinite(qparams.scale):
                self._inexact[unit.name] = None
                continue
            format = qparams.format
            if format.is_static_int:
                format = replace(format, symmetric=self._symmetric, pow2=False)
            if format.needs_range:
                low, high = qparams.bounds
                bounds = Range(-high if format.symmetric else low, high)
                if self._ranges.setdefault(name, bounds) != bounds:
                    self._inexact[unit.name] = None
            formats.append(format)
        if len(set(formats)) > 1:
            self._inexact[unit.name] = None
        return max(formats, key=lambda format: format.bits, default=FLOAT)

    def _weights(self, unit: Unit, kept: Sequence[Stored]) -> Format:
        if not kept:
            return FLOAT
        first = kept[0]
        if not first.is_nearest:
            self._inexact[unit.name] = None
        qparams = self._folded(unit, first)
        format = replace(qparams.format if qparams else first.format or FLOAT, pow2=False)
        if format.is_static_int and qparams is not None and qparams.scale.size <= self._room:
            scale, zero_point = (
                part.ravel().tolist() for part in (qparams.scale, qparams.zero_point)
            )
            try:
                self._scales[unit.name] = WeightScales(format.bits, scale, zero_point)
                self._room -= len(scale)
            except OptionError:  # a scale of zero, as for a channel that BatchNormalization mutes
                self._inexact[unit.name] = None
        elif format.is_static_int or format == FLOAT:
            self._inexact[unit.name] = None
        return format

    def _folded(self, unit: Unit, kept: Stored) -> QuantParams | None:
        """The weight's scales as qanalyze would apply them, with BatchNormalization folded in."""
        qparams, array = kept.qparams, constant(unit.head.inputs[kept.index])
        is_smoothed = self._placed[self._row_of[unit.head]].smoothing is not None
        if qparams is None or array is None or is_smoothed != (unit.name in self._smoothed):
            return None
        norm = foldable_norm(unit.head)
        gain = stored.gain(self._view, self._steps[norm]) if norm else None
        factor = np.asarray((1.0 if gain is None else gain) / kept.gain)
        if qparams.format.is_static_int and not np.allclose(factor, 1):
            use = weight_use(unit.head, kept.index, array.shape, Format(per="channel"))
            if (
                use.axis is None
                or qparams.format.per == "block"
                or qparams.axis not in (None, use.axis)
            ):
                return None
            if factor.size not in (1, count := array.shape[use.axis]):
                return None
            parts = (qparams.scale * factor, qparams.zero_point)
            scale, zero_point = (np.broadcast_to(part, count) for part in parts)
            qparams = QuantParams(
                replace(qparams.format, per="channel"), scale, zero_point, use.axis
            )
        use = weight_use(unit.head, kept.index, array.shape, qparams.format)
        return qparams if use.axis == qparams.axis else None
