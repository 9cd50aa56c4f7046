"""What all plots share: colours, headings, names, and a dB axis that has room for infinity."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation
from numpy.typing import NDArray

from qanalyze.report.terminal import printable

# Okabe and Ito's colours, which stay apart under every common kind of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")
BLUE, RED, GREEN, ORANGE, _, SKY = COLOURS
GREY = "#7b8491"
"""Legible on both light and dark backgrounds."""
SMALL, NORMAL, LARGE = 8.0, 9.0, 10.5
"""Font sizes in points."""
NAME_LENGTH = 60

_MARKERS = "osD^vPX"
_LINE_POINTS = 14
_LEGEND_CHARACTERS = 72
_LEAST_SPAN_DB = 4.0
_NOISE_DB = 100.0
"""Above this, an error is float rounding, and would flatten the figures that matter."""

Figure = float | None
Style = dict[str, Any]
RED_DASHES: Style = {"color": RED, "linewidth": 1.2, "linestyle": "--"}
GREY_DASHES: Style = {"color": GREY, "linewidth": 1, "linestyle": "--"}


class NothingToDraw(Exception):
    """Raised by a plot whose row lacks the figures. The reason is written across the axes."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{short(name, 40)} {reason}.")


@dataclass(frozen=True)
class Plot:
    """One plot of a kind of result."""

    draw: Callable[..., None]
    """Takes the axes, the result, and the user's keywords."""
    usual_row: Callable[[Any], Any] | None = None
    """If set, `draw` takes one row in place of the result: this one, unless the user names one."""
    wide: bool = False
    has: Callable[[Any], object] = lambda result: True
    """Whether the result has anything to show in it."""
    lacking: str = "There is nothing to plot."
    """Written across the axes when `has` is false."""


def series(index: int) -> Style:
    """A colour and a marker, so that series differ by more than their colour."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def floats(values: Iterable[Figure]) -> NDArray[Any]:
    """An array in which a missing figure is NaN."""
    return np.array(list(values), np.float64)


def short(name: str, length: int = NAME_LENGTH) -> str:
    """A printable name, with its middle left out if it is too long."""
    name = printable(name)
    head = length // 3
    return name if len(name) <= length else f"{name[:head]}…{name[head + 1 - length :]}"


def shorten(names: Sequence[str], length: int = NAME_LENGTH) -> list[str]:
    """Short names that still differ: long ones first lose what they have in common."""
    long = [name for name in dict.fromkeys(names) if len(name) > length]
    if len(long) < 2:
        return [short(name, length) for name in names]
    start = len(re.sub(r"[^\W_]{1,12}$", "", commonprefix(long)))  # noqa: RUF071
    shared_end = commonprefix([name[start:][::-1] for name in long])  # noqa: RUF071
    end = max(len(shared_end) - length // 3, 0)
    cores = {n: "…" * (start > 0) + n[start : len(n) - end] + "…" * (end > 0) for n in long}
    return [short(cores.get(name, name), length) for name in names]


def dot_size(count: int) -> float:
    """A marker size in points that leaves this many markers distinct."""
    return 5.0 if count <= 60 else 3.6 if count <= 500 else 2.2


def prepare(ax: Axes) -> None:
    """Give empty axes our look. The colour of text is left to the user's style."""
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(GREY)
    ax.tick_params(which="both", color=GREY, labelsize=SMALL, left=False)
    ax.grid(visible=False)
    ax.grid(axis="y", color=GREY, alpha=0.2, linewidth=0.7)
    ax.set_axisbelow(True)


