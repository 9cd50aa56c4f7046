"""The plots of `stats` and `compare`."""

import math

import numpy as np
from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.blocks import BLOCKS
from qanalyze.report.plots.canvas import BLUE, GREY, RED, Decibels, Plot, Style
from qanalyze.report.plots.quantize import WEIGHTS
from qanalyze.results.stats import NodeRow, StatsResult

ALONG_THE_GRAPH = "step along the graph"


def _ranking_qsnr(row: NodeRow) -> float | None:
    """A node's local QSNR, or else its accumulated one. None if it adds no error."""
    figure = row.qsnr if row.local_qsnr is None else row.local_qsnr
    return None if figure == math.inf else figure


def _has_local(result: StatsResult) -> bool:
    return any(row.local_qsnr is not None for row in result.nodes)


def _ranked(result: StatsResult, top: int) -> list[NodeRow]:
    rows = [row for row in result.nodes if row.local_qsnr is not None] or result.nodes
    return shapes.least(rows, _ranking_qsnr, top)


def _along(ax: Axes, result: StatsResult) -> None:
    rows = result.nodes
    steps = np.array([row.step for row in rows])
    total = [row.qsnr for row in rows]
    local = [None if row.local_qsnr == math.inf else row.local_qsnr for row in rows]
    scale = Decibels(ax, [*total, *local])
    shapes.trace(ax, scale, steps, total, color=BLUE, label="total: all error up to there")
    subtitle = "Lower is worse."
    if any(figure is not None for figure in local):
        size = canvas.dot_size(len(rows)) * 0.9
        style: Style = {"color": RED, "linewidth": 0, "marker": "D", "markersize": size, "mew": 0}
        shapes.trace(ax, scale, steps, local, label="local: the node's own error", **style)
        if exact := sum(row.local_qsnr == math.inf for row in rows):
            share = f"{exact:,} of {len(rows):,}"
            subtitle += f" A node that adds no error has no local mark ({share})."
    canvas.whole_ticks(ax.xaxis)
    for row in _ranked(result, 1):
        canvas.point_out(ax, canvas.short(row.name), row.step, scale.at(_ranking_qsnr(row)))
    canvas.finish(ax, "Error along the graph", subtitle, x=ALONG_THE_GRAPH, y="QSNR (dB)")


def _nodes(ax: Axes, result: StatsResult, top: int = shapes.BARS) -> None:
    rows, local = _ranked(result, top), _has_local(result)
    names, figures = [row.name for row in rows], [_ranking_qsnr(row) for row in rows]
    shapes.qsnr_bars(ax, names, figures, color=RED if local else BLUE)
    title = "Nodes that add the most error" if local else "Nodes with the most error"
    subtitle = f"{shapes.some_of(len(rows), len(result.nodes), 'node')}. Shorter is worse."
    canvas.finish(ax, title, subtitle, x=f"{'local' if local else 'total'} QSNR (dB)")


def _worst_row(result: StatsResult) -> NodeRow:
    """The worst row that has channels."""
    rows = [*_ranked(result, len(result.nodes)), *result.nodes]
    return next(row for row in rows if row.chan_qsnr)


def _offsets(ax: Axes, row: NodeRow) -> None:
    if not row.chan_err:
        raise canvas.NothingToDraw(row.name, "has no figures by channel")
    offsets = canvas.floats(row.chan_err)
    share = "" if row.offset_share is None else f": {row.offset_share:.0%} of the squared error"
    shapes.spans(ax, np.minimum(offsets, 0), np.maximum(offsets, 0), label=f"offsets{share}")
    ax.axhline(0, color=GREY, linewidth=0.7)
    across, up = f"channel (axis {row.chan_axis})", "mean of float − quantized"
    canvas.finish(ax, "Mean error by channel", canvas.short(row.name, 75), x=across, y=up)


def _has_channels(result: StatsResult) -> bool:
    return any(row.chan_qsnr for row in result.nodes)


_NO_CHANNELS = "No node has figures by channel."
PLOTS = {
    "qsnr": Plot(_along, wide=True, has=lambda r: r.nodes, lacking="No node was measured."),
    "blocks": BLOCKS,
    "nodes": Plot(_nodes, has=lambda r: _ranked(r, 1), lacking="No node adds error."),
    "weights": WEIGHTS,
    "channels": Plot(shapes.channel_qsnr, _worst_row, has=_has_channels, lacking=_NO_CHANNELS),
    "offsets": Plot(_offsets, _worst_row, has=_has_channels, lacking=_NO_CHANNELS),
}
