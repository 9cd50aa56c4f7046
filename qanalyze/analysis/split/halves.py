"""Making the two halves of a model, and checking them against the whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.split.judge import Judge, Score
from qanalyze.analysis.split.result import Halves
from qanalyze.analysis.subject import Subject
from qanalyze.errors import listing
from qanalyze.execute.frame import Frame
from qanalyze.execute.segment import Segment, is_random
from qanalyze.progress import track
from qanalyze.rewrite.cut import Cut, activations, find_cuts, halves


def make_halves(
    subject: Subject, cut: Cut, frame: Frame
) -> tuple[tuple[ir.Model, ir.Model], Halves, list[str]]:
    """The head and the tail, their figures, and notes. `frame` is that of any batch."""
    model, notes = subject.flat, []
    if subject.branches:  # halves that keep both branches serve any data
        graph = subject.nested.graph
        places = find_cuts(graph, activations(graph, subject.mask))
        if outer := next((place for place in places if cut.name in place.tensors), None):
            model, cut = subject.nested, outer
        else:
            notes.append(
                f"The cut lies inside a branch. The halves hold only the branches of "
                f"{listing(subject.branches, 3)} that this data takes."
            )
    known = subject.reference.types
    types = {name: _type(known[name]) for name in cut.crossing if name in known}
    ranks = {name: len(layout.shape) for name, layout in frame.layouts.items()}
    head, tail = halves(model, cut, types, ranks)
    qsnr = None
    if any(is_random(node) for node in model.graph):
        notes.append("The model draws random numbers, so its halves were not checked against it.")
    else:
        qsnr = _check(subject, model, head, tail)
    return (head, tail), Halves(name=cut.name, tensors=list(cut.crossing), qsnr=qsnr), notes


def _type(name: str) -> ir.TypeProtocol:
    """The type that onnxruntime writes as "seq(tensor(float))" or the like."""
    wrapper, inner = name[:-1].split("(", 1)
    if wrapper == "tensor":
        return ir.TensorType(ir.DataType[inner.upper()])
    return ir.SequenceType(_type(inner)) if wrapper == "seq" else ir.OptionalType(_type(inner))


def _check(subject: Subject, model: ir.Model, head: ir.Model, tail: ir.Model) -> float | None:
    """The worst output's QSNR over all samples."""
    whole, first, second = (Segment.of_model(part, subject.runtime) for part in (model, head, tail))
    score = Score()
    for batch in track(subject.data, "Checking the halves"):
        judge = Judge(_numbers(whole.run(batch.feed)), Frame(batch, None))
        judge.add(_numbers(second.run(first.run(batch.feed))), score)
    return score.worst.qsnr if score.worst else None


def _numbers(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The numeric outputs as floats, so that integers are compared too."""
    return {
        name: value if value.dtype.kind == "f" else value.astype(np.float64)
        for name, value in outputs.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub"
    }
