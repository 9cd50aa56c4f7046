"""The plots of `sensitivity`."""

from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import BLUE, GREY, ORANGE, Plot
from qanalyze.results.sensitivity import SensitivityResult

_BLAMED = {"activations": BLUE, "weights": ORANGE, None: GREY}


def _noun(result: SensitivityResult) -> str:
    return "group" if result.settings.get("group") else "node"


def _alone(ax: Axes, result: SensitivityResult, top: int = shapes.BARS) -> None:
    rows, noun = shapes.least(result.nodes, lambda row: row.output_qsnr, top), _noun(result)
    names, figures = [row.name for row in rows], [row.output_qsnr for row in rows]
    shapes.qsnr_bars(ax, names, figures, color=[_BLAMED[row.blame] for row in rows])
    for blame, colour in _BLAMED.items():
        if blame and any(row.blame == blame for row in rows):
            ax.plot([], [], "s", color=colour, label=f"through its {blame}")
    subtitle = f"{shapes.some_of(len(rows), len(result.nodes), noun)}. Shorter is worse."
    across = f"output QSNR with only this {noun} quantized (dB)"
    canvas.finish(ax, "What hurts the output", subtitle, x=across)


def _gain(ax: Axes, result: SensitivityResult, top: int = shapes.BARS) -> None:
    shapes.gain_bars(ax, shapes.most(result.nodes, "gain", top))
    whole = shapes.decibel_label(result.output_qsnr)
    subtitle = f"With everything quantized, the output has {whole}."
    across = f"gain from keeping only this {_noun(result)} in float (dB)"
    canvas.finish(ax, "What is worth keeping in float", subtitle, x=across)


_NONE = "No node is quantized."
PLOTS = {
    "nodes": Plot(_alone, has=lambda result: result.nodes, lacking=_NONE),
    "gain": Plot(_gain, has=lambda result: result.nodes, lacking=_NONE),
}
