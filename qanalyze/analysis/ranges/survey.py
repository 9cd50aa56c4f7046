"""`ranges`: one pass over the data, and one over the weights."""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self, Unpack

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.choices import choose_recipe, quant_settings
from qanalyze.analysis.ranges.result import OUTLIER_SIGMAS, Bins, RangeRow, RangesResult, Role
from qanalyze.analysis.result import Skipped
from qanalyze.analysis.subject import RunOptions, Subject
from qanalyze.analysis.tensors import select_tensors, varying_tensors
from qanalyze.data import DataSource
from qanalyze.execute.frame import Frame
from qanalyze.execute.program import Reference
from qanalyze.execute.walk import REFERENCE, Walk
from qanalyze.graph.load import ModelSource
from qanalyze.graph.masks import mask_tensors, may_hold_sentinels
from qanalyze.graph.names import as_list
from qanalyze.graph.operators import weight_axes
from qanalyze.graph.traverse import all_nodes, name_of, writes
from qanalyze.graph.weights import SENTINEL, float_constant, is_mask
from qanalyze.metrics.figures import Array
from qanalyze.metrics.histogram import Histogram
from qanalyze.metrics.region import Region, whole
from qanalyze.metrics.spread import Spread, coarse_bins, count_outside, integer_bits
from qanalyze.progress import track
from qanalyze.quant.calibrators import choose_range
from qanalyze.quant.formats import FLOAT
from qanalyze.quant.grid import Grid
from qanalyze.quant.placement import Placement
from qanalyze.quant.recipe import Recipe

_BINS = 128


@dataclass(eq=False)
class _Tensor:
    """What all threads share of one tensor. A histogram for each would take too much memory."""

    floor: float
    histogram: Histogram = field(default_factory=Histogram)
    lock: threading.Lock = field(default_factory=threading.Lock)
    shape: tuple[int, ...] | None = None

    def add(self, values: Array, region: Region, spread: Spread) -> None:
        kept = spread.add(values, region, self.floor)
        with self.lock:
            self.shape = values.shape if self.shape is None else self.shape
            self.histogram.add(kept)


class _Survey:
    def __init__(self, names: Sequence[str], masks: Collection[str]) -> None:
        self.taps = [((REFERENCE, name),) for name in names]
        self.tensors = [_Tensor(SENTINEL if name in masks else -math.inf) for name in names]
        self.spreads = [Spread() for _ in names]

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        region = frame.region(self.taps[tap][0][1], values[0].shape)
        self.tensors[tap].add(values[0], region, self.spreads[tap])

    def fork(self) -> Self:
        twin = copy(self)
        twin.spreads = [Spread() for _ in self.spreads]
        return twin

    def merge(self, other: Self) -> None:
        for own, its in zip(self.spreads, other.spreads, strict=True):
            own.merge(its)


def ranges(
    model: ModelSource,
    data: DataSource = None,
    *,
    include: str | Sequence[str] | None = None,
    scheme: str | None = None,
    calibrator: str | None = None,
    percentile: float | None = None,
    **options: Unpack[RunOptions],
) -> RangesResult:
    """Describe the values of each float weight and activation.

    `include` picks tensors by their own names or their nodes'. `scheme`, `calibrator` and
    `percentile` set only the quantizer's range that each row shows.
    """
    subject = Subject(model, data, options)
    choices = {"scheme": scheme, "calibrator": calibrator, "percentile": percentile}
    recipe = choose_recipe(subject, choices)
    reference, graph = subject.reference, subject.flat.graph
    made = [value for node in graph for value in writes(node)]
    read = (value for node in all_nodes(graph) for value in node.inputs if value is not None)
    stored = [value for value in (*read, *graph.outputs) if value.is_initializer()]
    names = select_tensors(include, [*graph.inputs, *made, *stored])
    varying = varying_tensors(reference)
    measured = [name for name in names if name in varying and reference.is_float(name)]
    survey = _Survey(measured, may_hold_sentinels(graph))
    Walk(reference, [survey], mask=subject.mask).run(subject.data, "Measuring ranges")
    activations = [
        _row(reference.values[name], tensor, spread, recipe, weight=False)
        for name, tensor, spread in zip(measured, survey.tensors, survey.spreads, strict=True)
    ]
    weights = []
    for name in track([name for name in names if name not in varying], "Measuring weights"):
        array = reference.constants.get(name, float_constant(reference.values[name]))
        if isinstance(array, np.ndarray) and array.dtype.kind == "f":
            weights.append(_weight_row(reference.values[name], array, recipe))
    rowed = {row.name for row in (*activations, *weights)}
    skipped = [_skipped(reference, name) for name in names if name not in rowed]
    placed, settings = _placed(reference, recipe), quant_settings(recipe, choices)
    return RangesResult(
        samples=subject.data.samples,
        activations=[replace(row, quantized=row.name in placed) for row in activations],
        weights=[replace(row, quantized=row.name in placed) for row in weights],
        skipped=skipped if include else [*skipped, *subject.unreached()],
        **subject.common(**{key: settings[key] for key in choices}, include=as_list(include)),
    )


