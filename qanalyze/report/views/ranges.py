"""What `ranges` shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from qanalyze.errors import OptionError, listing
from qanalyze.report.view import (
    MISSING,
    Block,
    Column,
    Display,
    Facts,
    Table,
    Text,
    count,
    number,
    percent,
    plural,
)
from qanalyze.report.views.common import skipped_blocks
from qanalyze.results.ranges import OUTLIER_SIGMAS, RangeRow, RangesResult

_ORDERS: dict[str, Callable[[RangeRow], float | None]] = {
    "max_sigmas": lambda row: row.max_sigmas,
    "chan_spread": lambda row: row.chan_spread,
    "outliers": lambda row: row.outliers,
    "int_bits": lambda row: row.int_bits,
    "max": lambda row: row.max,
    "min": lambda row: None if row.min is None else -row.min,
    "std": lambda row: row.std,
    "zeros": lambda row: row.zeros,
    "clipped": lambda row: row.clipped,
}
_BARS = " ▁▂▃▄▅▆▇█"
_BAR_COUNT = 64


def _times(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{number(ratio)}x"


def _sigmas(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1f}σ"


_COLUMNS = (
    Column("tensor", name=True),
    Column("min", number),
    Column("max", number),
    Column("std", number),
    Column("peak", _sigmas),
    Column("spread", _times),
    Column("bits", count),
    Column("zeros", percent, optional=True),
    Column("outliers", count, optional=True),
    Column("mean", number, optional=True),
    Column("op", optional=True),
)
_LEGEND = (
    "Peak: the farthest value from the mean. Spread: the widest channel over the median one. "
    "Bits: for the integer part, with the sign. --channels NAME shows one tensor in full."
)


def blocks(result: RangesResult, display: Display) -> list[Block]:
    """The verdict, then activations and weights, those that are hardest to quantize first."""
    if display.channels is not None:
        return _one_tensor(result[display.channels], display)
    shown: list[Block] = [_verdict(result)]
    groups = [("Activations", result.activations), ("Weights", result.weights)]
    groups = [group for group in groups if group[1]]
    shown += [_table(result, *group, display, group is groups[-1]) for group in groups]
    if remarks := list(_remarks(result)):
        shown.append(Facts("Left out of the figures", remarks))
    return [*shown, *skipped_blocks(result.skipped, display, "Not measured")]


def _verdict(result: RangesResult) -> Text:
    text = (
        f"{result.settings['model']}: {plural(len(result.activations), 'activation')} on "
        f"{plural(result.samples, 'sample')}, and {plural(len(result.weights), 'weight')}."
    )
    rows = [row for row in result._rows() if row.int_bits is not None]
    if rows:
        widest = max(rows, key=lambda row: max(-(row.min or 0), row.max or 0))
        tailed = sum(bool(row.outliers) for row in rows)
        have = {0: "No tensor has", 1: "1 tensor has"}.get(tailed, f"{tailed:,} tensors have")
        text += (
            f" The widest is {widest.name}, from {number(widest.min)} to {number(widest.max)}. "
            f"{have} outliers beyond {OUTLIER_SIGMAS}σ."
        )
    return Text(text)


def _table(
    result: RangesResult, title: str, rows: Sequence[RangeRow], display: Display, last: bool
) -> Table:
    key = display.sort or "max_sigmas"
    if key not in _ORDERS:
        raise OptionError(f"--sort is {key!r}. Choose {listing(_ORDERS, 20)}.")
    shown = rows
    narrowed = not (display.all or display.sort or result.settings.get("include"))
    if narrowed and any(row.quantized for row in rows):
        shown = [row for row in rows if row.quantized]
        title += f" that {result.settings['scheme']} quantizes"
    if not display.all or display.sort or display.top:
        shown = sorted(shown, key=lambda r: math.inf if (v := _ORDERS[key](r)) is None else -v)
        title += f", by {key}" if display.sort else ", longest tail first"
    if not display.all:  # a tensor that is only reshaped or moved would fill the list
        alike = {(row.min, row.max, row.elements): None for row in shown}
        firsts = {(row.min, row.max, row.elements): row for row in reversed(shown)}
        shown = [firsts[figures] for figures in alike]
    shown = display.cut(shown)
    cells = [
        [
            *(row.name, row.min, row.max, row.std, row.max_sigmas, row.chan_spread, row.int_bits),
            *(row.zeros, row.outliers, row.mean, row.op),
        ]
        for row in shown
    ]
    more = f"{len(shown)} of {len(rows):,}; --all lists every one. " * (len(shown) < len(rows))
    return Table(title, _COLUMNS, cells, (more + _LEGEND * last).strip(), main=True)


def _remarks(result: RangesResult) -> Iterator[tuple[str, str]]:
    rows = result._rows()
    for key, what in (("nonfinite", "NaN or infinite"), ("sentinels", "mask sentinel")):
        if held := [row for row in rows if getattr(row, key)]:
            values = plural(sum(getattr(row, key) for row in held), f"{what} value")
            yield "-", f"{values} in {listing((row.name for row in held), 2)}."
    if padded := sum(row.masked for row in rows):
        yield "-", f"The padding of {plural(padded, 'tensor')}, by {result.settings['mask']}."


def _bars(counts: Sequence[int]) -> str:
    """A histogram in one line, on a logarithmic scale so that lone outliers show."""
    step = -(-len(counts) // _BAR_COUNT)
    sums = [sum(counts[start : start + step]) for start in range(0, len(counts), step)]
    top = math.log1p(max(sums)) or 1
    return "".join(_BARS[math.ceil((len(_BARS) - 1) * math.log1p(n) / top)] for n in sums)


def _one_tensor(row: RangeRow, display: Display) -> list[Block]:
    lines = [
        ("elements", count(row.elements)),
        ("range", f"{number(row.min)} to {number(row.max)}; integer bits: {count(row.int_bits)}"),
        ("mean, std", f"{number(row.mean)}, {number(row.std)}"),
        ("zeros", percent(row.zeros)),
        ("outliers", f"{count(row.outliers)}; the farthest value is at {_sigmas(row.max_sigmas)}"),
    ]
    if row.quant_min is not None:
        covered = f"{number(row.quant_min)} to {number(row.quant_max)}"
        lines.append(("quantizer", f"{covered}, which clips {percent(row.clipped)}"))
    if row.histogram is not None and row.min != row.max:
        lines.append(("log counts", _bars(row.histogram.counts).replace(" ", "·")))
    place = "" if row.node is None else f" of {row.op} {row.node}"
    shown: list[Block] = [Facts(f"{row.name} {row.shape}: {row.role}{place}", lines)]
    if row.chan_min is not None and row.chan_max is not None:
        ends = list(zip(range(len(row.chan_min)), row.chan_min, row.chan_max, strict=True))
        if not display.all:
            ends.sort(key=lambda end: -max(-(end[1] or 0), end[2] or 0))
        title = f"{plural(len(ends), 'channel')} along axis {row.chan_axis}"
        columns = [Column("channel", count), Column("min", number), Column("max", number)]
        shown.append(
            Table(title + ", widest first" * (not display.all), columns, display.cut(ends))
        )
    return shown
