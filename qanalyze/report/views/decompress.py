"""What `decompress` shows."""

from __future__ import annotations

from qanalyze.report import view
from qanalyze.report.view import Block, Column, Display, Facts, Table
from qanalyze.results.compress import DecompressResult


def blocks(result: DecompressResult, display: Display) -> list[Block]:
    """The sizes, and on request the tensors."""
    lines = [
        ("size", f"{view.size(result.bytes_before)} to {view.size(result.bytes_after)}"),
        ("weights", f"{view.plural(len(result.tensors), 'tensor')} stored as floats again"),
    ]
    summary = Facts(str(result.settings.get("model") or "model"), lines)
    if not (display.all or display.top):
        return [summary]
    columns = [Column("tensor", name=True), Column("shape"), Column("size", view.size)]
    rows = [
        (row.name, "x".join(map(str, row.shape)), row.bytes_after)
        for row in display.cut(result.tensors)
    ]
    return [summary, Table("Tensors", columns, rows, main=True)]
