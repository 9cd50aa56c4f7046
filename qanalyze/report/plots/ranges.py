"""The plots of `ranges`. Those of one tensor serve `inspect` too."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from qanalyze.report.formats import number, percent
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import BLUE, GREY, ORANGE, SKY, Plot
from qanalyze.results.ranges import RangeRow, RangesResult

_MAX_RATIO = 20
"""An end of the quantizer this many times beyond the values is not drawn: it would dwarf them."""
_WIDE_SPREAD = 30


def draw_histogram(ax: Axes, row: RangeRow) -> None:
    """One tensor's values, with the range of its quantizer."""
    bins = row.histogram
    if bins is None or row.min is None or row.max is None:
        raise canvas.NothingToDraw(row.name, "has no finite values")
    shapes.histogram(ax, bins.start, bins.width, bins.counts or [0], label="float values")
    if bins.zeros:
        ax.plot(0, bins.zeros, "D", color=ORANGE, markersize=5, zorder=3, label="exact zeros")
        ax.set_ylim(top=2 * max(5, bins.zeros, *bins.counts))
    for end in _quantizer_ends(ax, row):
        ax.axvline(end, **canvas.RED_DASHES)
    title = canvas.short(row.name, 75)
    canvas.finish(ax, "Distribution of values", title, x="value", y="elements in each bin")


def draw_channels(ax: Axes, row: RangeRow) -> None:
    """The least and the greatest value of each channel."""
    if not row.chan_min or not row.chan_max:
        raise canvas.NothingToDraw(row.name, "has no channels")
    low, high = canvas.floats(row.chan_min), canvas.floats(row.chan_max)
    shapes.spans(ax, low, high, label="min to max")
    for end in _quantizer_ends(ax, row):
        ax.axhline(end, **canvas.RED_DASHES)
    across = f"channel (axis {row.chan_axis})"
    canvas.finish(ax, "Range of each channel", canvas.short(row.name, 75), x=across, y="value")


def _quantizer_ends(ax: Axes, row: RangeRow) -> list[float]:
    """Add the quantizer to the legend, and return those of its ends that are near the values."""
    if row.quant_min is None or row.quant_max is None:
        return []
    label = f"quantizer: {number(row.quant_min)} to {number(row.quant_max)}"
    label += f", clips {percent(row.clipped)}" if row.clipped else ""
    ax.plot([], [], label=label, **canvas.RED_DASHES)
    return [end for end in (row.quant_min, row.quant_max) if abs(end) <= _MAX_RATIO * _peak(row)]


def _peak(row: RangeRow) -> float:
    return max(-(row.min or 0), row.max or 0)


def _overview(ax: Axes, rows: Sequence[RangeRow], noun: str) -> None:
    low, high = canvas.floats(r.min for r in rows), canvas.floats(r.max for r in rows)
    mean, std = canvas.floats(r.mean for r in rows), canvas.floats(r.std for r in rows)
    shapes.spans(ax, low, high, color=SKY, label="min to max")
    inner = np.maximum(mean - std, low), np.minimum(mean + std, high)
    shapes.spans(ax, *inner, color=BLUE, label="mean ± one standard deviation")
    ax.axhline(0, color=GREY, linewidth=0.7)
    peaks = [peak for peak in map(_peak, rows) if peak > 0]
    up = "value"
    if peaks and max(peaks) > _WIDE_SPREAD * np.median(peaks):
        ax.set_yscale("symlog", linthresh=10.0 ** math.floor(math.log10(np.median(peaks))))
        canvas.unit_ticks(ax.yaxis)
        up += " (logarithmic away from 0)"
    widest = max(rows, key=_peak)
    subtitle = f"The widest is {canvas.short(widest.name)}, at {rows.index(widest):,}."
    canvas.finish(ax, f"Range of each {noun}", subtitle, x=f"{noun}, in graph order", y=up)


def _activations(ax: Axes, result: RangesResult) -> None:
    _overview(ax, result.activations, "activation")


def _weights(ax: Axes, result: RangesResult) -> None:
    quantized = [row for row in result.weights if row.quantized]
    _overview(ax, quantized or result.weights, "quantized weight" if quantized else "weight")


def _longest_tail(result: RangesResult) -> RangeRow:
    """The quantized activation with the longest tail."""
    usual = [row for row in result.activations if row.quantized] or result.activations
    rows = [*shapes.most(usual, "max_sigmas", len(result._rows())), *result._rows()]
    return next((row for row in rows if row.chan_min), rows[0])


def _tails(ax: Axes, result: RangesResult, top: int = shapes.BARS) -> None:
    usual = [row for row in result._rows() if row.quantized] or result._rows()
    noun = "quantized tensor" if usual[0].quantized else "tensor"
    distinct = {(row.min, row.max, row.elements): row for row in reversed(usual)}
    rows = shapes.most(distinct.values(), "max_sigmas", top)
    tails = [row.max_sigmas for row in rows]
    shapes.bars(ax, [row.name for row in rows], tails, [f"{tail:.1f}σ" for tail in tails])
    subtitle = f"{shapes.some_of(len(rows), len(usual), noun)}. Longer is worse."
    across = "farthest value from the mean (standard deviations)"
    canvas.finish(ax, "The longest tails", subtitle, x=across)


_NONE = "No tensor has channels."
PLOTS = {
    "histogram": Plot(draw_histogram, _longest_tail, has=lambda result: result._rows()),
    "channels": Plot(
        draw_channels,
        _longest_tail,
        has=lambda r: any(t.chan_min for t in r._rows()),
        lacking=_NONE,
    ),
    "activations": Plot(_activations, wide=True, has=lambda result: result.activations),
    "weights": Plot(_weights, has=lambda result: result.weights),
    "tails": Plot(_tails, has=lambda result: shapes.most(result._rows(), "max_sigmas")),
}
