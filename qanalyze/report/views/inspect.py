"""What `inspect` shows."""

from __future__ import annotations

from qanalyze.errors import listing
from qanalyze.report import view
from qanalyze.report.view import Block, Column, Display, Text
from qanalyze.report.views import common
from qanalyze.results.inspect import InspectResult

_FIELDS = {
    "side": Column("side"),
    "name": Column("tensor", name=True),
    "qsnr": Column("QSNR dB", view.decibels),
    "min": Column("min", view.number),
    "max": Column("max", view.number),
    "format": Column("quantizer"),
    "clipped": Column("clipped", view.percent, optional=True),
    "quant_min": Column("low", view.number, optional=True),
    "quant_max": Column("high", view.number, optional=True),
}


def blocks(result: InspectResult, display: Display) -> list[Block]:
    """The node, then what it reads and writes."""
    settings = result.settings
    how = f"in {settings['other']}" if "other" in settings else f"as {settings.get('scheme')}"
    fused = f", with {listing(result.fused)}" if result.fused else ""
    headline = (
        f"{result.name} ({result.op}{fused}) {how}, on "
        f"{common.samples_phrase(result, result.samples)}"
    )
    caption = "QSNR counts all error up to there. Min and max are of the float values."
    shown: list[Block] = [
        Text(headline),
        common.table_of("", _FIELDS, result.tensors, caption, main=True),
    ]
    for row in result.tensors:
        if row.not_comparable:
            shown.append(Text(f"{row.name} is not comparable: {row.not_comparable}.", "warn"))
        if row.nonfinite:
            shown.append(Text(f"{row.name} has {row.nonfinite:,} NaN or infinite values.", "bad"))
        if row.sentinels:
            shown.append(Text(f"{row.sentinels:,} mask sentinels are left out of {row.name}."))
    return shown
