"""Several models under one command."""

from dataclasses import replace

from qanalyze.report.formats import decibels, plural, size
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text, module_for
from qanalyze.report.views import common
from qanalyze.report.views.verdict import verdict_block
from qanalyze.results.base import Result
from qanalyze.results.parts import PartsResult

_BRIEF_KINDS = ("quantize", "compress-weights", "tune")
"""The table says enough of each model that these commands write, unless more is asked for."""
_SHOWN_CHANGES = 5


def blocks(result: PartsResult, display: Display) -> list[Block]:
    """A row for each model, the texts that changed, and then each model's own view."""
    columns = [
        Column("model", "name", name=True),
        Column("scheme", "scheme"),
        Column("before", "bytes_before", size, optional=True),
        Column("size", "bytes_after", size),
        Column("verdict", "grade"),
        Column("dB", "qsnr", decibels),
        Column("speed", "speedup", "{:.2f}×".format),
        Column("alone", "changes_alone", str),
    ]
    subject = (
        f"{result.settings.get('model')}, {plural(len(result.parts), 'model')}: "
        f"{common.size_change(result.bytes_before, result.bytes_after)}."
    )
    table = Table("", columns, result.parts, _caption(result), main=True)
    shown: list[Block] = [Text(subject + _blame(result)), table.without_empty_columns()]
    if skipped := [("-", f"{row.name}: {row.skipped}") for row in result.parts if row.skipped]:
        shown.append(Facts("Left out", skipped, "warn"))
    if changed := display.cut(result.changed, _SHOWN_CHANGES):
        lines = [line for x in changed for line in (("float", x.expected), ("other", x.found))]
        shown.append(Facts("Outputs that change", lines))
    is_asked = display.top or display.sort or display.channels or display.all
    for name, part in result.results.items():
        if is_asked or part.kind not in _BRIEF_KINDS:
            shown += _of_part(name, part, display, told=result.notes)
    return shown


def _caption(result: PartsResult) -> str:
    captions = []
    if any(row.qsnr is not None for row in result.parts):
        captions.append("A row's figures are of that model's own outputs.")
    if any(row.changes_alone is not None for row in result.parts):
        captions.append("alone: how many of the outputs change with only that model swapped.")
    return " ".join(captions)


def _blame(result: PartsResult) -> str:
    counts = {row.name: row.changes_alone for row in result.parts if row.changes_alone is not None}
    if not counts:
        return ""
    most, *others = sorted(counts.values(), reverse=True)
    if not most:
        return " No model changes these outputs alone: their errors add up."
    if others and 2 * others[0] > most:
        return " The models share the blame for the changes."
    return f" Most of the change comes from {max(counts, key=lambda name: counts[name])}."


def _of_part(name: str, part: Result, display: Display, told: list[str]) -> list[Block]:
    verdict = getattr(part, "verdict", None)
    shown: list[Block] = [Text(f"{name}:") if verdict is None else verdict_block(verdict, name)]
    # These tables are not main tables here: `result[name]` takes a model's name.
    for block in module_for("views", part.kind).blocks(part, display):
        if isinstance(block, Table):
            block = replace(block, main=False)
        shown.append(replace(block, finding=None) if isinstance(block, Facts) else block)
    notes = [("-", note) for note in part.notes if note not in told]
    return [*shown, Facts(f"Notes on {name}", notes, "warn")] if notes else shown
