"""The plots of `inspect`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, ranges, shapes
from qanalyze.report.plots.canvas import BLUE, GREY, Plot
from qanalyze.results.inspect import InspectedTensor, InspectResult


def _output(result: InspectResult) -> Any:
    return result[result.tensor]


def _last_quantized(result: InspectResult) -> Any:
    """The last row that has a quantizer, or else the node's output."""
    rounded = [row for row in result.tensors if row.quant_min is not None]
    return rounded[-1] if rounded else _output(result)


def _scatter(ax: Axes, row: InspectedTensor) -> None:
    if not row.points:
        raise canvas.NothingToDraw(row.name, "has no finite values to compare")
    x, y = np.array(row.points).T
    ax.plot([x.min(), x.max()], [x.min(), x.max()], color=GREY, linewidth=0.8, label="no error")
    label = f"{len(x):,} elements" + ", the worst among them" * (len(x) < row.elements)
    ax.plot(x, y, "o", color=BLUE, markersize=2.8, alpha=0.6, mew=0, label=label)
    subtitle = f"{canvas.short(row.name)}: {shapes.decibel_label(row.qsnr)}"
    canvas.finish(ax, "Float against quantized", subtitle, x="float value", y="quantized value")


PLOTS = {
    "histogram": Plot(ranges.draw_histogram, _last_quantized, has=lambda result: result.tensors),
    "channels": Plot(ranges.draw_channels, _last_quantized, has=lambda result: result.tensors),
    "scatter": Plot(_scatter, _output, has=lambda result: result.tensors),
    "error": Plot(shapes.channel_qsnr, _output, has=lambda result: result.tensors),
}
