"""The plot of `quantize`."""

from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import GREEN, Plot
from qanalyze.results.quantize import QuantizeResult
from qanalyze.results.stats import StatsResult


def _weights(ax: Axes, result: QuantizeResult | StatsResult, top: int = shapes.BARS) -> None:
    rows = shapes.least(result.weights, lambda row: row.qsnr, top)
    shapes.qsnr_bars(ax, [row.name for row in rows], [row.qsnr for row in rows], color=GREEN)
    subtitle = f"{shapes.some_of(len(rows), len(result.weights), 'weight')}. Shorter is worse."
    canvas.finish(ax, "Weights that lose the most", subtitle, x="QSNR (dB)")


WEIGHTS = Plot(_weights, has=lambda result: result.weights, lacking="No weight was quantized.")
PLOTS = {"weights": WEIGHTS}
