"""The plot of several models under one command."""

from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import Plot
from qanalyze.results.parts import PartsResult


def _parts(ax: Axes, result: PartsResult) -> None:
    rows = result.parts
    shapes.qsnr_bars(ax, [row.name for row in rows], [row.qsnr for row in rows])
    canvas.finish(ax, "Each model's own outputs", "Longer is better.", x="the verdict's QSNR (dB)")


PLOTS = {"parts": Plot(_parts, has=lambda result: any(row.qsnr for row in result.parts))}
