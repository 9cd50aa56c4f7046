"""What `inspect` shows."""

from qanalyze.errors import listing
from qanalyze.report.formats import decibels, number, percent
from qanalyze.report.view import Block, Column, Display, Table, Text
from qanalyze.report.views import common
from qanalyze.results.inspect import InspectResult

_COLUMNS = [
    Column("side", "side"),
    Column("tensor", "name", name=True),
    Column("QSNR dB", "qsnr", decibels),
    Column("min", "min", number),
    Column("max", "max", number),
    Column("quantizer", "format"),
    Column("clipped", "clipped", percent, optional=True),
    Column("low", "quant_min", number, optional=True),
    Column("high", "quant_max", number, optional=True),
]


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
    table = Table("", _COLUMNS, result.tensors, caption, main=True)
    shown: list[Block] = [Text(headline), table.without_empty_columns()]
    for row in result.tensors:
        if row.not_comparable:
            shown.append(Text(f"{row.name} is not comparable: {row.not_comparable}.", "warn"))
        if row.nonfinite:
            shown.append(Text(f"{row.name} has {row.nonfinite:,} NaN or infinite values.", "bad"))
        if row.sentinels:
            shown.append(Text(f"{row.sentinels:,} mask sentinels are left out of {row.name}."))
    return shown
