"""Choosing the cuts to measure."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from qanalyze.errors import ModelError, OptionError
from qanalyze.execute.layout import Layout
from qanalyze.execute.program import Reference
from qanalyze.graph.names import as_list, select
from qanalyze.graph.traverse import ancestors, name_of, reads
from qanalyze.results.base import Skipped
from qanalyze.rewrite.cut import Cut


def choose_cuts(
    cuts: Sequence[Cut],
    reference: Reference,
    outputs: Sequence[str],
    at: str | Sequence[str] | None,
) -> tuple[list[int], list[Skipped]]:
    """The numbers of the cuts that were asked for and can be measured, and why others cannot."""
    steps = _named(cuts, reference, as_list(at)) if at else range(len(cuts))
    feeding = ancestors(reference.values[name] for name in outputs)
    judged = set(outputs) | {name_of(value) for node in feeding for value in reads(node)}
    chosen, skipped = [], []
    for step in steps:
        cut = cuts[step]
        if odd := [name for name in cut.crossing if name not in reference.stage]:
            reason = f"{odd[0]!r} crosses it, and onnxruntime cannot hand out that type"
        elif judged.isdisjoint(cut.crossing):
            reason = "it lies after the tensors that --output picks"
        else:
            chosen.append(step)
            continue
        skipped.append(Skipped(name=cut.name, reason=reason))
    if not chosen:
        why = f"at {skipped[0].name!r}: {skipped[0].reason}" if skipped else "as it reads no input"
        raise ModelError(f"the model cannot be cut {why}. Choose another tensor or model.")
    return chosen, skipped


def _named(cuts: Sequence[Cut], reference: Reference, patterns: Sequence[str]) -> list[int]:
    places = {name_of(cut.node): step for step, cut in enumerate(cuts) if cut.node is not None}
    places |= {name: step for step, cut in enumerate(cuts) for name in cut.tensors}
    for name in patterns:
        if name not in places and name in reference.values:
            last = reference.values[name].is_graph_output()
            what = "the model's last tensor" if last else "no activation of the main graph"
            raise OptionError(
                f"--at {name!r} is {what}, so no cut lies there. Run split without --at to list "
                "the cuts."
            )
    return sorted({places[name] for name in select(patterns, list(places), "--at", "tensor")})


def narrowest(
    cuts: Sequence[Cut], steps: Sequence[int], layouts: Mapping[str, Layout], most: int
) -> list[int]:
    """At most `most` of `steps`: the first, and in each stretch the one of fewest elements."""
    if len(steps) <= most:
        return list(steps)

    def width(step: int) -> int:
        return sum(math.prod(layouts[n].shape) for n in cuts[step].crossing if n in layouts)

    first = [steps[0]] if most > 1 else []
    stretches = np.array_split(np.array(steps[len(first) :]), most - len(first))
    return first + [min(stretch.tolist()[::-1], key=width) for stretch in stretches]
