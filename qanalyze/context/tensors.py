"""Choosing the tensors that `ranges` and `dump` cover."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from qanalyze.execute.program import Reference
from qanalyze.graph.names import select
from qanalyze.graph.traverse import name_of, writes


def select_tensors(include: str | Sequence[str] | None, values: Iterable[ir.Value]) -> list[str]:
    """The values whose own name, or whose node's, matches. Without patterns: all of them."""
    makers = {name_of(value): name_of(value.producer()) for value in values}
    if not include:
        return list(makers)
    known = [*makers, *filter(None, makers.values())]
    chosen = set(select(include, known, "--include", "tensor or node"))
    return [name for name, node in makers.items() if name in chosen or node in chosen]


def varying_tensors(reference: Reference) -> set[str]:
    """The inputs, and all that is computed from them."""
    made = (value for node in reference.nodes for value in writes(node))
    return set(map(name_of, (*reference.model.graph.inputs, *made)))
