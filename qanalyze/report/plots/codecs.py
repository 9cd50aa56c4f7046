"""The plots of `codecs`."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from qanalyze.report.formats import number
from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import BLUE, GREY, Decibels, Plot
from qanalyze.results.codecs import CodecsResult, CodecTrial

_MOST_HISTORIES = 6


def _trials(result: CodecsResult, name: str | None = None) -> list[CodecTrial]:
    """The trials of one tensor, or the totals over all tensors, smallest first."""
    trials = result.totals if name is None else result[name].codecs
    return sorted((t for t in trials if t.bytes and t.ratio), key=lambda trial: trial.bytes or 0)


def _subject(result: CodecsResult, name: str | None) -> str:
    if name is None and len(result.tensors) > 1:
        return f"{len(result.tensors):,} tensors together"
    return canvas.short(name or result.tensors[0].name, 75)


def _rates(trials: Sequence[CodecTrial]) -> list[float]:
    return [100 / (trial.ratio or 1) for trial in trials]


def _tradeoff(ax: Axes, result: CodecsResult, name: str | None = None) -> None:
    trials = _trials(result, name)
    scale = Decibels(ax, [trial.quality for trial in trials])
    best = [trial for trial in trials if trial.best]
    front = _rates(best), scale.place(trial.quality for trial in best)
    ax.step(*front, where="post", color=GREY, linewidth=4, alpha=0.25, label="best trade-offs")
    families: dict[str, list[CodecTrial]] = {}
    for trial in trials:
        families.setdefault(trial.codec.partition(":")[0], []).append(trial)
    longest_first = sorted(families.items(), key=lambda item: -len(item[1]))  # colours repeat
    for index, (family, members) in enumerate(longest_first):
        points = _rates(members), scale.place(trial.quality for trial in members)
        ax.plot(*points, linewidth=1, markersize=5, label=family, **canvas.series(index))
    ax.set_xscale("log")
    canvas.unit_ticks(ax.xaxis, "%")
    advice = result.recommended if name is None else result[name].recommended
    for trial in (trial for trial in trials if trial.codec == advice):
        ring = _rates([trial])[0], scale.at(trial.quality)
        canvas.point_out(ax, f"recommended: {canvas.short(trial.codec, 30)}", *ring)
    up = "accumulated QSNR (dB)" if result.steps else "QSNR (dB)"
    subtitle = f"{_subject(result, name)}. Up and to the left is better."
    canvas.finish(ax, "Rate against distortion", subtitle, x="size (% of the raw bytes)", y=up)


def _speed(ax: Axes, result: CodecsResult, name: str | None = None, top: int = shapes.BARS) -> None:
    best = [trial for trial in _trials(result, name) if trial.best]
    trials = shapes.most(best, "bytes", top)
    encode = canvas.floats(trial.encode_ms for trial in trials)
    both = encode + canvas.floats(trial.decode_ms for trial in trials)
    names = [f"{trial.codec}  ({shapes.decibel_label(trial.quality)})" for trial in trials]
    figures = [f"{number(time)} ms" for time in both]
    places = shapes.bars(ax, names, both, figures, color=BLUE, label="encode")
    ax.barh(places, both - encode, shapes.BAR_HEIGHT, encode, color=canvas.ORANGE, label="decode")
    canvas.finish(ax, "Time of the best trade-offs", _subject(result, name), x="time (ms)")


def _steps(ax: Axes, result: CodecsResult, name: str | None = None) -> None:
    trials = [trial for trial in _trials(result, name) if trial.history]
    trials = sorted(trials, key=lambda trial: not trial.best)[:_MOST_HISTORIES]
    histories = {trial.codec: trial.history for trial in trials if trial.history}
    scale = Decibels(ax, [q for h in histories.values() for q in (*h.qsnr_plain, *h.qsnr_feedback)])
    for index, (codec, run) in enumerate(histories.items()):
        steps, style = range(len(run.ratio)), canvas.series(index)
        shapes.trace(ax, scale, steps, run.qsnr_feedback, label=canvas.short(codec, 40), **style)
        shapes.trace(ax, scale, steps, run.qsnr_plain, linestyle=":", mfc="none", **style)
    canvas.whole_ticks(ax.xaxis)
    subtitle = f"{_subject(result, name)}. Solid: with error feedback. Dotted: without."
    up = "QSNR of the sum so far (dB)"
    canvas.finish(ax, "Error over the steps", subtitle, x="training step", y=up)


_NO_STEPS = "There are no steps. Pass a folder with one .npz for each."
_NONE = "No codec gave figures."
PLOTS = {
    "tradeoff": Plot(_tradeoff, wide=True, has=_trials, lacking=_NONE),
    "speed": Plot(_speed, has=_trials, lacking=_NONE),
    "steps": Plot(_steps, wide=True, has=lambda r: r.steps and _trials(r), lacking=_NO_STEPS),
}
