"""`dump`: save the tensors of a float or a quantized run."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.commands.common.quantizing import repaired_recipe
from qanalyze.commands.common.recipe import quant_settings
from qanalyze.commands.options import DumpOptions, quant_keys_in
from qanalyze.context.model import ModelContext
from qanalyze.data.writing import ArchiveWriter
from qanalyze.errors import ModelError, OptionError, listing
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Callback
from qanalyze.execute.paired import PairedExecutor
from qanalyze.execute.program import Reference
from qanalyze.execute.resuming import compute
from qanalyze.files import PathLike, check_output, staging
from qanalyze.graph.names import as_list, select_tensors
from qanalyze.graph.traverse import name_of, values_by_name, written
from qanalyze.graph.weights import constant
from qanalyze.progress import track
from qanalyze.quant.simulate import Simulation
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.base import Skipped
from qanalyze.results.dump import DumpResult
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.fusion import foldable_norm

_NO_ARRAY = "not a tensor of a type that numpy can hold"


def run(context: ModelContext, options: DumpOptions, out: PathLike | None) -> DumpResult:
    """Write the tensors, and list them.

    `--samples` saves the first samples, which are easy to feed to a device. A quantized run still
    calibrates on the drawn ones, so that it is the model that `quantize` writes.
    """
    calibrating, context = context, context.with_first_samples()
    if out is None or Path(out).suffix.lower() != ".npz":
        raise OptionError(f"dump writes a .npz file, but got {out!r}. Give a name like run.npz.")
    check_output(out)
    include, quantized = options["include"], bool(quant_keys_in(options))
    if quantized:
        context.require_float()
    read = context.loaded.files, context.data.files, context.calib.files, context.named_files
    check_output(out, [file for files in read for file in files])
    names = _chosen(context, include)
    reference, notes = context.reference, list[str]()
    settings: dict[str, Any] = dict.fromkeys(quant_settings(Recipe(), {}))
    if quantized:
        simulation = repaired_recipe(calibrating, options).simulate(calibrating)
        reference, notes = _quantized_run(context, simulation, names)
        settings = quant_settings(simulation.recipe, options)
    writer = ArchiveWriter(out)
    skipped = _save(context, reference, names, writer)
    if len(skipped) == len(names):
        raise ModelError(f"nothing can be saved: {skipped[0].name!r} is {skipped[0].reason}.")
    with staging() as stage:
        members = writer.finish(names)
        size = stage.files[Path(out)].stat().st_size
    if apart := [member.name for member in members if member.joined == "apart"]:
        notes.append(
            "Where a shape changes between batches, each batch has its own array, named after "
            f"its first sample: {listing(apart, 2)}."
        )
    return DumpResult(
        path=Path(out).name,
        samples=context.data.samples,
        bytes=size,
        tensors=members,
        skipped=[*skipped, *([] if include else context.unreached())],
        **context.result_fields(notes, **settings, include=as_list(include)),
    )


def _chosen(context: ModelContext, include: str | Sequence[str] | None) -> list[str]:
    graph = context.flat.graph
    if not include:
        return select_tensors(
            None, [*graph.inputs, *written(context.reference.nodes), *graph.outputs]
        )
    return select_tensors(include, [*graph.inputs, *written(graph), *graph.initializers.values()])


def _quantized_run(
    context: ModelContext, simulation: Simulation, names: Sequence[str]
) -> tuple[Reference, list[str]]:
    notes = list(simulation.notes)
    weighted = {unit.name for unit in simulation.plan.units if unit.weights}
    folded = (n for n in context.flat.graph if n.name in weighted and foldable_norm(n) is not None)
    changed = {name_of(value) for node in folded for value in node.inputs[1:]}
    if held := [name for name in names if name in changed]:
        notes.append(
            f"BatchNormalization is folded into {listing(held, 3)}, unlike in a float run."
        )
    before, after = (values_by_name(model.graph) for model in (context.flat, simulation.flat))
    stored = (name for name in names if name in before and name in after)
    if held := [n for n in stored if before[n].const_value is not after[n].const_value]:
        notes.append(f"A repair has rescaled the channels of {listing(held, 3)}.")
    taken = context.branches if context.has_data else simulation.branches
    model = inline_branches(simulation.with_float_names(names), taken)
    return Reference(model, context.runtime), notes


def _save(
    context: ModelContext, reference: Reference, names: Sequence[str], writer: ArchiveWriter
) -> list[Skipped]:
    varying, saved = reference.varying, set()

    def save(name: str, values: Any, frame: Frame | None = None) -> None:
        if isinstance(values, np.ndarray):
            writer.add(name, values, *((frame.batch.first, frame.batch.size) if frame else ()))
            saved.add(name)

    for name in (name for name in names if name in reference.values and name not in varying):
        value = reference.values[name]
        array = constant(value)
        save(name, compute(reference.model, value, reference.runtime) if array is None else array)
    computed = [name for name in names if name in varying and name in reference.stage]
    observers = [Callback((REFERENCE, name), partial(save, name)) for name in computed]
    PairedExecutor(reference, observers).run(track(context.data, "Saving tensors"))
    gone = "fused away in the quantized model"
    return [
        Skipped(name=name, reason=_NO_ARRAY if name in reference.values else gone)
        for name in names
        if name not in saved
    ]
