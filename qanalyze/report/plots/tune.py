"""The plots of `tune`."""

from matplotlib.axes import Axes

from qanalyze.report.formats import percent, plural, size
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import BLUE, GREY, RED, Decibels, Plot
from qanalyze.report.views.steps import active_steps, step_title
from qanalyze.results.tune import TuneResult


def _search(ax: Axes, result: TuneResult) -> None:
    target = result.settings.get("min_output_qsnr")
    target = None if target is None else float(target)
    chosen = result.search.output_qsnr
    scale = Decibels(ax, [target, chosen, *(trial.output_qsnr for trial in result.trials)])
    costs = 100 * canvas.floats(trial.cost for trial in result.trials)
    places = scale.place(trial.output_qsnr for trial in result.trials)
    ax.plot(costs, places, color=GREY, linewidth=0.8, alpha=0.5)
    for met, label, fill in ((False, "missed the target", "none"), (True, "met it", BLUE)):
        if at := [index for index, trial in enumerate(result.trials) if trial.met == met]:
            ax.plot(costs[at], places[at], "o", color=BLUE, markersize=5, mfc=fill, label=label)
    if target is not None:
        ax.axhline(scale.at(target), label=f"target, {target:g} dB", **canvas.GREY_DASHES)
    cost = 100 * result.cost / (result.cost_float or 1)
    ax.plot(cost, scale.place([chosen]), "D", color=RED, markersize=7, label="chosen")
    if result.trials:
        canvas.point_out(ax, "start", costs[0], places[0])
    subtitle = f"{plural(len(result.trials), 'model')} on the search samples, joined in order."
    across = "cost (% of the float model's)"
    canvas.finish(ax, "Quality against cost", subtitle, x=across, y="output QSNR (dB)")


def _curve(ax: Axes, result: TuneResult) -> None:
    points, target = result.curve, result.settings.get("min_output_qsnr")
    target = None if target is None else float(target)
    scale = Decibels(ax, [target, *(point.qsnr for point in points)])
    speeds, places = [p.speedup for p in points], scale.place(point.qsnr for point in points)
    ax.plot(speeds, places, color=GREY, linewidth=0.8, alpha=0.5)
    for at, (point, place) in enumerate(zip(points, places, strict=True)):
        if point.chosen:
            ax.plot(point.speedup, place, "D", color=RED, markersize=7, label="chosen")
        else:
            ax.plot(point.speedup, place, "o", color=BLUE, mfc=BLUE if point.met else "none")
        style: canvas.Style = {
            "textcoords": "offset points",
            "ha": "center",
            "fontsize": canvas.SMALL,
        }
        ax.annotate(size(point.bytes), (point.speedup, place), (0, 8 if at % 2 else -15), **style)
    ax.margins(x=0.08)
    if target is not None:
        ax.axhline(scale.at(target), label=f"target, {target:g} dB", **canvas.GREY_DASHES)
    ax.axvline(1, color=GREY, linewidth=0.8, label="float")
    subtitle = "The models that were timed, with their sizes. Hollow ones miss the target."
    across = "speed (times the float model's)"
    canvas.finish(ax, "Quality against speed", subtitle, x=across, y="QSNR (dB)")


def _steps(ax: Axes, result: TuneResult) -> None:
    steps = active_steps(result.steps)
    names, figures = [step_title(step) for step in steps], [step.output_qsnr for step in steps]
    costs = [f"cost {percent(step.cost)}" for step in steps]
    shapes.qsnr_bars(ax, names, figures, costs, color=[BLUE if s.kept else GREY for s in steps])
    subtitle = "Longer is better. Grey: nothing was kept."
    canvas.finish(ax, "The output after each step", subtitle, x="output QSNR (dB)")


def _changes(ax: Axes, result: TuneResult, top: int = shapes.BARS) -> None:
    rows = shapes.most(result.changes, "gain", top)
    shapes.gain_bars(ax, rows, [row.action for row in rows])
    subtitle = shapes.some_of(len(rows), len(result.changes), "change", "best")
    canvas.finish(ax, "The changes that help most", subtitle, x="expected gain, alone (dB)")


def _mix(ax: Axes, result: TuneResult) -> None:
    rows = result.mix
    figures = [f"{plural(row.nodes, 'node')}, {percent(row.share)}" for row in rows]
    shapes.bars(ax, [row.formats for row in rows], [100 * row.share for row in rows], figures)
    ax.set_xlim(0, 100)
    across = "share of the multiply-accumulates (%)"
    canvas.finish(ax, "The mix of formats", "Weights by activations.", x=across)


_NO_CHANGES = "Nothing was changed."
PLOTS = {
    "search": Plot(_search),
    "curve": Plot(_curve, has=lambda result: result.curve, lacking="No model was timed."),
    "steps": Plot(_steps, has=lambda result: result.steps),
    "changes": Plot(_changes, has=lambda r: shapes.most(r.changes, "gain"), lacking=_NO_CHANGES),
    "mix": Plot(_mix, has=lambda result: result.mix),
}
