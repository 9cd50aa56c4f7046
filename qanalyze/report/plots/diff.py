"""The plots of `diff`."""

from matplotlib.axes import Axes

from qanalyze.report.plots import canvas, shapes
from qanalyze.report.plots.canvas import Decibels, Plot
from qanalyze.results.diff import DiffResult, DiffRow


def _compared(result: DiffResult) -> list[DiffRow]:
    return [row for row in result.tensors if row.qsnr is not None]


def _sliced(result: DiffResult) -> list[DiffRow]:
    return shapes.least((row for row in result.tensors if row.chan_qsnr), lambda row: row.qsnr, 1)


def _along(ax: Axes, result: DiffResult) -> None:
    if _has_own(result):
        _own(ax, result)
        return
    figures = [row.qsnr for row in result.tensors]
    shapes.trace(ax, Decibels(ax, figures), range(len(figures)), figures)
    canvas.whole_ticks(ax.xaxis)
    subtitle = "Lower is worse. A gap is a tensor that could not be compared."
    canvas.finish(ax, "Error of each tensor", subtitle, x="tensor, in A's order", y="QSNR (dB)")


def _has_own(result: DiffResult) -> bool:
    return any(row.local_qsnr is not None for row in result.tensors)


def _own(ax: Axes, result: DiffResult) -> None:
    rows = result.tensors
    total, local = [row.qsnr for row in rows], [row.local_qsnr for row in rows]
    scale, places = Decibels(ax, total + local), range(len(rows))
    if any(figure is not None for figure in total):
        shapes.trace(ax, scale, places, total, label="total", **canvas.series(0))
    shapes.trace(ax, scale, places, local, label="own", linewidth=0, **canvas.series(1))
    for at in [at for at, row in enumerate(rows) if row.wrong][:1]:
        canvas.point_out(ax, canvas.short(result.first_wrong or ""), at, scale.at(local[at]))
    canvas.whole_ticks(ax.xaxis)
    subtitle = "Lower is worse. Own is with the node run alone."
    if result.first_wrong:
        subtitle += (
            f" The first that {'differs' if result.has_two_models else 'is wrong'} is circled."
        )
    canvas.finish(ax, "Error at each node", subtitle, x="node, in the model's order", y="QSNR (dB)")


def _tensors(ax: Axes, result: DiffResult, top: int = shapes.BARS) -> None:
    rows = shapes.least(result.tensors, lambda row: row.qsnr, top)
    shapes.qsnr_bars(ax, [row.name for row in rows], [row.qsnr for row in rows])
    subtitle = f"{shapes.some_of(len(rows), len(_compared(result)), 'tensor')}. Shorter is worse."
    canvas.finish(ax, "Tensors that differ the most", subtitle, x="QSNR (dB)")


def _slices(ax: Axes, row: DiffRow) -> None:
    shapes.channel_qsnr(ax, row, "slice")


_NONE = "No tensor could be compared."
_NO_SLICES = "There are no slices. Run diff with an axis."
PLOTS = {
    "qsnr": Plot(_along, wide=True, has=lambda r: _has_own(r) or _compared(r)[1:], lacking=_NONE),
    "tensors": Plot(_tensors, has=_compared, lacking=_NONE),
    "slices": Plot(_slices, lambda result: _sliced(result)[0], has=_sliced, lacking=_NO_SLICES),
}
