"""The plots of `compress-weights`."""

import math

import numpy as np
from matplotlib.axes import Axes

from qanalyze.report.formats import plural, size
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import BLUE, GREEN, GREY, RED, Decibels, Plot, Style
from qanalyze.results.compress import CompressedTensor, CompressResult, ElbowSearch

_MIN_SCALING_SHARE = 0.002
"""Tensors with a smaller share of the weights are mostly codebook, so the y limit ignores them."""
_NAMED_SHARE = 0.04
"""Tensors with this share of the weights are wide enough for a label."""


def _compressed(result: CompressResult) -> list[CompressedTensor]:
    return [row for row in result.tensors if row.skipped is None]


def _bytes(ax: Axes, result: CompressResult, top: int = shapes.BARS) -> None:
    rows = shapes.most(result.tensors, "bytes_before", top)
    figures = [
        f"kept, {size(row.bytes_before)}"
        if row.skipped
        else f"{size(row.bytes_before)} → {size(row.bytes_after)}"
        for row in rows
    ]
    names, before = [row.name for row in rows], [row.bytes_before for row in rows]
    places = shapes.bars(ax, names, before, figures, color=GREY, alpha=0.45, label="before")
    ax.barh(places, [row.bytes_after for row in rows], shapes.BAR_HEIGHT, color=BLUE, label="after")
    canvas.unit_ticks(ax.xaxis, "B")
    subtitle = shapes.some_of(len(rows), len(result.tensors), "tensor", "largest")
    canvas.finish(ax, "Bytes in each tensor", subtitle, x="size (bytes)")


def _bits(ax: Axes, result: CompressResult) -> None:
    rows = _compressed(result)
    weights = np.array([math.prod(row.shape) for row in rows])
    spent = 8 * np.array([row.bytes_after for row in rows]) / weights
    edges = np.append(0, weights.cumsum())
    sparse, odd = np.array([row.sparse for row in rows]), np.arange(len(rows)) % 2 == 1
    for label, colour, members in (("dense", BLUE, ~sparse), ("sparse", GREEN, sparse)):
        if members.any():
            style: Style = {"fill": True, "color": colour, "linewidth": 0}
            ax.stairs(spent * (members & ~odd), edges, alpha=0.55, label=label, **style)
            ax.stairs(spent * (members & odd), edges, alpha=0.3, **style)
    mean = float(np.average(spent, weights=weights))
    ax.axhline(mean, color=RED, linewidth=1.2, label=f"all together, {mean:.2f}")
    shares = weights / edges[-1]
    tallest = 1.06 * spent[shares >= min(_MIN_SCALING_SHARE, shares.max())].max()
    for at in np.flatnonzero(shares >= _NAMED_SHARE):
        name, middle = canvas.short(rows[at].name, 34), edges[at : at + 2].mean()
        turn = 0 if shares[at] > len(name) / 70 else 90
        ax.text(middle, 0.03 * tallest, name, rotation=turn, ha="center", fontsize=canvas.SMALL)
    ax.set(xlim=(0, edges[-1]), ylim=(0, tallest))
    canvas.unit_ticks(ax.xaxis)
    subtitle = "A block is a tensor, and its area is its size, table included."
    across = "compressed weights, in the model's order"
    canvas.finish(ax, "Bits in each tensor", subtitle, x=across, y="bits for each weight")


def _quality(ax: Axes, result: CompressResult, top: int = shapes.BARS) -> None:
    rows = shapes.least(_compressed(result), lambda row: row.qsnr, top)
    sizes = [plural(row.bits or 0, "bit") for row in rows]
    shapes.qsnr_bars(ax, [r.name for r in rows], [r.qsnr for r in rows], sizes, color=GREEN)
    subtitle = f"{shapes.some_of(len(rows), len(_compressed(result)), 'tensor')}. Shorter is worse."
    canvas.finish(ax, "Tensors that lose the most", subtitle, x="QSNR of the weights (dB)")


def _largest(result: CompressResult) -> CompressedTensor:
    """The largest row, among those with an elbow if any has one."""

    def interest(row: CompressedTensor) -> tuple[bool, bool, int]:
        return bool(row.search and row.search.elbow), bool(row.centroids), row.bytes_before

    rows = _compressed(result) or result.tensors
    return max(rows, key=interest)


