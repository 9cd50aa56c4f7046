"""`inspect`: one node's tensors, for a closer look."""

from collections.abc import Mapping
from typing import Any

from qanalyze.commands.common.quantizing import repaired_recipe
from qanalyze.commands.common.recipe import quant_settings, refuse_quant_options
from qanalyze.commands.options import QuantOptions
from qanalyze.context.model import ModelContext
from qanalyze.errors import UnknownNameError, listing, suggest
from qanalyze.evaluate.nodes.rows import without_rows
from qanalyze.evaluate.recorder import TensorRecorder
from qanalyze.execute.observer import REFERENCE, Key, PairedGraph
from qanalyze.execute.paired import collect
from qanalyze.graph.load import ModelSource
from qanalyze.graph.masks import find_sentinels
from qanalyze.graph.traverse import name_of, reads, written
from qanalyze.matching.candidate import Candidate, RowSpec
from qanalyze.matching.external.candidate import match_candidate
from qanalyze.matching.external.cuts import with_read_ranges
from qanalyze.matching.external.pairing import pair_models
from qanalyze.matching.simulated import simulated_candidate
from qanalyze.metrics.sentinels import NO_SENTINELS
from qanalyze.progress import track
from qanalyze.results.inspect import InspectResult
from qanalyze.rewrite.fusion import Unit, float_units

_CANDIDATE = "candidate"
_MOST_BYTES = 1 << 30


def run(
    context: ModelContext, options: QuantOptions, node: str, other: ModelSource | None
) -> InspectResult:
    """The tensors around one node, in the model that the options quantize or in `other`."""
    files: tuple[Any, ...] = ()
    if other is None:
        context.require_float()
        unit = _find(context, node)
        simulation = repaired_recipe(context, options).simulate(context)
        candidate = simulated_candidate(context, simulation)
        settings = quant_settings(simulation.recipe, options)
    else:
        refuse_quant_options(options)
        pairing = pair_models(context, other, {})
        unit = _find(context, node)
        matched = match_candidate(context, pairing, context.outputs()).candidate
        candidate = with_read_ranges(context.reference, matched)
        settings, files = {"other": pairing.loaded.name}, pairing.loaded.files
    spec = _row_of(candidate, unit, node)
    recorders, notes = _choose_tensors(context, candidate, spec)
    samples = _fetch(context, candidate, recorders)
    if samples < context.data.samples:
        notes.append(f"The arrays reached 1 GiB, so only the first {samples:,} samples were run.")
    cut = [row.tensor for row in candidate.rows if row.read is not None]
    if shown := [name for name in (name_of(each.value) for each in recorders) if name in cut]:
        notes.append(
            f"The range of {listing(shown)} is cut where its readers stop telling values apart. "
            "These figures count the values beyond as error, and those of `stats` do not."
        )
    rows = [recorder.row() for recorder in recorders]
    return InspectResult(
        **context.result_fields([*candidate.notes, *notes], files, **settings, node=node),
        name=unit.name,
        op=unit.head.op_type,
        fused=[name_of(member) for member in unit.nodes[1:]],
        tensor=spec.tensor,
        samples=samples,
        qsnr=rows[-1].qsnr,
        tensors=rows,
        _arrays={
            row.name: recorder.arrays() for row, recorder in zip(rows, recorders, strict=True)
        },
    )


def _find(context: ModelContext, name: str) -> Unit:
    units = float_units(context.reference)
    known = {name_of(value): unit for unit in units for value in written(unit.nodes)}
    nodes = {name_of(member): unit for unit in units for member in unit.nodes}
    known |= nodes
    if isinstance(name, str) and name in known:
        return known[name]
    for left in (*context.unreached(), *without_rows(context.reference)):
        if left.name == name:
            raise UnknownNameError(f"{name!r} has no tensor to inspect: {left.reason}.")
    raise UnknownNameError(f"there is no node {name!r}. {suggest(str(name), nodes)}")


def _row_of(candidate: Candidate, unit: Unit, name: str) -> RowSpec:
    """The output so named, or else the first. Another tool may have fused the nodes otherwise."""
    rows = [row for row in candidate.rows if name in map(name_of, row.unit.nodes)]
    rows += [row for row in candidate.rows if row.unit.name == unit.name]
    rows += [row for row in candidate.rows if unit.head in row.unit.nodes]
    for row in [*(row for row in candidate.rows if row.tensor == name), *rows]:
        return row
    why = next((left.reason for left in candidate.skipped if left.name == unit.name), "unmatched")
    raise UnknownNameError(f"nothing in the quantized model stands for {name!r}: {why}.")


def _choose_tensors(
    context: ModelContext, candidate: Candidate, spec: RowSpec
) -> tuple[dict[TensorRecorder, Key], list[str]]:
    """The node's inputs and its output, each with the value that stands for it; and any notes."""
    reference = context.reference
    keys = {given.name: (REFERENCE, given.name) for given in context.inputs}
    keys |= {row.tensor: (_CANDIDATE, row.value) for row in candidate.rows}
    placed = {q.tensor: q for q in (candidate.quantizers[i] for i in spec.quantizers)}
    masks = find_sentinels(reference.model.graph)
    read = map(name_of, reads(spec.unit.head))
    inputs = [name for name in read if name in reference.varying and reference.is_float(name)]
    sides = dict.fromkeys(inputs, "input") | {spec.tensor: "output"}
    recorders = {}
    for name in (name for name in sides if name in keys):
        qparams, divisor = spec.qparams if name == spec.tensor else None, None
        if name in placed:
            qparams, divisor = placed[name].qparams, placed[name].divisor
        value, sentinels = reference.values[name], masks.get(name, NO_SENTINELS)
        recorders[TensorRecorder(value, sides[name], qparams, sentinels, divisor)] = keys[name]
    absent = [name for name in sides if name not in keys]
    return recorders, [f"The quantized model has nothing for {listing(absent)}."] * bool(absent)


def _fetch(
    context: ModelContext, candidate: Candidate, recorders: Mapping[TensorRecorder, Key]
) -> int:
    """Run the data, or as much as memory allows, and give the number of samples."""
    floats = {recorder: (REFERENCE, name_of(recorder.value)) for recorder in recorders}
    keys = list(dict.fromkeys([*floats.values(), *recorders.values()]))
    graphs = {_CANDIDATE: PairedGraph(candidate.model, whole=candidate.run_whole)}
    batches = track(context.data, "Fetching")
    samples = 0
    for values, frame in collect(
        context.reference, keys, batches, graphs, context.padding, ahead=True
    ):
        for recorder, key in recorders.items():
            x = values[floats[recorder]]
            recorder.add(x, values[key], frame.region(name_of(recorder.value), x.shape))
        samples += frame.batch.size
        if sum(recorder.size for recorder in recorders) >= _MOST_BYTES:
            break
    return samples
