"""Making the two halves of a model, and checking them against the whole."""

import math

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.context.trial import MadeModel, checked_file
from qanalyze.errors import listing
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.execute.frame import Frame
from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.graph.traverse import name_of
from qanalyze.graph.types import parse_type
from qanalyze.progress import track
from qanalyze.results.split import Halves
from qanalyze.rewrite.cut import Cut, activations, find_cuts, halves


def make_halves(
    context: ModelContext, cut: Cut, frame: Frame
) -> tuple[tuple[MadeModel, MadeModel], Halves, list[str]]:
    """The head and the tail, their figures, and notes. `frame` is that of any batch."""
    model, notes = context.flat, []
    # If possible, cut the model with both branches, so that the halves serve any data.
    if context.branches:
        graph = context.nested.graph
        places = find_cuts(graph, activations(graph, context.mask))
        if outer := next((place for place in places if cut.name in place.tensors), None):
            model, cut = context.nested, outer
        else:
            notes.append(
                f"The cut lies inside a branch. The halves hold only the branches of "
                f"{listing(context.branches, 3)} that this data takes."
            )
    known = context.reference.types
    types = {name: parse_type(known[name]) for name in cut.crossing if name in known}
    ranks = {name: len(layout.shape) for name, layout in frame.layouts.items()}
    head, tail = halves(model, cut, types, ranks)
    qsnr = _check(context, model, head, tail)
    figures = Halves(name=cut.name, tensors=list(cut.crossing), qsnr=qsnr)
    feed = next(iter(context.data)).feed
    crossing = ResumingExecutor.uncut(head, context.runtime, once=True).run(feed)
    return (
        (checked_file(context, head, feed), checked_file(context, tail, crossing)),
        figures,
        notes,
    )


def _check(context: ModelContext, model: ir.Model, head: ir.Model, tail: ir.Model) -> float | None:
    """The worst output's QSNR over all samples. An output that is not float counts as ±inf."""
    whole, first, second = (
        ResumingExecutor.uncut(part, context.runtime) for part in (model, head, tail)
    )
    evaluator = Evaluator(context, [name_of(value) for value in model.graph.outputs])
    evaluation = evaluator.start()
    for batch in track(context.data, "Checking the halves"):
        found = second.run(first.run(batch.feed))
        evaluator.add(evaluation, Frame(batch, None), whole.run(batch.feed), found)
    rows = evaluation.rows()
    agreements = (row.agreement for row in rows if row.agreement is not None)
    exact = [math.inf if share == 1 else -math.inf for share in agreements]
    figures = [row.qsnr for row in rows if row.qsnr is not None]
    return None if evaluation.problem else min([*figures, *exact], default=None)
