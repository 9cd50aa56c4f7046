"""The charts that several kinds of result draw."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from qanalyze.errors import OptionError
from qanalyze.report.formats import in_decibels, plural, signed, size
from qanalyze.report.plots import canvas
from qanalyze.report.plots.canvas import BLUE, GREEN, GREY, RED, Decibels, Figure, Plot, Style

T = TypeVar("T")
BARS = 10
BAR_HEIGHT = 0.3
_TEXT_RISE = 0.22
_FEWEST_SLOTS = 5
_ROW_CHARACTERS = 70
_MOST_STEPS = 1024
_MOST_MARKERS = 500


def least(rows: Iterable[T], key: Callable[[T], Figure], top: int = BARS) -> list[T]:
    """The `top` rows with the lowest figures. A row without one is left out."""
    if type(top) is not int or top < 1:
        raise OptionError(f"top is {top!r}. Give a number of rows, 1 or more.")
    known = [(figure, row) for row in rows if (figure := key(row)) is not None]
    known = [pair for pair in known if not math.isnan(pair[0])]
    return [row for _, row in sorted(known, key=lambda pair: pair[0])[:top]]


def most(rows: Iterable[T], key: str, top: int = BARS) -> list[T]:
    """The `top` rows with the highest values of an attribute."""
    return least(rows, lambda row: (figure := getattr(row, key)) and -figure, top)


def some_of(shown: int, total: int, noun: str, which: str = "worst") -> str:
    """Such as "The worst 10 of 37 nodes"."""
    every = plural(total, noun)
    return f"The {which} {shown} of {every}" if shown < total else every


def name_rows(ax: Axes, names: Sequence[str], figures: Sequence[str]) -> NDArray[Any]:
    """Write each name above its bar, where it has the whole width. Gives the bars' places."""
    places = np.arange(len(names), dtype=float)
    room = min(_ROW_CHARACTERS - max(map(len, figures), default=0), canvas.NAME_LENGTH)
    ax.set_yticks(places - _TEXT_RISE, canvas.shorten(names, room), ha="left", va="bottom")
    ax.tick_params(axis="y", pad=-1, length=0)
    spare = max(_FEWEST_SLOTS - len(names), 0) / 2
    ax.set_ylim(len(names) - 0.5 + spare, -0.8 - spare)
    ax.grid(visible=False)
    style: Style = {"ha": "right", "va": "bottom", "fontsize": canvas.SMALL}
    for place, figure in zip(places, figures, strict=True):
        ax.text(1, place - _TEXT_RISE, figure, transform=ax.get_yaxis_transform(), **style)
        track = place - BAR_HEIGHT / 2, place + BAR_HEIGHT / 2
        ax.axhspan(*track, color=GREY, alpha=0.1, linewidth=0)
    return places


