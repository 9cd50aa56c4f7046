"""The plots of schemes side by side."""

from matplotlib.axes import Axes

from qanalyze.report.formats import size
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import Decibels, Plot
from qanalyze.report.plots.stats import ALONG_THE_GRAPH
from qanalyze.results.schemes import SchemesResult


def _schemes(ax: Axes, result: SchemesResult) -> None:
    rows = result._rows()
    colours = [canvas.series(index)["color"] for index in range(len(rows))]
    shapes.qsnr_bars(ax, [r.name for r in rows], [r.output_qsnr for r in rows], color=colours)
    canvas.finish(ax, "Schemes side by side", "Longer is better.", x="output QSNR (dB)")


def _size(ax: Axes, result: SchemesResult) -> None:
    rows = result._rows()
    scale = Decibels(ax, [row.output_qsnr for row in rows])
    for index, row in enumerate(rows):
        point = canvas.floats([row.bytes_after]), scale.place([row.output_qsnr])
        ax.plot(*point, linewidth=0, markersize=7, label=row.name, **canvas.series(index))
    whole = result.results[0].bytes_before
    ax.axvline(whole, color=canvas.GREY, linestyle=":", label=f"float, {size(whole)}")
    ax.set_xlim(left=0)
    canvas.unit_ticks(ax.xaxis, "B")
    canvas.finish(ax, "Size against quality", x="file size (bytes)", y="output QSNR (dB)")


def _along(ax: Axes, result: SchemesResult) -> None:
    scale = Decibels(ax, [row.qsnr for run in result.results for row in run.nodes])
    for index, (scheme, run) in enumerate(zip(result._rows(), result.results, strict=True)):
        steps, figures = [row.step for row in run.nodes], [row.qsnr for row in run.nodes]
        shapes.trace(ax, scale, steps, figures, label=scheme.name, **canvas.series(index))
    canvas.whole_ticks(ax.xaxis)
    canvas.finish(ax, "Error along the graph", x=ALONG_THE_GRAPH, y="accumulated QSNR (dB)")


PLOTS = {
    "schemes": Plot(_schemes, has=lambda result: result.results),
    "size": Plot(_size, has=lambda result: result.results),
    "qsnr": Plot(_along, wide=True, has=lambda result: result.results),
}
