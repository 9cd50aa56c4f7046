"""The plot of a folder's variants."""

from matplotlib.axes import Axes

from qanalyze.report.formats import MISSING
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import Plot
from qanalyze.results.variants import VariantsResult


def _variants(ax: Axes, result: VariantsResult) -> None:
    rows = result.variants
    headlines = [row.verdict.headline for row in rows]
    if not any(row.qsnr is not None for row in rows) and any(headlines):
        rates = [None if headline is None else headline.value for headline in headlines]
        figures = [MISSING if rate is None else f"{rate:.1%}" for rate in rates]
        shapes.bars(ax, [row.name for row in rows], rates, figures)
        canvas.finish(ax, "Variants side by side", "Shorter is better.", x="word error rate")
        return
    shapes.qsnr_bars(ax, [row.name for row in rows], [row.qsnr for row in rows])
    canvas.finish(ax, "Variants side by side", "Longer is better.", x="the verdict's QSNR (dB)")


PLOTS = {"variants": Plot(_variants, has=lambda result: result.variants)}
