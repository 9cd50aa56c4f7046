"""What `ranges` shows."""

import math
from collections.abc import Iterator, Sequence

from qanalyze.errors import OptionError, listing
from qanalyze.report.formats import MISSING, count, number, percent, plural
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views.common import excluded_values, skipped_blocks, sorted_by
from qanalyze.results.ranges import OUTLIER_SIGMAS, RangeRow, RangesResult

_SORT_KEYS = "max_sigmas chan_spread outliers int_bits max min std zeros clipped".split()  # noqa: SIM905
_BARS = " ▁▂▃▄▅▆▇█"
_BAR_COUNT = 64


def _sigmas(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1f}σ"


_COLUMNS = (
    Column("tensor", "name", name=True),
    Column("min", "min", number),
    Column("max", "max", number),
    Column("std", "std", number),
    Column("peak", "max_sigmas", _sigmas),
    Column("spread", "chan_spread", lambda ratio: f"{number(ratio)}x"),
    Column("bits", "int_bits", count),
    Column("zeros", "zeros", percent, optional=True),
    Column("outliers", "outliers", count, optional=True),
    Column("mean", "mean", number, optional=True),
    Column("op", "op", optional=True),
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
    if key not in _SORT_KEYS:
        raise OptionError(f"--sort is {key!r}. Choose {listing(_SORT_KEYS, 20)}.")
    shown = rows
    narrowed = not (display.all or display.sort or result.settings.get("include"))
    if narrowed and any(row.quantized for row in rows):
        shown = [row for row in rows if row.quantized]
        title += f" that {result.settings['scheme']} quantizes"
    if not display.all or display.sort or display.top:
        shown = sorted_by(shown, key, descending=key != "min")
        title += f", by {key}" if display.sort else ", longest tail first"
    if not display.all:  # a tensor that is only reshaped or moved would fill the list
        alike = {(row.min, row.max, row.elements): None for row in shown}
        firsts = {(row.min, row.max, row.elements): row for row in reversed(shown)}
        shown = [firsts[figures] for figures in alike]
    shown = display.cut(shown)
    more = f"{len(shown)} of {len(rows):,}; --all lists every one. " * (len(shown) < len(rows))
    return Table(title, _COLUMNS, shown, (more + _LEGEND * last).strip(), main=True)


def _remarks(result: RangesResult) -> Iterator[tuple[str, str]]:
    yield from excluded_values(result._rows(), 2)
    if padded := sum(row.masked for row in result._rows()):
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
        title += "" if display.all else ", widest first"
        columns = [Column("channel", 0, count), Column("min", 1, number), Column("max", 2, number)]
        shown.append(Table(title, columns, display.cut(ends)))
    return shown
