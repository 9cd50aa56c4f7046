"""Every way of showing a result. This is the one module that results reach up to."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from qanalyze.analysis.result import Result
from qanalyze.report import tabular, terminal
from qanalyze.report.view import Block, Display, Facts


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
