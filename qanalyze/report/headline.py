"""What heads a page: its subject, and the few figures that stand for the result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from qanalyze.report import view


class Tile(NamedTuple):
    """One figure, with its name above and a remark below."""

    label: str
    figure: str
    remark: str = ""


def subject_of(result: Any) -> str:
    """The file that a result is about."""
    named = (result.settings.get(key) for key in ("model", "source", "b"))
    return str(next(filter(None, named), result.kind))


def tiles(result: Any) -> list[Tile]:
    """Results that mean the same thing give it the same key, so most kinds need no rule here."""
    if result.kind == "schemes":
        return [
            Tile(row.name, _decibels(row.output_qsnr), view.size(row.bytes_after))
            for row in result._rows()
        ]
    return list(_metrics(result) if result.kind == "validate" else _common(result))


def _decibels(value: float | None) -> str:
    return view.MISSING if value is None else f"{view.decibels(value)} dB".replace("inf", "∞")


def _common(result: Any) -> Iterator[Tile]:
    if (qsnr := getattr(result, "output_qsnr", None)) is not None:
        count = (
            (result.held_out or result.search).samples if result.kind == "tune" else result.samples
        )
        samples = view.plural(
            count, "random " * bool(result.settings.get("random_inputs")) + "sample"
        )
        yield Tile("Output QSNR", _decibels(qsnr), f"on {samples}")
    before, after = getattr(result, "bytes_before", None), getattr(result, "bytes_after", None)
    if before and after is not None:
        yield Tile("Size", view.size(after), f"{after / before:.0%} of {view.size(before)}")
    if findings := getattr(result, "findings", None):
        yield Tile("Findings", str(len(findings)), f"first: {findings[0].cause}")


def _metrics(result: Any) -> Iterator[Tile]:
    from qanalyze.report.views.validate import figure, title

    for score in result.metrics[:3]:
        before = f"float: {figure(score, score.reference)}"
        yield Tile(title(score), figure(score, score.candidate), before)
