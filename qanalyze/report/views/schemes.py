"""Schemes side by side."""

from dataclasses import replace

from qanalyze.report.formats import cosine, decibels, size
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views import common, stats
from qanalyze.report.views.verdict import verdict_block
from qanalyze.results.schemes import SchemesResult


def blocks(result: SchemesResult, display: Display) -> list[Block]:
    """One row for each scheme. A flag about nodes adds each scheme's own view."""
    columns = [
        Column("scheme", "name"),
        Column("size", "bytes_after", size),
        Column("QSNR dB", "output_qsnr", decibels),
        Column("optimised", "qsnr_optimized", decibels),
        Column("cosine", "cos", cosine),
        Column("adds the most error", "worst_node", name=True),
    ]
    shown: list[Block] = [
        verdict_block(run.verdict, str(run.settings.get("scheme")))
        for run in result.results
        if run.verdict is not None
    ]
    shown += [
        Text(
            f"{result.settings.get('model')} ({size(first.bytes_before)}), on "
            f"{common.samples_phrase(result, first.samples)}"
        )
        for first in result.results[:1]
    ]
    caption = "Figures are those of the worst output. --top N adds each scheme's nodes."
    shown.append(Table("", columns, result._rows(), caption, main=True).without_empty_columns())
    remarks: dict[str, list[str]] = {}
    for run in result.results:
        causes = [f"Finding: {finding.cause}." for finding in run.findings]
        for note in [*causes, *run.notes]:
            if note not in result.notes:
                remarks.setdefault(note, []).append(str(run.settings.get("scheme")))
    if remarks:
        lines = [("-", f"{', '.join(names)}: {note}") for note, names in remarks.items()]
        shown.append(Facts("", lines))
    if display.top or display.sort or display.channels or display.all:
        for run in result.results:
            scheme = str(run.settings.get("scheme"))
            shown += [_as_one_of_several(block, scheme) for block in stats.blocks(run, display)]
    return shown


def _as_one_of_several(block: Block, scheme: str) -> Block:
    """A scheme's rows and findings are not the result's own, and its advice says whose it is."""
    if isinstance(block, Table):
        return replace(block, main=False)
    if isinstance(block, Facts) and block.title:
        return replace(block, title=f"{block.title}, for {scheme}", finding=None)
    return block