def bars(
    ax: Axes, names: Sequence[str], values: Iterable[Figure], figures: Sequence[str], **style: Any
) -> NDArray[Any]:
    """Ranked bars from zero. An infinite one fills its row, and its figure says so."""
    places, known = name_rows(ax, names, figures), canvas.floats(values)
    finite = known[np.isfinite(known)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    high = (high if high > low else 1.0) * (1.15 if np.isposinf(known).any() else 1)
    ax.barh(places, np.clip(known, low, high), BAR_HEIGHT, **{"color": BLUE, **style})
    ax.set_xlim(low, high)
    return places


def decibel_label(value: Figure) -> str:
    """A QSNR with its unit, and a true minus sign on −∞."""
    return in_decibels(value).replace("-∞", "−∞")


def qsnr_bars(
    ax: Axes,
    names: Sequence[str],
    values: Sequence[Figure],
    remarks: Sequence[str] = (),
    **style: Any,
) -> None:
    """Ranked bars of QSNR, each with its figure and any remark."""
    places = name_rows(ax, names, _remarked([decibel_label(value) for value in values], remarks))
    lengths = Decibels(ax, values, "x", zero=True).place(values)
    for bar in ax.barh(places, lengths, BAR_HEIGHT, **{"color": BLUE, **style}):
        bar.set(edgecolor=bar.get_facecolor(), linewidth=1, clip_on=False)  # so that 0 dB shows


def gain_bars(ax: Axes, rows: Sequence[Any], remarks: Sequence[str] = ()) -> None:
    """Ranked bars of each row's `gain` in dB."""
    names, gains = [row.name for row in rows], [row.gain for row in rows]
    figures = [f"{signed(gain)} dB".replace("inf", "∞") for gain in gains]
    bars(ax, names, gains, _remarked(figures, remarks), color=GREEN)


def _remarked(figures: list[str], remarks: Sequence[str]) -> list[str]:
    return [f"{a}, {b}" for a, b in zip(remarks, figures, strict=True)] if remarks else figures


def size_plot(key: str, noun: str) -> Plot:
    """Bars of a result's largest tensors, whose bytes are in the attribute `key`."""

    def draw(ax: Axes, result: Any, top: int = BARS) -> None:
        rows = most(result.tensors, key, top)
        lengths = [getattr(row, key) for row in rows]
        bars(ax, [row.name for row in rows], lengths, [size(length) for length in lengths])
        canvas.unit_ticks(ax.xaxis, "B")
        subtitle = some_of(len(rows), len(result.tensors), noun, "largest")
        canvas.finish(ax, f"Bytes in each {noun}", subtitle, x="size (bytes)")

    return Plot(draw, has=lambda result: result.tensors)


def trace(ax: Axes, scale: Decibels, x: Any, values: Sequence[Figure], **style: Any) -> None:
    """A line of QSNR that breaks at infinite values, which get triangles."""
    x, places = np.asarray(x), scale.place(values)
    beyond = (places == scale.top) | (places == scale.bottom)
    size = canvas.dot_size(len(places))
    usual: Style = {"marker": "o", "markersize": 0.6 * size, "linewidth": 0.35 * size}
    usual |= {"color": BLUE, **style}
    if len(places) > _MOST_MARKERS and usual["linewidth"]:  # mark only what no line reaches
        gap = np.pad(beyond | np.isnan(places), 1, constant_values=True)
        usual["markevery"] = gap[:-2] & gap[2:]
    (line,) = ax.plot(x, np.where(beyond, np.nan, places), **usual)
    mark: Style = {"color": line.get_color(), "markersize": size, "mew": 0}
    for end, marker, alpha in ((scale.top, "^", 0.75), (scale.bottom, "v", 1.0)):
        if (there := places == end).any():
            ax.plot(x[there], places[there], marker, alpha=alpha, **mark)


def envelope(
    low: NDArray[Any], high: NDArray[Any], groups: int = _MOST_STEPS
) -> tuple[int, NDArray[Any], NDArray[Any]]:
    """Downsample to at most `groups` points: the group size, and each group's extremes."""
    joined = -(-len(low) // groups)
    starts = np.arange(0, len(low), joined)
    return joined, np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)


def spans(ax: Axes, low: NDArray[Any], high: NDArray[Any], **style: Any) -> None:
    """A bar from `low` to `high` at each index. Among many, a lone extreme still shows."""
    length = len(low)
    joined, low, high = envelope(low, high)
    width = min(9.0, max(0.7, 0.5 * 72 * ax.bbox.width / ax.figure.dpi / len(low)))
    ax.vlines(np.arange(len(low)) * joined, low, high, linewidth=width, **{"color": BLUE, **style})
    ax.set_xlim(-0.5 - 0.01 * length, 1.01 * length - 0.5)
    canvas.whole_ticks(ax.xaxis)


def channel_qsnr(ax: Axes, row: Any, noun: str = "channel") -> None:
    """The QSNR of each channel, against that of the whole tensor."""
    if not row.chan_qsnr:
        raise canvas.NothingToDraw(row.name, f"has no figures by {noun}")
    values = canvas.floats(row.chan_qsnr)
    joined, values, _ = envelope(values, values, 4 * _MOST_STEPS)
    x = np.arange(len(values)) * joined
    scale = Decibels(ax, [*values, row.qsnr])
    label = f"each {noun}" if joined == 1 else f"the worst of each {joined} {noun}s"
    style: Style = {"linewidth": 0, "markersize": canvas.dot_size(len(x)), "mew": 0}
    trace(ax, scale, x, list(values), label=label, **style)
    whole = f"all together, {decibel_label(row.qsnr)}"
    ax.axhline(scale.at(row.qsnr), color=RED, linewidth=1.2, label=whole)
    canvas.whole_ticks(ax.xaxis)
    for index, value in least(enumerate(row.chan_qsnr), lambda pair: pair[1], 1):
        if value is not None and value < np.nanmax(values):
            canvas.point_out(ax, f"{noun} {index}: {decibel_label(value)}", index, scale.at(value))
    across = f"{noun} (axis {row.chan_axis})"
    canvas.finish(ax, f"Error by {noun}", canvas.short(row.name, 75), x=across, y="QSNR (dB)")


def histogram(ax: Axes, start: float, width: float, counts: Sequence[int], **style: Any) -> None:
    """Counts on a logarithmic axis, so that a lone outlier shows."""
    edges = start + width * np.arange(len(counts) + 1)
    usual: Style = {"fill": True, "color": BLUE, "alpha": 0.75, "linewidth": 0, "baseline": 0.5}
    ax.stairs(np.maximum(counts, 0.5), edges, **usual | style)
    ax.set_yscale("log")
    ax.set_ylim(0.5, 2 * max(5, *counts))
    canvas.unit_ticks(ax.yaxis)
