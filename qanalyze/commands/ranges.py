"""`ranges`: how are the weights and activations distributed?"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.calibration.calibration import Calibration
from qanalyze.calibration.distribution import Distribution, DistributionSums
from qanalyze.commands.common.recipe import choose_recipe, quant_settings
from qanalyze.commands.options import RangesOptions
from qanalyze.context.model import ModelContext
from qanalyze.execute.program import Reference
from qanalyze.graph.masks import find_sentinels, mask_tensors
from qanalyze.graph.names import as_list, select_tensors
from qanalyze.graph.traverse import all_nodes, name_of, written
from qanalyze.graph.weight_layout import weight_axes
from qanalyze.graph.weights import float_constant, is_mask
from qanalyze.metrics.figures import Array
from qanalyze.metrics.histogram import Histogram
from qanalyze.metrics.moments import count_outside
from qanalyze.metrics.region import whole
from qanalyze.metrics.sentinels import NO_SENTINELS, Sentinels
from qanalyze.progress import track
from qanalyze.quant.calibrators import choose_range
from qanalyze.quant.placement import Placement
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.formats import FLOAT
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.base import Skipped
from qanalyze.results.ranges import RangeRow, RangesResult, TensorRole


def run(context: ModelContext, options: RangesOptions) -> RangesResult:
    """One pass over the data, and one over the weights."""
    include, recipe = options["include"], choose_recipe(context, options)
    reference, graph = context.reference, context.flat.graph
    read = (value for node in all_nodes(graph) for value in node.inputs if value is not None)
    stored = [value for value in (*read, *graph.outputs) if value.is_initializer()]
    names = select_tensors(include, [*graph.inputs, *written(graph), *stored])
    measured = [name for name in names if name in reference.varying and reference.is_float(name)]
    masks = find_sentinels(graph)
    statistics = [Distribution(n, DistributionSums(masks.get(n, NO_SENTINELS))) for n in measured]
    sums = Calibration(reference, context.data, context.padding).gather(
        statistics, "Measuring ranges"
    )
    activations = [
        _row(reference.values[s.tensor], sums[s], recipe, weight=False) for s in statistics
    ]
    weights = []
    for name in track(
        [name for name in names if name not in reference.varying], "Measuring weights"
    ):
        array = reference.constants.get(name, float_constant(reference.values[name]))
        if isinstance(array, np.ndarray) and array.dtype.kind == "f":
            weights.append(_weight_row(reference.values[name], array, recipe))
    rowed = {row.name for row in (*activations, *weights)}
    skipped = [_skipped(reference, name) for name in names if name not in rowed]
    quantized, settings = _quantized_tensors(reference, recipe), quant_settings(recipe, options)
    return RangesResult(
        samples=context.data.samples,
        activations=[replace(row, quantized=row.name in quantized) for row in activations],
        weights=[replace(row, quantized=row.name in quantized) for row in weights],
        skipped=skipped if include else [*skipped, *context.unreached()],
        **context.result_fields(
            **{key: settings[key] for key in ("scheme", "calibrator", "percentile")},
            include=as_list(include),
        ),
    )


def _skipped(reference: Reference, name: str) -> Skipped:
    typed = name in reference.types or reference.values[name].is_initializer()
    return Skipped(name=name, reason="not a float tensor" if typed else "a step towards a constant")


def _quantized_tensors(reference: Reference, recipe: Recipe) -> set[str]:
    """The activations and weights that the recipe quantizes."""
    masks = sorted(mask_tensors(reference.model.graph))
    plan = Placement(reference).plan(replace(recipe, masks=masks))
    nodes = {name_of(node): node for node in reference.nodes}
    weights = (nodes[unit.name].inputs[index] for unit in plan.units for index in unit.weights)
    return {*(quantizer.tensor for quantizer in plan.quantizers), *map(name_of, weights)}


def _weight_row(value: ir.Value, array: Array, recipe: Recipe) -> RangeRow:
    axes = (weight_axes(node, index, array.ndim)[0] for node, index in value.uses() if index < 2)
    axis = next((axis for axis in axes if axis is not None), None) if array.ndim > 1 else None
    sums = DistributionSums(
        Sentinels() if is_mask(array) else NO_SENTINELS, shape=list(array.shape)
    )
    sums.add(array, whole(array.shape, axis))
    return _row(value, sums, recipe, weight=True)


def _row(value: ir.Value, sums: DistributionSums, recipe: Recipe, *, weight: bool) -> RangeRow:
    node = next(iter(value.consumers()), None) if weight else value.producer()
    role: TensorRole = "weight" if weight else "input" if node is None else "activation"
    figures, moments = sums.figures(), sums.moments
    if moments.count and not moments.sentinels:
        figures |= _quantizer(sums.histogram, recipe, weight=weight)
    return RangeRow(
        name=name_of(value),
        role=role,
        node=None if node is None else node.name,
        op=None if node is None else node.op_type,
        shape=sums.shape,
        elements=moments.count,
        nonfinite=moments.nonfinite,
        sentinels=moments.sentinels,
        masked=moments.masked,
        **figures,
    )


def _quantizer(histogram: Histogram, recipe: Recipe, *, weight: bool) -> dict[str, Any]:
    format = recipe.default.weights if weight else recipe.default.activations
    if format == FLOAT:
        return {}
    calibrator = recipe.calibrator if format.needs_range and not weight else "minmax"
    qparams = QuantParams.fit(
        format, *choose_range(histogram, format, calibrator, recipe.percentile)
    )
    low, high = qparams.bounds
    half = float(qparams.scale) / 2 if format.type == "int" else 1e-6 * high
    outside = count_outside(histogram, low - half, high + half)
    return {"quant_min": low, "quant_max": high, "clipped": outside / histogram.total}
