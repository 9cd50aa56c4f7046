"""Every way of showing a result. `Result` imports this module lazily, and no other."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

from qanalyze.report import tabular, terminal
from qanalyze.report.headline import subject_of
from qanalyze.report.view import Block, Display, Facts, Text, module_for
from qanalyze.report.views.findings import advice_blocks
from qanalyze.report.views.verdict import language_table, verdict_block
from qanalyze.results.base import Result
from qanalyze.results.parts import PartsResult
from qanalyze.results.quantize import QuantizeResult
from qanalyze.results.stats import StatsResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BRIEF = 120
csv, frame = tabular.to_csv, tabular.to_frame


def blocks(result: Result, display: Display | None = None) -> list[Block]:
    """What a result shows, its verdict first. `quantize` and a folder end with what to do."""
    shown: list[Block] = module_for("views", result.kind).blocks(result, display or Display())
    notes = [Facts("Notes", [("-", note) for note in result.notes], "warn")] if result.notes else []
    ending = (
        advice_blocks(result.suggestions)
        if isinstance(result, QuantizeResult | PartsResult)
        else []
    )
    return [*_opening(result), *shown, *notes, *ending]


def _opening(result: Result) -> list[Block]:
    verdict = getattr(result, "verdict", None)
    if verdict is None:
        return []
    worst = getattr(result, "worst_part", None)
    subject = f"The whole, by its worst model {worst}," if worst else ""
    return [verdict_block(verdict, subject), *language_table(verdict)]


def text(result: Result) -> str:
    """What the command prints, without colour."""
    return "\n".join(line for line, _ in terminal.lines(blocks(result)))


def brief(result: Result) -> str:
    """One line: the kind, the subject, and how it opens."""
    first = next((block.text for block in blocks(result) if isinstance(block, Text)), "")
    opening = textwrap.shorten(terminal.printable(first), _BRIEF, placeholder=" …")
    return f"<qanalyze {result.kind} of {terminal.printable(subject_of(result))}: {opening}>"


def graph(result: StatsResult) -> Any:
    """The graph view alone, for a notebook."""
    from qanalyze.report.html import page

    return page.GraphView(result)


def plot(result: Result, kind: str | None, ax: Axes | None, **options: Any) -> Axes:
    """One of the result's plots, by default its main one."""
    from qanalyze.report.plots import figures

    return figures.plot(result, kind, ax, options)


def html(result: Result) -> str:
    """The report: one page that needs no network."""
    from qanalyze.report.html import page

    return page.report(result, blocks(result, page.display_for(result)), len(_opening(result)[:1]))


def summary(result: Result) -> str:
    """What a notebook shows."""
    from qanalyze.report.html import page

    return page.summary(result, blocks(result), len(_opening(result)[:1]))