def _skipped(reference: Reference, name: str) -> Skipped:
    typed = name in reference.types or reference.values[name].is_initializer()
    return Skipped(name=name, reason="not a float tensor" if typed else "a step towards a constant")


def _placed(reference: Reference, recipe: Recipe) -> set[str]:
    """The activations and weights that the recipe quantizes."""
    masks = sorted(mask_tensors(reference.model.graph))
    plan = Placement(reference).plan(replace(recipe, masks=masks))
    nodes = {name_of(node): node for node in reference.nodes}
    weights = (nodes[unit.name].inputs[index] for unit in plan.units for index in unit.weights)
    return {*(tap.tensor for tap in plan.taps), *map(name_of, weights)}


def _weight_row(value: ir.Value, array: Array, recipe: Recipe) -> RangeRow:
    axes = (weight_axes(node, index, array.ndim)[0] for node, index in value.uses() if index < 2)
    axis = next((axis for axis in axes if axis is not None), None) if array.ndim > 1 else None
    tensor, spread = _Tensor(SENTINEL if is_mask(array) else -math.inf), Spread()
    tensor.add(array, whole(array.shape, axis), spread)
    return _row(value, tensor, spread, recipe, weight=True)


def _row(
    value: ir.Value, tensor: _Tensor, spread: Spread, recipe: Recipe, *, weight: bool
) -> RangeRow:
    node = next(iter(value.consumers()), None) if weight else value.producer()
    role: Role = "weight" if weight else "input" if node is None else "activation"
    figures = range_figures(tensor.histogram, spread) if spread.count else {}
    if spread.count and not spread.sentinels:
        figures |= _quantizer(tensor.histogram, recipe, weight=weight)
    return RangeRow(
        name=name_of(value),
        role=role,
        node=None if node is None else node.name,
        op=None if node is None else node.op_type,
        shape=list(tensor.shape or ()),
        elements=spread.count,
        nonfinite=spread.nonfinite,
        sentinels=spread.sentinels,
        masked=spread.masked,
        **figures,
    )


def range_figures(histogram: Histogram, spread: Spread) -> dict[str, Any]:
    """The fields of a `RangeRow` that describe a tensor's finite values."""
    low, high = histogram.min, histogram.max
    mean, std = (low, 0.0) if low == high else (spread.mean, spread.std)
    reach = OUTLIER_SIGMAS * std
    start, width, counts = coarse_bins(histogram, _BINS)
    figures: dict[str, Any] = {
        "min": low,
        "max": high,
        "mean": mean,
        "std": std,
        "zeros": histogram.zeros / spread.count,
        "outliers": count_outside(histogram, mean - reach, mean + reach),
        "max_sigmas": max(high - mean, mean - low) / std if std else 0.0,
        "int_bits": integer_bits(low, high),
        "chan_spread": spread.channel_ratio,
        "histogram": Bins(start=start, width=width, counts=counts, zeros=histogram.zeros),
    }
    if spread.extremes is not None:
        figures["chan_axis"] = spread.axis
        for key, ends in zip(("chan_min", "chan_max"), spread.extremes.tolist(), strict=True):
            figures[key] = [end if math.isfinite(end) else None for end in ends]
    return figures


def _quantizer(histogram: Histogram, recipe: Recipe, *, weight: bool) -> dict[str, Any]:
    format = recipe.default.weights if weight else recipe.default.activations
    if format == FLOAT:
        return {}
    calibrator = recipe.calibrator if format.needs_range and not weight else "minmax"
    grid = Grid.fit(format, *choose_range(histogram, format, calibrator, recipe.percentile))
    low, high = grid.bounds
    half = float(grid.scale) / 2 if format.type == "int" else 1e-6 * high
    outside = count_outside(histogram, low - half, high + half)
    return {"quant_min": low, "quant_max": high, "clipped": outside / histogram.total}
