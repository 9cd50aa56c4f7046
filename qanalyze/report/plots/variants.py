"""The plot of a folder's variants."""

from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import Plot
from qanalyze.results.variants import VariantsResult


def _variants(ax: Axes, result: VariantsResult) -> None:
    rows = result.variants
    shapes.qsnr_bars(ax, [row.name for row in rows], [row.qsnr for row in rows])
    canvas.finish(ax, "Variants side by side", "Longer is better.", x="the verdict's QSNR (dB)")


PLOTS = {"variants": Plot(_variants, has=lambda result: result.variants)}
