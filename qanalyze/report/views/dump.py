"""What `dump` shows."""

from __future__ import annotations

from qanalyze.report.view import Block, Column, Display, Table, Text, plural, size
from qanalyze.report.views.common import skipped_blocks
from qanalyze.results.dump import DumpResult


def blocks(result: DumpResult, display: Display) -> list[Block]:
    """What was written, and what was not."""
    scheme = result.settings.get("scheme")
    under = f" under {scheme}" if scheme else ""
    shown: list[Block] = [
        Text(
            f"Wrote {result.path}: {plural(len(result.tensors), 'array')} from "
            f"{result.settings['model']}{under} on "
            f"{plural(result.samples, 'sample')}, {size(result.bytes)}."
        )
    ]
    rows = display.cut(result.tensors)
    columns = [Column("array", name=True), Column("type"), Column("shape"), Column("size", size)]
    cells = [[row.name, row.dtype, str(row.shape), row.bytes] for row in rows]
    more = f"The first {len(rows)}. --all lists every one." * (len(rows) < len(result.tensors))
    shown.append(Table("", columns, cells, more, main=True))
    return [*shown, *skipped_blocks(result.skipped, display, "Not saved")]
