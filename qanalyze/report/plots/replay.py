"""The plots of `replay`."""

from matplotlib.axes import Axes

from qanalyze.report.formats import number, percent
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import BLUE, GREY, Plot
from qanalyze.results.replay import ReplayResult


def _times(ax: Axes, result: ReplayResult) -> None:
    names = [f"{row.name}{run}" for row in result.models for run in (", float", "")]
    seconds = [time for row in result.models for time in (row.float_seconds, row.seconds)]
    figures = [f"{number(time)} s" for time in seconds]
    shapes.bars(ax, names, seconds, figures, color=[GREY, BLUE])
    subtitle = "All calls, in the float run and in the quantized run."
    canvas.finish(ax, "The time in each model", subtitle, x="seconds")


def _lines(ax: Axes, result: ReplayResult) -> None:
    identical = {row.name: row.lines_identical for row in result.models}
    identical["all together"] = result.lines_identical
    changed = {name: 1 - share for name, share in identical.items() if share is not None}
    figures = [percent(share) for share in changed.values()]
    shapes.bars(ax, list(changed), [100 * share for share in changed.values()], figures)
    subtitle = "With each model swapped alone. Shorter is better."
    canvas.finish(ax, "The printed lines that change", subtitle, x="percent of the lines")


PLOTS = {
    "times": Plot(_times, has=lambda result: result.models, lacking="No model was timed."),
    "lines": Plot(
        _lines,
        has=lambda result: any(row.lines_identical is not None for row in result.models),
        lacking="This needs --one-at-a-time, and a program that prints.",
    ),
}
