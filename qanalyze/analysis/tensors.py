"""Choosing tensors with --include."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from qanalyze.graph.names import select
from qanalyze.graph.traverse import name_of


def select_tensors(include: str | Sequence[str] | None, values: Iterable[ir.Value]) -> list[str]:
    """The values whose own name, or whose node's, matches. Without patterns: all of them."""
    makers = {name_of(value): name_of(value.producer()) for value in values}
    if not include:
        return list(makers)
    known = [*makers, *filter(None, makers.values())]
    chosen = set(select(include, known, "--include", "tensor or node"))
    return [name for name, node in makers.items() if name in chosen or node in chosen]
