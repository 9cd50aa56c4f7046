"""The plots of `inspect`."""

import numpy as np
from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, ranges, shapes
from qanalyze.report.plots.canvas import BLUE, GREY, Plot
from qanalyze.results.inspect import InspectedTensor, InspectResult


def _chosen(result: InspectResult, name: str | None, *, quantized: bool = False) -> InspectedTensor:
    """The named row. By default the node's output, or with `quantized` the last quantized row."""
    rounded = [row.name for row in result.tensors if quantized and row.quant_min is not None]
    row: InspectedTensor = result[name or [result.tensor, *rounded][-1]]
    return row


def _histogram(ax: Axes, result: InspectResult, name: str | None = None) -> None:
    ranges.draw_histogram(ax, _chosen(result, name, quantized=True))


def _channels(ax: Axes, result: InspectResult, name: str | None = None) -> None:
    ranges.draw_channels(ax, _chosen(result, name, quantized=True))


def _scatter(ax: Axes, result: InspectResult, name: str | None = None) -> None:
    row = _chosen(result, name)
    if not row.points:
        raise canvas.NothingToDraw(row.name, "has no finite values to compare")
    x, y = np.array(row.points).T
    ax.plot([x.min(), x.max()], [x.min(), x.max()], color=GREY, linewidth=0.8, label="no error")
    label = f"{len(x):,} elements" + ", the worst among them" * (len(x) < row.elements)
    ax.plot(x, y, "o", color=BLUE, markersize=2.8, alpha=0.6, mew=0, label=label)
    subtitle = f"{canvas.short(row.name)}: {shapes.decibel_label(row.qsnr)}"
    canvas.finish(ax, "Float against quantized", subtitle, x="float value", y="quantized value")


def _error(ax: Axes, result: InspectResult, name: str | None = None) -> None:
    row = _chosen(result, name)
    shapes.channel_qsnr(ax, row.name, row)


_DRAW = {"histogram": _histogram, "channels": _channels, "scatter": _scatter, "error": _error}
PLOTS = {kind: Plot(draw, has=lambda result: result.tensors) for kind, draw in _DRAW.items()}
