"""The small charts in a row's details, in the form that `charts.js` draws.

| key | meaning |
|---|---|
| `title`, `remark` | the words above and below |
| `high`, `low` | the two ends of each bar. Without `low`, bars start at zero |
| `ends`, `labels` | the values at the left and the right edge, and the texts below the chart |
| `bins` | the values that the bars span, if that is less than `ends` |
| `log` | the heights are logarithmic |
| `joined` | how many channels each bar stands for |
| `level` | a line across the chart: its `value` and its `label` |
| `rules` | upright lines, at these values |
| `zeros` | the height of a bar of its own at zero |
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qanalyze.report.formats import count, in_decibels, number, percent, plural
from qanalyze.report.terminal import printable
from qanalyze.results.ranges import HistogramBins
from qanalyze.results.stats import NodeRow, StatsResult

_WORST_CHANNELS = 5
_MOST_CHANNELS = 0.9
"""If a greater share of the channels is worse than the whole tensor, the chart says why."""
_MOST_STRETCH = 8
"""A quantizer's end that lies over this many times the values' span away would dwarf them."""

Chart = dict[str, Any]
Values = Sequence[float | None]


def charts(result: Any, row: Any, bars: int) -> Iterator[Chart]:
    """Those that the row has figures for. Each has at most `bars` bars."""
    if len(getattr(row, "chan_qsnr", None) or ()) > 1 and row.qsnr != math.inf:
        yield _channel_qsnr(row, bars)
    if len(getattr(row, "chan_min", None) or ()) > 1 and row.chan_max:
        yield {
            **_over_channels("Range of each channel", row, len(row.chan_min), bars),
            "low": _downsampled(row.chan_min, bars, min),
            "high": _downsampled(row.chan_max, bars, max),
        }
    if (bins := getattr(row, "histogram", None)) and bins.counts:
        if hasattr(row, "centroids"):
            yield _with_centroids(row, bars)
        else:
            yield _with_quantizer("Values", bins, row.quant_min, row.quant_max, bars)
    if isinstance(result, StatsResult):
        yield from _node_histograms(result, row, bars)


def _channel_qsnr(row: Any, bars: int) -> Chart:
    known = sorted((value, at) for at, value in enumerate(row.chan_qsnr) if value is not None)
    worst = (f"{at} ({in_decibels(value)})" for value, at in known[:_WORST_CHANNELS])
    chart = {
        **_over_channels("QSNR of each channel (dB)", row, len(row.chan_qsnr), bars),
        "high": _downsampled(row.chan_qsnr, bars, min),
        "remark": f"Worst channels: {', '.join(worst)}.",
    }
    if row.qsnr is not None and math.isfinite(row.qsnr):
        label = f"whole tensor: {in_decibels(row.qsnr)}"
        chart["level"] = {"value": _short(row.qsnr), "label": label}
        if sum(value < row.qsnr for value, _ in known) > _MOST_CHANNELS * len(known):
            chart["remark"] += " A few channels with large values lift the whole tensor's figure."
    return chart


def _over_channels(title: str, row: Any, channels: int, bars: int) -> Chart:
    joined = -(-channels // bars)
    grouped = f"; each bar is the worst of {joined}" if joined > 1 else ""
    labels = ["0", f"channel (axis {row.chan_axis}){grouped}", count(channels - 1)]
    return {"title": title, "ends": [0, channels], "labels": labels, "joined": joined}


def _node_histograms(result: StatsResult, row: NodeRow, bars: int) -> Iterator[Chart]:
    """The float values that a node's quantizers round, and those of its output."""
    known = result.histogram_samples
    samples = "a few of the samples" if known is None else f"all {plural(known, 'sample')}"
    quantizers = [result.quantizers[at] for at in row.quantizers]
    for quantizer in quantizers:
        if bins := quantizer.histogram or result.histograms.get(quantizer.tensor):
            side = "Output" if quantizer.tensor == row.tensor else "Input"
            title = f"{side} {printable(quantizer.tensor)}"
            chart = _with_quantizer(title, bins, quantizer.low, quantizer.high, bars, samples)
            if quantizer.histogram:
                chart["remark"] += (
                    " The values are as the quantizer gets them: after any rescaling of channels,"
                    " and cut off where later nodes no longer tell them apart."
                )
            yield chart
    is_shown = any(quantizer.tensor == row.tensor for quantizer in quantizers)
    if not is_shown and (bins := result.histograms.get(row.tensor)):
        yield _with_quantizer(f"Output {printable(row.tensor)}", bins, None, None, bars, samples)


def _with_quantizer(
    title: str,
    bins: HistogramBins,
    low: float | None,
    high: float | None,
    bars: int,
    samples: str = "",
) -> Chart:
    """A histogram with its zeros, and the ends of the quantizer if it has fixed ones."""
    total = sum(bins.counts) + bins.zeros
    remark = plural(total, "float value") + (f", of {samples}." if samples else ".")
    if bins.zeros:
        remark += f" The green bar is the {percent(bins.zeros / total)} that are exactly zero."
    start, width = (bins.start, bins.width) if any(bins.counts) else (-1.0, 2.0)
    reach = _MOST_STRETCH * max(abs(start), abs(start + width * len(bins.counts)))
    rules = []
    if low is not None and high is not None:
        rules = [end for end in (low, high) if abs(end) <= reach]
        where = "the red lines" if len(rules) == 2 else "far beyond the chart"
        remark += f" The quantizer spans {number(low)} to {number(high)}: {where}."
    chart = _histogram(title, bins.counts, start, width, bars, rules, has_zeros=bins.zeros > 0)
    return chart | {"zeros": bins.zeros, "remark": remark}


def _with_centroids(row: Any, bars: int) -> Chart:
    bins, centroids = row.histogram, row.centroids or []
    width = (bins.high - bins.low) / len(bins.counts)
    chart = _histogram("Values", bins.counts, bins.low, width, bars, centroids)
    return chart | {"remark": "The red lines are the centroids." if centroids else ""}


def _histogram(
    title: str,
    counts: Sequence[int],
    start: float,
    width: float,
    bars: int,
    rules: Sequence[float],
    *,
    has_zeros: bool = False,
) -> Chart:
    """The axis is wide enough for the bins, the rules and any zeros."""
    heights = _downsampled(counts, bars, sum)
    span = [start, start + width * len(heights) * -(-len(counts) // bars)]
    shown = [*span, *rules, 0] if has_zeros else [*span, *rules]
    ends = [min(shown), max(shown)]
    return {
        "title": f"{title}: counts on a logarithmic axis",
        "ends": [_short(end, 5) for end in ends],
        "labels": [number(ends[0]), "value", number(ends[1])],
        "bins": [_short(end, 5) for end in span],
        "log": True,
        "high": heights,
        "rules": [_short(rule, 5) for rule in rules],
    }


def _downsampled(
    values: Values, bars: int, join: Callable[[list[float]], float]
) -> list[float | str | None]:
    step = -(-len(values) // bars)
    groups = (values[start : start + step] for start in range(0, len(values), step))
    known = ([value for value in group if value is not None] for group in groups)
    return [_short(join(group)) if group else None for group in known]


def _short(value: float, digits: int = 3) -> float | str | None:
    """A short number for strict JSON. JavaScript's Number() reads the infinite ones."""
    if math.isnan(value):
        return None
    if math.isinf(value):
        return str(value).replace("inf", "Infinity")
    return value if isinstance(value, int) else float(f"{value:.{digits}g}")
