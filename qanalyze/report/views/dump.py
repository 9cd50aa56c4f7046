"""What `dump` shows."""

from qanalyze.report.formats import plural, size
from qanalyze.report.view import Block, Column, Display, Table, Text
from qanalyze.report.views.common import skipped_blocks
from qanalyze.results.dump import DumpResult


def blocks(result: DumpResult, display: Display) -> list[Block]:
    """What was written, and what was not."""
    scheme = result.settings.get("scheme")
    under = f" under {scheme}" if scheme else ""
    headline = (
        f"Wrote {result.path}: {plural(len(result.tensors), 'array')} from "
        f"{result.settings['model']}{under} on {plural(result.samples, 'sample')}, "
        f"{size(result.bytes)}."
    )
    rows = display.cut(result.tensors)
    columns = [Column("array", "name", name=True), Column("type", "dtype")]
    columns += [Column("shape", "shape"), Column("size", "bytes", size)]
    more = f"The first {len(rows)}. --all lists every one." * (len(rows) < len(result.tensors))
    table = Table("", columns, rows, more, main=True)
    return [Text(headline), table, *skipped_blocks(result.skipped, display, "Not saved")]
