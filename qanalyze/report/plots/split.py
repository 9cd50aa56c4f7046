"""The plots of `split`."""

from collections.abc import Iterator

from matplotlib.axes import Axes

from qanalyze.report.formats import number
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import GREY, Decibels, Plot, Style
from qanalyze.results.split import CutTrial, SplitResult

_CUTS = "cut, from the inputs to the outputs"
_MOST_NAMES, _NAME_LENGTH = 18, 34
Line = tuple[list[int], list[CutTrial], Style]


def _lines(result: SplitResult) -> Iterator[Line]:
    """For each codec: the cuts' steps, its trials there, and its style."""
    codecs = dict.fromkeys(trial.codec for cut in result.cuts for trial in cut.codecs)
    size = 0.7 * canvas.dot_size(len(result.cuts))
    for index, codec in enumerate(codecs):
        pairs = [(cut.step, t) for cut in result.cuts for t in cut.codecs if t.codec == codec]
        style = {"label": canvas.short(codec, 30), "linewidth": 1.2, "markersize": size}
        yield [step for step, _ in pairs], [t for _, t in pairs], style | canvas.series(index)


def _name_cuts(ax: Axes, result: SplitResult) -> None:
    """A small tick for every cut, and the names that the table gives, where they have room."""
    steps = [cut.step for cut in result.cuts]
    apart = (max(steps) - min(steps)) / _MOST_NAMES
    named: dict[int, str] = {}
    for cut in result.cuts:
        if not named or cut.step - max(named) >= apart:
            named[cut.step] = cut.name.removesuffix("_output_0")
    names = canvas.shorten(list(named.values()), _NAME_LENGTH)
    ax.set_xticks(steps, minor=True)
    ax.set_xticks(list(named), names, rotation=20, ha="right", rotation_mode="anchor")


def _finish(ax: Axes, result: SplitResult, title: str, up: str, remark: str = "") -> None:
    if result.recommended is not None:
        cut = result[result.recommended.name]
        ax.axvline(cut.step, color=GREY, linewidth=7, alpha=0.2, zorder=0)
        remark = f"Shaded: the quickest acceptable cut, {canvas.short(cut.name, 40)}. {remark}"
    _name_cuts(ax, result)
    canvas.finish(ax, title, remark, x=_CUTS, y=up)


def _bytes(ax: Axes, result: SplitResult) -> None:
    for steps, trials, style in _lines(result):
        ax.plot(steps, canvas.floats(trial.bytes or None for trial in trials), **style)
    ax.set_yscale("log")
    canvas.unit_ticks(ax.yaxis, "B")
    _finish(ax, result, "Bytes at each cut", "sent for one sample (bytes)")


def _quality(ax: Axes, result: SplitResult) -> None:
    floor = result.settings.get("min_qsnr")
    floor = None if floor is None else float(floor)
    scale = Decibels(ax, [floor, *(trial.qsnr for cut in result.cuts for trial in cut.codecs)])
    for steps, trials, style in _lines(result):
        shapes.trace(ax, scale, steps, [trial.qsnr for trial in trials], **style)
    if floor is not None:
        ax.axhline(scale.at(floor), label=f"acceptable: {floor:g} dB", **canvas.GREY_DASHES)
    _finish(ax, result, "Quality at each cut", "output QSNR (dB)")


def _latency(ax: Axes, result: SplitResult) -> None:
    for steps, trials, style in _lines(result):
        times = canvas.floats(trial.latency_ms for trial in trials)
        fine = [trial.acceptable for trial in trials]
        ax.plot(steps, times, color=style["color"], linewidth=1, alpha=0.35)
        style.update(linewidth=0, markersize=4.5, markevery=fine)
        ax.plot(steps, times, **style)
    label = f"all on the device, {number(result.device_only_ms)} ms"
    ax.axhline(result.device_only_ms or 0, label=label, **canvas.GREY_DASHES)
    ax.set_yscale("log")
    canvas.unit_ticks(ax.yaxis)
    remark = "Only acceptable trials have a mark."
    _finish(ax, result, "Latency at each cut", "estimated latency (ms)", remark)


def _sends(result: SplitResult) -> bool:
    return any(trial.bytes for cut in result.cuts for trial in cut.codecs)


_NO_LATENCY = "There is no latency without a bandwidth."
_NONE = "No cut was measured."
PLOTS = {
    "bytes": Plot(_bytes, wide=True, has=_sends, lacking=_NONE),
    "quality": Plot(_quality, wide=True, has=_sends, lacking=_NONE),
    "latency": Plot(
        _latency, wide=True, has=lambda r: r.device_only_ms and _sends(r), lacking=_NO_LATENCY
    ),
}
