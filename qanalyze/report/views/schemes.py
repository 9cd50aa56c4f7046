"""Schemes side by side."""

from __future__ import annotations

from dataclasses import replace

from qanalyze.report import view
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views import common, stats
from qanalyze.results.schemes import SchemesResult


def blocks(result: SchemesResult, display: Display) -> list[Block]:
    """One row for each scheme. A flag about nodes adds each scheme's own view."""
    fields = {
        "name": Column("scheme"),
        "bytes_after": Column("size", view.size),
        "output_qsnr": Column("QSNR dB", view.decibels),
        "qsnr_optimized": Column("optimised", view.decibels),
        "cos": Column("cosine", view.cosine),
        "worst_node": Column("adds the most error", name=True),
    }
    shown: list[Block] = [
        Text(
            f"{result.settings.get('model')} ({view.size(first.bytes_before)}), on "
            f"{common.samples_phrase(result, first.samples)}"
        )
        for first in result.results[:1]
    ]
    caption = "Figures are those of the worst output. --top N adds each scheme's nodes."
    shown.append(common.table_of("", fields, result._rows(), caption, main=True))
    remarks: dict[str, list[str]] = {}
    for own in result.results:
        causes = [f"Finding: {finding.cause}." for finding in own.findings]
        for note in [*causes, *own.notes]:
            if note not in result.notes:
                remarks.setdefault(note, []).append(str(own.settings.get("scheme")))
    if remarks:
        shown.append(
            Facts("", [("-", f"{', '.join(names)}: {note}") for note, names in remarks.items()])
        )
    for own in (
        result.results if display.top or display.sort or display.channels or display.all else ()
    ):
        shown += [_plain(block) for block in stats.blocks(own, display)]
    return shown


def _plain(block: Block) -> Block:
    """Only the table of schemes holds this result's own rows."""
    return replace(block, main=False) if isinstance(block, Table) else block
