"""The `inspect` function."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Unpack

from qanalyze.analysis import stats
from qanalyze.analysis.choices import (
    QUANT_KEYS,
    QuantOptions,
    choose_recipe,
    open_subject,
    quant_settings,
)
from qanalyze.analysis.compare.candidate import describe
from qanalyze.analysis.compare.pairing import pair
from qanalyze.analysis.inspect.result import InspectResult
from qanalyze.analysis.inspect.watch import Watched
from qanalyze.analysis.measure.candidate import Candidate, RowSpec
from qanalyze.analysis.measure.survey import float_units, without_rows
from qanalyze.analysis.simulate import Simulator
from qanalyze.analysis.subject import Subject
from qanalyze.data import DataSource
from qanalyze.errors import OptionError, UnknownNameError, listing, suggest
from qanalyze.execute.collect import collect
from qanalyze.execute.walk import REFERENCE, Key, Path
from qanalyze.graph.load import ModelSource
from qanalyze.graph.masks import may_hold_sentinels
from qanalyze.graph.traverse import name_of, reads, writes
from qanalyze.graph.weights import SENTINEL
from qanalyze.progress import track
from qanalyze.rewrite.fusion import Unit

_CANDIDATE = "candidate"
_MOST_BYTES = 1 << 30


def inspect(
    model: ModelSource,
    data: DataSource,
    node: str,
    *,
    other: ModelSource | None = None,
    **options: Unpack[QuantOptions],
) -> InspectResult:
    """Fetch one node's float and quantized tensors: its output, and the inputs that it reads.

    `node` names a row of `stats`, a node fused into one, or its tensor. The model is quantized by
    the keywords of `stats`, unless `other` is a quantized model, as in `compare`.
    """
    given: Mapping[str, Any] = options
    if other is not None and (keys := [key for key in QUANT_KEYS if given.get(key) is not None]):
        raise OptionError(f"`other` is quantized already, so {listing(keys)} cannot apply to it.")
    subject = open_subject(model, data, options)
    unit = _find(subject, node)
    files: tuple[Any, ...] = ()
    if other is None:
        recipe = choose_recipe(subject, options)
        candidate = stats.describe(subject, Simulator(subject, recipe).simulate(recipe))
        settings = quant_settings(recipe, options)
    else:
        pairing = pair(subject, other, {})
        candidate = describe(subject, pairing, subject.outputs()).candidate
        settings, files = {"other": pairing.loaded.name}, pairing.loaded.files
    spec = _row_of(candidate, unit, node)
    watched, notes = _choose_tensors(subject, candidate, spec)
    samples = _fetch(subject, candidate, watched)
    if samples < subject.data.samples:
        notes.append(f"The arrays reached 1 GiB, so only the first {samples:,} samples were run.")
    rows = [own.row() for own in watched]
    common = subject.common([*candidate.notes, *notes], **settings, node=node)
    common["_inputs"] += files
    return InspectResult(
        **common,
        name=unit.name,
        op=unit.head.op_type,
        fused=[name_of(member) for member in unit.nodes[1:]],
        tensor=spec.tensor,
        samples=samples,
        qsnr=rows[-1].qsnr,
        tensors=rows,
        _arrays={row.name: own.arrays() for row, own in zip(rows, watched, strict=True)},
    )


def _find(subject: Subject, name: str) -> Unit:
    units = float_units(subject.reference)
    known = {name_of(value): u for u in units for member in u.nodes for value in writes(member)}
    nodes = {name_of(member): unit for unit in units for member in unit.nodes}
    known |= nodes
    if isinstance(name, str) and name in known:
        return known[name]
    for left in (*subject.unreached(), *without_rows(subject.reference)):
        if left.name == name:
            raise UnknownNameError(f"{name!r} has no tensor to inspect: {left.reason}.")
    raise UnknownNameError(f"there is no node {name!r}. {suggest(str(name), nodes)}")


def _row_of(candidate: Candidate, unit: Unit, name: str) -> RowSpec:
    """The output so named, or else the first. Another tool may have fused the nodes otherwise."""
    own = [row for row in candidate.rows if name in map(name_of, row.unit.nodes)]
    own += [row for row in candidate.rows if row.unit.name == unit.name]
    own += [row for row in candidate.rows if unit.head in row.unit.nodes]
    for row in [*(row for row in candidate.rows if row.tensor == name), *own]:
        return row
    why = next((left.reason for left in candidate.skipped if left.name == unit.name), "unmatched")
    raise UnknownNameError(f"nothing in the quantized model stands for {name!r}: {why}.")


def _choose_tensors(
    subject: Subject, candidate: Candidate, spec: RowSpec
) -> tuple[dict[Watched, Key], list[str]]:
    """The node's inputs and its output, each with the value that stands for it; and any notes."""
    reference = subject.reference
    keys = {given.name: (REFERENCE, given.name) for given in subject.inputs}
    keys |= {row.tensor: (_CANDIDATE, row.value) for row in candidate.rows}
    grids = {own.tensor: own.grid for own in (candidate.quantizers[i] for i in spec.quantizers)}
    masks = may_hold_sentinels(reference.model.graph)
    varying = {name_of(value) for node in reference.nodes for value in writes(node)} | set(keys)
    read = map(name_of, reads(spec.unit.head))
    inputs = [name for name in read if name in varying and reference.is_float(name)]
    sides = dict.fromkeys(inputs, "input") | {spec.tensor: "output"}
    watched = {}
    for name in (name for name in sides if name in keys):
        grid = grids.get(name, spec.grid if name == spec.tensor else None)
        floor = SENTINEL if name in masks else -math.inf
        watched[Watched(reference.values[name], sides[name], grid, floor)] = keys[name]
    absent = [name for name in sides if name not in keys]
    return watched, [f"The quantized model has nothing for {listing(absent)}."] * bool(absent)


def _fetch(subject: Subject, candidate: Candidate, watched: Mapping[Watched, Key]) -> int:
    """Run the data, or as much as memory allows, and give the number of samples."""
    floats = {own: (REFERENCE, name_of(own.value)) for own in watched}
    keys = list(dict.fromkeys([*floats.values(), *watched.values()]))
    paths = {_CANDIDATE: Path(candidate.model, whole=candidate.run_whole)}
    batches = track(subject.data, "Fetching")
    samples = 0
    for values, frame in collect(subject.reference, keys, batches, paths, subject.mask):
        for own, key in watched.items():
            x = values[floats[own]]
            own.add(x, values[key], frame.region(name_of(own.value), x.shape))
        samples += frame.batch.size
        if sum(own.size for own in watched) >= _MOST_BYTES:
            break
    return samples