def finish(ax: Axes, title: str, subtitle: str = "", *, x: str = "", y: str = "") -> None:
    """Name the axes, and stack the title, the subtitle and the legend above them."""
    ax.set_xlabel(x, fontsize=NORMAL)
    ax.set_ylabel(y, fontsize=NORMAL)
    height = 5
    handles, labels = ax.get_legend_handles_labels()
    if handles:
        room = _LEGEND_CHARACTERS * ax.bbox.width / ax.figure.dpi / 4.4
        columns = len(labels)
        if sum(len(label) + 6 for label in labels) > room:
            columns = max(1, int(room // (max(map(len, labels)) + 6)))
        legend = ax.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=columns,
            fontsize=SMALL,
            frameon=False,
            borderpad=0,
            borderaxespad=0.7,
            handlelength=1.4,
            handletextpad=0.5,
            columnspacing=1.5,
        )
        legend.set_in_layout(False)
        height += 3 + (_LINE_POINTS - 1) * math.ceil(len(labels) / columns)
    if subtitle:
        above = ScaledTranslation(0, (height + 2) / 72, ax.figure.dpi_scale_trans)
        style: Style = {"color": GREY, "fontsize": SMALL, "in_layout": False}
        ax.text(0, 1, subtitle, transform=ax.transAxes + above, **style)
        height += _LINE_POINTS
    ax.set_title(title, loc="left", fontsize=LARGE, fontweight="bold", pad=height + 2)


def point_out(ax: Axes, text: str, x: float, y: float) -> None:
    """Circle a point, and label it at the bottom of the axes, clear of the data."""
    ax.plot(x, y, "o", markersize=11, markerfacecolor="none", color=GREY)
    ax.autoscale_view()
    across, up = ax.transAxes.inverted().transform(ax.transData.transform((x, y)))
    foot = 0.035 if up > 0.09 else 0.13
    line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.7, "shrinkA": 0, "shrinkB": 6}
    ax.annotate("", (x, y), (across, foot), textcoords="axes fraction", arrowprops=line)
    style: Style = {"va": "center", "fontsize": SMALL, "in_layout": False}
    side, gap = ("right", -0.008) if across > 0.5 else ("left", 0.008)
    ax.text(across + gap, foot, text, transform=ax.transAxes, ha=side, **style)


def whole_ticks(axis: Axis) -> None:
    """Ticks for an axis that counts things."""
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))


def brief(value: float, unit: str = "") -> str:
    """A tick's number, as in 20k or 1.5 MB."""
    for prefix, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if factor <= abs(value) < 1000 * factor:
            return f"{value / factor:.4g}{' ' * bool(unit)}{prefix}{unit}"
    return f"{value:.4g} {unit}".strip()


def unit_ticks(axis: Axis, unit: str = "") -> None:
    """Ticks in plain text. matplotlib's own would be mathtext on a logarithmic axis."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: brief(value, unit)))
    axis.set_minor_formatter(NullFormatter())
    if axis.get_scale() == "log":
        low, high = sorted(axis.get_view_interval())
        if high < 4 * low:
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        elif high < 200 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))


class Decibels:
    """An axis of QSNR. Each infinity that occurs gets a shaded band and a tick at that end."""

    def __init__(
        self, ax: Axes, values: Iterable[Figure], side: Literal["x", "y"] = "y", zero: bool = False
    ) -> None:
        """Set the limits and ticks of `ax` to cover `values`, and with `zero` also 0 dB."""
        known = floats(values)
        finite = known[np.isfinite(known)]
        noisy = finite > _NOISE_DB
        self._most = _NOISE_DB if 0 < noisy.sum() <= finite.size * 0.75 else math.inf
        finite = np.append(finite[finite <= self._most], [0.0] * zero)
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 60.0)
        spare = max(_LEAST_SPAN_DB - (high - low), 0) / 2
        low, high = low - spare * (not zero), high + spare
        span = high - low
        start, stop = (0 if zero and low == 0 else low - 0.14 * span), high + 0.08 * span
        band = 0.1 * (stop - start)
        self.bottom, self.top = start - band / 2, stop + band / 2
        """Where −∞ and ∞ are drawn."""
        usual = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(start, stop)
        steps = [float(tick) for tick in usual if start <= tick <= stop - band / 4]
        ticks = {tick: f"{tick:zg}".replace("-", "−") for tick in steps}
        shade = ax.axhspan if side == "y" else ax.axvspan
        if (self.place(known) == self.top).any():
            ticks[self.top] = "∞" if math.isinf(self._most) else f">{_NOISE_DB:g}"
            shade(stop, stop := stop + band, color=GREY, alpha=0.1, linewidth=0)
        if np.isneginf(known).any():
            ticks[self.bottom] = "−∞"
            shade(start, start := start - band, color=RED, alpha=0.12, linewidth=0)
        (ax.yaxis if side == "y" else ax.xaxis).set_ticks(list(ticks), list(ticks.values()))
        (ax.set_ylim if side == "y" else ax.set_xlim)(start, stop)

    def at(self, value: Figure) -> float:
        """Where on the axis one value goes."""
        return float(self.place([value])[0])

    def place(self, values: Iterable[Figure]) -> NDArray[Any]:
        """Where on the axis each value goes."""
        known = floats(values)
        places = np.where(np.isposinf(known) | (known > self._most), self.top, known)
        return np.where(np.isneginf(known), self.bottom, places)
