"""The plots of `validate`."""

import numpy as np
from matplotlib.axes import Axes

from qanalyze.report.formats import number
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import BLUE, GREY, RED, Plot
from qanalyze.report.views.validate import distance_of, figure
from qanalyze.results.validate import Changed, ValidateResult


def _answer(result: ValidateResult, value: float) -> str:
    classes = result.classes or []
    known = result.task == "classification" and 0 <= value < len(classes)
    return canvas.short(classes[int(value)], 18) if known else f"{value:.5g}"


def _described(result: ValidateResult, row: Changed) -> str:
    text = canvas.short(row.file, 24) if row.file else f"sample {row.sample}"
    if row.reference is not None and row.candidate is not None:
        before, after = _answer(result, row.reference), _answer(result, row.candidate)
        text += f": stays {before}" if before == after else f": {before} → {after}"
    return text if row.label is None else f"{text} (label {_answer(result, row.label)})"


def _changed(ax: Axes, result: ValidateResult, top: int = shapes.BARS) -> None:
    rows = shapes.most(result.changed, "distance", top)
    names, distances = [_described(result, row) for row in rows], [row.distance for row in rows]
    colours = [RED if row.flips else BLUE for row in rows]
    shapes.bars(ax, names, distances, [number(d) for d in distances], color=colours)
    subtitle = shapes.some_of(len(rows), result.samples, "sample") + "."
    subtitle += " Red: the prediction changed." * any(row.flips for row in rows)
    across = f"distance from the float output ({distance_of(result)})"
    canvas.finish(ax, "The samples that changed most", subtitle, x=across)


def _distances(ax: Axes, result: ValidateResult) -> None:
    distances = canvas.floats(result.distance_quantiles)
    shares, finite = np.linspace(0, 100, len(distances)), np.isfinite(distances)
    ax.plot(shares[finite], distances[finite], color=BLUE, linewidth=1.6)
    ax.fill_between(shares[finite], distances[finite], color=BLUE, alpha=0.12, linewidth=0)
    if not finite.all():
        ax.axvspan(shares[~finite][0], 100, color=RED, alpha=0.3, label="NaN or infinite")
    ax.set_xlim(0, 101)
    ax.set_ylim(bottom=0)
    subtitle = f"The median is {number(distances[len(distances) // 2])}."
    across = "samples, from the least changed (%)"
    canvas.finish(ax, "Change over all samples", subtitle, x=across, y=distance_of(result))


def _metrics(ax: Axes, result: ValidateResult) -> None:
    """Each change relative to its float figure, as metrics differ in their units."""
    scores = [score for score in result.metrics if score.reference and np.isfinite(score.reference)]
    figures = [f"{figure(s, s.reference)} → {figure(s, s.candidate)}" for s in scores]
    places = shapes.name_rows(ax, [score.title for score in scores], figures)
    for place, score in zip(places, scores, strict=True):
        ends = 100 * canvas.floats([score.low, score.change, score.high]) / abs(score.reference)
        colour = RED if score.drop > 0 else BLUE
        ax.plot(ends, [place] * 3, "o-", color=colour, linewidth=2, markevery=[1], markersize=6)
    ax.vlines(0 * places, places - shapes.BAR_HEIGHT / 2, places + shapes.BAR_HEIGHT / 2, GREY)
    subtitle = "With 95% intervals. One that crosses 0 is within chance."
    canvas.finish(ax, "Change in each metric", subtitle, x="change (% of the float figure)")


PLOTS = {
    "changed": Plot(_changed, has=lambda result: result.changed, lacking="No sample changed."),
    "distances": Plot(_distances, has=lambda result: result.distance_quantiles),
    "metrics": Plot(_metrics, has=lambda result: any(s.reference for s in result.metrics)),
}
