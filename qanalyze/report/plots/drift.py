"""The plot that every verdict on streams has."""

from typing import Any

from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import BLUE, Decibels, Plot


def _drift(ax: Axes, result: Any) -> None:
    points = result.verdict.drift
    figures = [point.qsnr for point in points]
    scale = Decibels(ax, figures)
    steps = [point.step for point in points]
    shapes.trace(ax, scale, steps, figures, color=BLUE, label="what decides the answers")
    canvas.whole_ticks(ax.xaxis)
    subtitle = "Each model carries its own state. A falling line is drift."
    canvas.finish(ax, "Error against time", subtitle, x="step of the stream", y="QSNR (dB)")


DRIFT = Plot(
    _drift,
    has=lambda result: result.verdict and result.verdict.drift,
    lacking="No stream was run. Pass --state.",
)
