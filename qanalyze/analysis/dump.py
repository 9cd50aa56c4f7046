"""`dump`: save the tensors of a float or a quantized run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.choices import (
    QUANT_KEYS,
    QuantOptions,
    choose_recipe,
    open_subject,
    quant_settings,
)
from qanalyze.analysis.result import Result, Skipped
from qanalyze.analysis.simulate import Simulator
from qanalyze.analysis.subject import Subject
from qanalyze.analysis.tensors import select_tensors, varying_tensors
from qanalyze.data import DataSource
from qanalyze.data.writing import ArchiveWriter, Member
from qanalyze.errors import ModelError, OptionError, listing
from qanalyze.execute.frame import Frame
from qanalyze.execute.program import Reference
from qanalyze.execute.segment import Segment
from qanalyze.execute.walk import REFERENCE, Walk
from qanalyze.files import PathLike, check_output
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import as_list
from qanalyze.graph.traverse import ancestors, name_of, writes
from qanalyze.graph.weights import constant
from qanalyze.quant.recipe import Recipe
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.fusion import foldable_norm

_NO_ARRAY = "not a tensor of a type that numpy can hold"


@dataclass(frozen=True, kw_only=True, repr=False)
class DumpResult(Result):
    """What was written."""

    kind: str = "dump"
    path: str
    samples: int
    bytes: int
    tensors: list[Member]
    skipped: list[Skipped]

    def _rows(self) -> Sequence[Member]:
        return self.tensors


class _Saver:
    def __init__(self, names: Sequence[str], writer: ArchiveWriter) -> None:
        self.taps = [((REFERENCE, name),) for name in names]
        self._writer = writer
        self.saved: set[str] = set()

    def save(self, name: str, values: Any, first: int | None = None, samples: int = 1) -> None:
        if isinstance(values, np.ndarray):
            self._writer.add(name, values, first, samples)
            self.saved.add(name)

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        self.save(self.taps[tap][0][1], values[0], frame.batch.first, frame.batch.size)

    def fork(self) -> Self:
        return self

    def merge(self, other: Self) -> None:
        """It runs serially, so there is never a twin."""


def dump(
    model: ModelSource,
    data: DataSource = None,
    out: PathLike | None = None,
    *,
    include: str | Sequence[str] | None = None,
    **options: Unpack[QuantOptions],
) -> DumpResult:
    """Write tensors to the .npz file `out`, under the float model's names.

    `include` picks tensors, nodes or weights; the default is every input and activation. The run
    is quantized if `scheme`, `recipe` or another quantization keyword is given.
    """
    if out is None or Path(out).suffix.lower() != ".npz":
        raise OptionError(f"dump writes a .npz file, but got {out!r}. Give a name like run.npz.")
    check_output(out)
    given: Mapping[str, Any] = options
    quantized = any(given.get(key) is not None for key in QUANT_KEYS)
    plain: Any = {key: item for key, item in given.items() if key not in QUANT_KEYS}
    subject = open_subject(model, data, options) if quantized else Subject(model, data, plain)
    check_output(out, (*subject.loaded.files, *subject.data.files, *subject.calib.files))
    names = _chosen(subject, include)
    reference, notes = subject.reference, list[str]()
    settings: dict[str, Any] = dict.fromkeys(quant_settings(Recipe(), {}))
    if quantized:
        recipe = choose_recipe(subject, options)
        reference, notes = _quantized_run(subject, recipe, names)
        settings = quant_settings(recipe, options)
    writer = ArchiveWriter(out)
    skipped = _save(subject, reference, names, writer)
    if len(skipped) == len(names):
        raise ModelError(f"nothing can be saved: {skipped[0].name!r} is {skipped[0].reason}.")
    members = writer.finish(names)
    if apart := [member.name for member in members if member.joined == "apart"]:
        notes.append(
            "Where a shape changes between batches, each batch has its own array, named after "
            f"its first sample: {listing(apart, 2)}."
        )
    return DumpResult(
        path=Path(out).name,
        samples=subject.data.samples,
        bytes=Path(out).stat().st_size,
        tensors=members,
        skipped=[*skipped, *([] if include else subject.unreached())],
        **subject.common(notes, **settings, include=as_list(include)),
    )


def _chosen(subject: Subject, include: str | Sequence[str] | None) -> list[str]:
    graph, nodes = subject.flat.graph, subject.reference.nodes
    if not include:
        made = (value for node in nodes for value in writes(node))
        return select_tensors(None, [*graph.inputs, *made, *graph.outputs])
    made = (value for node in graph for value in writes(node))
    return select_tensors(include, [*graph.inputs, *made, *graph.initializers.values()])


def _quantized_run(
    subject: Subject, recipe: Recipe, names: Sequence[str]
) -> tuple[Reference, list[str]]:
    simulator = Simulator(subject, recipe)
    simulation = simulator.simulate(recipe)
    notes = list(simulation.notes)
    weighted = {unit.name for unit in simulation.plan.units if unit.weights}
    folded = (n for n in subject.flat.graph if n.name in weighted and foldable_norm(n) is not None)
    changed = {name_of(value) for node in folded for value in node.inputs[1:]}
    if held := [name for name in names if name in changed]:
        notes.append(
            f"BatchNormalization is folded into {listing(held, 3)}, unlike in a float run."
        )
    if recipe.adjustments:
        notes.append("The recipe rescales some tensors, which then differ from a float run's.")
    taken = subject.branches if subject.has_data else simulator.branches
    return Reference(inline_branches(simulation.model, taken), subject.runtime), notes


def _save(
    subject: Subject, reference: Reference, names: Sequence[str], writer: ArchiveWriter
) -> list[Skipped]:
    varying = varying_tensors(reference)
    saver = _Saver([name for name in names if name in varying and name in reference.stage], writer)
    for name in names:
        if name in reference.values and name not in varying:
            saver.save(name, _constant_value(reference, reference.values[name]))
    Walk(reference, [saver]).run(subject.data, "Saving tensors", serial=True)
    gone = "fused away in the quantized model"
    return [
        Skipped(name=name, reason=_NO_ARRAY if name in reference.values else gone)
        for name in names
        if name not in saver.saved
    ]


def _constant_value(reference: Reference, value: ir.Value) -> Any:
    if (array := constant(value)) is not None:
        return array
    name = name_of(value)
    segment = Segment.of_nodes(reference.model, ancestors([value]), [name], {}, reference.runtime)
    return segment.run({}).get(name)
