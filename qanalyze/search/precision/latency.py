"""The measured time of single nodes in each of their formats."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.errors import DataError, ModelError
from qanalyze.execute.observer import REFERENCE, Key
from qanalyze.execute.paired import collect
from qanalyze.execute.timing import TimedModel, time_in_turn
from qanalyze.graph.traverse import name_of, reads
from qanalyze.graph.weights import constant
from qanalyze.progress import track
from qanalyze.quant.ort_workarounds import sum_biases
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.rewrite import quantize_model
from qanalyze.recipes.recipe import Recipe
from qanalyze.search.precision.context import TuningContext
from qanalyze.search.precision.levels import START, Level

_SECONDS, _MOST_ROUNDS = 0.02, 4
_RARELY = 0.01


def node_times(
    tuning: TuningContext,
    recipe: Recipe,
    wanted: Sequence[tuple[NodeQuantConfig, Sequence[Level]]],
) -> dict[tuple[str, Level], float]:
    """The seconds of each node alone, with its quantizers, as the runtime fuses it.

    Nodes of one kind and size are timed once. A level that does not run takes for ever.
    """
    values, recipe = (
        _inputs(tuning, [unit for unit, _ in wanted]),
        replace(recipe, weight_scales={}),
    )
    known: dict[Any, list[float]] = {}
    times: dict[tuple[str, Level], float] = {}
    for unit, levels in track(wanted, "Timing each node"):
        tuning.check()
        nodes, levels = tuning.units[unit.name].nodes, [START, *levels]
        read = (values.get(name_of(v), constant(v)) for node in nodes for v in reads(node))
        kind = (
            [(n.op_type, n.attributes) for n in nodes],
            [getattr(x, "shape", None) for x in read],
            unit.formats,
        )
        if (key := repr((kind, levels))) not in known:
            known[key] = _time(tuning, recipe, [level.of(unit) for level in levels], values)
        is_inner = unit.name in tuning.simulator.placement.holder
        runs = (
            tuning.costs.runs[unit.name] * tuning.data.samples / len(tuning.data) if is_inner else 1
        )
        times |= {
            (unit.name, level): took * max(runs, _RARELY)
            for level, took in zip(levels, known[key], strict=True)
        }
    return times


def _inputs(tuning: TuningContext, units: Sequence[NodeQuantConfig]) -> dict[str, Any]:
    """What the nodes read in one batch."""
    reference = tuning.simulator.reference
    read = (name_of(v) for unit in units for n in tuning.units[unit.name].nodes for v in reads(n))
    computed = tuning.simulator.placement.varying - (reference.varying - reference.stage.keys())
    keys = [(REFERENCE, name) for name in dict.fromkeys(read) if name in computed]
    values: dict[Key, Any] = {}
    for found, _ in collect(reference, keys, tuning.calib):
        values = found | values
        if len(values) == len(keys):  # a branch may take many batches to be reached
            break
    return {**reference.constants, **{name: np.array(x) for (_, name), x in values.items()}}


def _time(
    tuning: TuningContext,
    recipe: Recipe,
    forms: Sequence[NodeQuantConfig],
    values: Mapping[str, Any],
) -> list[float]:
    timed = {}
    for at, unit in enumerate(forms):
        part = tuning.runner.sessions.extract(unit.name, [unit])
        model = quantize_model(part, QuantPlan([unit], []), recipe).model
        sum_biases(model, [unit.name] if unit.op == "MatMul" and unit.inputs else [])
        feed = {name: values[name] for name in map(name_of, model.graph.inputs)}
        for value in model.graph.inputs:
            array = feed[name_of(value)]
            value.dtype, value.shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        try:
            timed[at] = TimedModel(model, tuning.context.runtime, [feed])
            timed[at]()
        except (DataError, ModelError):
            timed.pop(at, None)
    timings = time_in_turn(list(timed.values()), _SECONDS, _MOST_ROUNDS) if timed else []
    found = {at: timing.low for at, timing in zip(timed, timings, strict=True)}
    return [found.get(at, np.inf) for at in range(len(forms))]