def _centroids(ax: Axes, row: CompressedTensor) -> None:
    if row.histogram is None or not row.centroids:
        raise canvas.NothingToDraw(row.name, "has no codebook")
    low, high, counts = row.histogram.low, row.histogram.high, row.histogram.counts
    shapes.histogram(ax, low, (high - low) / len(counts), counts, alpha=0.5, label="weights")
    few = len(row.centroids) <= 32
    label = f"{plural(len(row.centroids), 'centroid')}, {shapes.decibel_label(row.qsnr)}"
    style: Style = {"color": RED, "linewidth": 1.0 if few else 0.8, "label": label}
    ax.vlines(row.centroids, 0, 1 if few else 0.12, transform=ax.get_xaxis_transform(), **style)
    across = "scaled weight" if "scales" in " ".join(row.method) else "weight"
    title = "Centroids over the weights"
    canvas.finish(ax, title, canvas.short(row.name, 75), x=across, y="weights in each bin")


def _searched_row(row: CompressedTensor) -> tuple[str, ElbowSearch]:
    """The subtitle and the search of a row."""
    if row.search is None:
        raise canvas.NothingToDraw(row.name, "was not searched")
    return canvas.short(row.name, 75), row.search


def _elbow(ax: Axes, row: CompressedTensor) -> None:
    subtitle, search = _searched_row(row)
    inertia = canvas.floats(search.inertia)
    positive = inertia[inertia > 0]
    floor = (positive.min() if positive.size else 1.0) / 10
    bits, places = np.array(search.bits), np.maximum(inertia, floor)
    ax.plot(bits, places, "o-", color=BLUE, markersize=4, markevery=list(inertia > 0))
    if (exact := inertia == 0).any():
        ax.plot(bits[exact], places[exact], "v", color=BLUE, label="no error at all")
    if search.elbow is not None:
        ring = search.elbow, places[search.bits.index(search.elbow)]
        ax.plot(*ring, "o", color=RED, markersize=11, markerfacecolor="none", label="elbow")
    why = "" if search.elbow else " (no elbow, so by QSNR)"
    label = f"chosen: {plural(search.clusters, 'level')}{why}"
    ax.axvline(math.log2(max(search.clusters, 1)), label=label, **canvas.RED_DASHES)
    ax.set_yscale("log")
    canvas.unit_ticks(ax.yaxis)
    canvas.whole_ticks(ax.xaxis)
    up = "inertia (sum of squared errors)"
    canvas.finish(ax, "Inertia and its elbow", subtitle, x="bits", y=up)


def _silhouette(ax: Axes, row: CompressedTensor) -> None:
    subtitle, search = _searched_row(row)
    ax.plot(search.counts, search.silhouette, "o-", color=BLUE, markersize=4)
    label = f"chosen: {plural(search.clusters, 'level')}"
    ax.axvline(max(search.clusters, 1), label=label, **canvas.RED_DASHES)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_ylim(min(0.4, *search.silhouette, 1) - 0.02, 1.03)
    up = "silhouette (1: distinct levels)"
    canvas.finish(ax, "Silhouette", subtitle, x="levels", y=up)


def _curve(ax: Axes, result: CompressResult) -> None:
    sizes, figures = [p.bytes for p in result.curve], [p.qsnr for p in result.curve]
    measured = result.output_qsnr if result.curve_of == "output" else None
    scale = Decibels(ax, [*figures, measured])
    shapes.trace(ax, scale, sizes, figures, marker="", linewidth=1.6, label="estimated")
    label = f"chosen: {size(result.bytes_after)}"
    ax.axvline(result.bytes_after, label=label, **canvas.RED_DASHES)
    if measured is not None:
        label = f"measured: {shapes.decibel_label(measured)}"
        ax.plot(result.bytes_after, scale.place([measured]), "D", color=RED, label=label)
    canvas.unit_ticks(ax.xaxis, "B")
    up = f"{result.curve_of} QSNR (dB)"
    canvas.finish(ax, "Size against quality", x="file size (bytes)", y=up)


def _searched(result: CompressResult) -> bool:
    return any(row.search for row in _compressed(result))


_NO_CURVE = "There is no curve without a budget: max_size or min_output_qsnr."
_NOTHING = "No tensor was compressed."
_NO_SEARCH = "There was no search. Compress with auto=True, or --auto."
PLOTS = {
    "bytes": Plot(_bytes, has=lambda result: result.tensors, lacking="There are no weights."),
    "bits": Plot(_bits, has=_compressed, lacking=_NOTHING),
    "curve": Plot(_curve, has=lambda result: result.curve, lacking=_NO_CURVE),
    "centroids": Plot(
        _centroids, _largest, has=lambda r: any(t.centroids for t in r.tensors), lacking=_NOTHING
    ),
    "qsnr": Plot(_quality, has=_compressed, lacking=_NOTHING),
    "elbow": Plot(_elbow, _largest, has=_searched, lacking=_NO_SEARCH),
    "silhouette": Plot(_silhouette, _largest, has=_searched, lacking=_NO_SEARCH),
}
