"""Every way of showing a result. This is the one module that results reach up to."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qanalyze.report import tabular, terminal
from qanalyze.report.view import Block, Display, Facts
from qanalyze.results.base import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def blocks(result: Result, display: Display | None = None) -> list[Block]:
    """What a result shows, its notes last."""
    view = import_module(f"qanalyze.report.views.{result.kind.split('-')[0]}")
    shown: list[Block] = view.blocks(result, display or Display())
    notes = [Facts("Notes", [("-", note) for note in result.notes], "warn")] if result.notes else []
    return [*shown, *notes]


def text(result: Result) -> str:
    """What the command prints, without colour."""
    return "\n".join(line for line, _ in terminal.lines(blocks(result)))


def csv(result: Result) -> str:
    """The main table as CSV."""
    return tabular.to_csv(result)


def frame(result: Result) -> Any:
    """The main table as a DataFrame."""
    return tabular.to_frame(result)


def plot(result: Result, kind: str | None, ax: Axes | None, **options: Any) -> Axes:
    """One of the result's plots, by default its main one."""
    from qanalyze.report.plots import figures

    return figures.plot(result, kind, ax, options)


def sheet(result: Result, format: str) -> bytes:
    """All of the result's plots as one "png", "svg" or "pdf" file."""
    from qanalyze.report.plots import figures

    return figures.sheet(result, format)


def html(result: Result) -> str:
    """The report: one page that needs no network."""
    from qanalyze.report.html import page

    return page.report(result, blocks(result, page.display_for(result)))


def summary(result: Result) -> str:
    """What a notebook shows."""
    from qanalyze.report.html import page

    return page.summary(result, blocks(result))
