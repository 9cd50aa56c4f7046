"""`bench`: how fast do models really run, and what stays in float?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qanalyze.commands.options import BenchOptions
from qanalyze.context.model import ModelContext, read_model, runnable_file
from qanalyze.data.split import thinned
from qanalyze.errors import ModelError, OptionError, listing
from qanalyze.evaluate.device import device_run
from qanalyze.evaluate.kernels import integer_kernels
from qanalyze.evaluate.latency import TIMED_BATCHES, timed_feeds
from qanalyze.execute.runtime import CPU
from qanalyze.execute.timing import can_be_timed, time_in_turn, timer
from qanalyze.execute.trial import trial_run
from qanalyze.graph.inputs import input_specs
from qanalyze.graph.load import LoadedModel, ModelSource
from qanalyze.matching.interface import share_inputs
from qanalyze.progress import track
from qanalyze.recipes.targets import stored_target
from qanalyze.results.bench import BenchResult, BenchRow


def run(context: ModelContext, options: BenchOptions, others: Sequence[ModelSource]) -> BenchResult:
    """Time the context's model and the `others` on the same inputs."""
    seconds, runtime = options["seconds"], context.runtime
    if not (isinstance(seconds, Real) and 0 < seconds < math.inf):
        raise OptionError(f"--seconds is a number above 0, not {seconds!r}.")
    loaded = [context.loaded, *map(read_model, others)]
    models = [context.loaded.model, *(_adapted(context, other) for other in loaded[1:])]
    names, feeds, timed, reports = _names(loaded), timed_feeds(context.timed_data), [], []
    for name, given, model in track(list(zip(names, loaded, models, strict=True)), "Loading"):
        file = runnable_file(given) if model is given.model else None
        if (problem := trial_run(file or model, runtime, feeds[0])) is not None:
            raise ModelError(f"{name} cannot be timed: {problem}")
        reports.append(integer_kernels(model, runtime, thinned(context.timed_data, TIMED_BATCHES)))
        timed += [timer(model, file, runtime, feeds)] if can_be_timed(runtime) else []
    rows = [
        BenchRow(
            name=name,
            bytes=given.size,
            integer_share=report.integer_share,
            float_nodes=report.float_nodes,
        )
        for name, given, report in zip(names, loaded, reports, strict=True)
    ]
    timings = time_in_turn(timed, seconds * len(timed)) if timed else []
    for at, timing in enumerate(timings):
        times = {"ms": timing.median, "ms_low": timing.low, "ms_high": timing.high}
        figures: dict[str, Any] = {key: 1e3 * figure for key, figure in times.items()}
        speedup = timings[0].median / timing.median
        rows[at] = replace(rows[at], **figures, runs=timing.runs, speedup=speedup)
    notes, device = [], device_run(context)
    if device is not None and not timings:
        fix = f" `pip install {device.install}` brings it." if device.install else ""
        why = (
            "A simulator's time is not the device's"
            if device.runtime
            else "Its runtime is not here"
        )
        notes.append(
            f"Nothing was timed for {device.target}. {why}.{fix} A product counts as integer if "
            "both its operands are quantized."
        )
    if uncounted := list(dict.fromkeys(name for report in reports for name in report.uncounted)):
        notes.append(
            "The shares leave out the work in loops, in attention operators and in Einsum: "
            f"{listing(uncounted, 3)}."
        )
    if runtime.provider != CPU:
        notes.append("The shares and the float nodes are those of onnxruntime's CPU kernels.")
    shapes = {name: list(x.shape) for name, x in feeds[0].items() if hasattr(x, "shape")}
    files = [file for given in loaded[1:] for file in given.files]
    settings = {"target": stored_target(context.target), "timed_in": device and device.runtime}
    common = context.result_fields(
        notes, files, others=names[1:], seconds=seconds, inputs=shapes, **settings
    )
    return BenchResult(**common, models=rows)


def _adapted(context: ModelContext, other: LoadedModel) -> ir.Model:
    """The other model, or a copy that takes the first one's feeds. It may fix their shapes."""
    copy, labels = other.model.clone(), (context.loaded.name, other.name)
    narrowed = share_inputs(context.loaded.model, copy, {}, labels)
    before = input_specs(context.loaded.model)
    context.inputs = [
        now if new.shape == old.shape else new
        for old, now, new in zip(before, context.inputs, narrowed, strict=True)
    ]
    return other.model if len(copy.graph) == len(other.model.graph) else copy


def _names(loaded: Sequence[LoadedModel]) -> list[str]:
    """Files of one name are told apart by their folders, or else by their places."""

    def longer(model: LoadedModel) -> str:
        return str(Path(*model.files[0].absolute().parts[-2:])) if model.files else model.name

    for names in ([model.name for model in loaded], list(map(longer, loaded))):
        if len(set(names)) == len(names):
            return names
    return [f"{model.name} ({place})" for place, model in enumerate(loaded, 1)]
