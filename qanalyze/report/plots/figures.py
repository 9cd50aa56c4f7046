"""Drawing a result's plots: on the user's axes, into a file, or as SVG for the report."""

import inspect
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from qanalyze.errors import OptionError, listing
from qanalyze.report.headline import subject_of
from qanalyze.report.plots import canvas
from qanalyze.report.plots.canvas import NothingToDraw, Plot, Style
from qanalyze.report.plots.drift import DRIFT
from qanalyze.report.view import module_for
from qanalyze.report.views.common import generated_kind
from qanalyze.results.base import Result

INK = "#1f2630"
_HALF_WIDTH, _HEIGHT = 5.5, 3.9
_NOTEBOOK_WIDTHS = {False: 6.8, True: 9.5}
_PNG_DPI = 150
_FILE_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def catalogue(result: Result) -> Mapping[str, Plot]:
    """The plots of this kind of result, the main one first."""
    plots: Mapping[str, Plot] = module_for("plots", result.kind).PLOTS
    return {**plots, "drift": DRIFT} if hasattr(result, "verdict") else plots


def plot(result: Result, kind: str | None, ax: Axes | None, options: Mapping[str, Any]) -> Axes:
    """Draw one plot on `ax`, or on a new pyplot figure."""
    plots = catalogue(result)
    if isinstance(kind, Axes):
        raise OptionError("plot() takes the kind first. Pass the axes as ax=.")
    if kind is not None and kind not in plots:
        raise OptionError(f"{result.kind} has no plot {kind!r}. Choose {listing(plots, 10)}.")
    kind = kind or next(iter(_available(result) or plots))
    known = list(inspect.signature(plots[kind].draw).parameters)[2:]
    known += ["name"] if plots[kind].usual_row else []
    for key in options:
        if key not in known:
            takes = listing(known) or "none"
            raise OptionError(f"the plot {kind!r} has no option {key!r}. It takes {takes}.")
    if ax is not None:
        return _draw(ax, plots[kind], result, options)
    from matplotlib import pyplot

    taller = max(options["top"] / 10, 1) if type(options.get("top")) is int else 1
    size = _NOTEBOOK_WIDTHS[plots[kind].wide], min(_HEIGHT * taller, 60)
    figure, ax = pyplot.subplots(figsize=size, layout="constrained")
    try:
        return _draw(ax, plots[kind], result, options)
    except Exception:
        pyplot.close(figure)
        raise


def sheet(result: Result, format: str) -> bytes:
    """All the plots that the result has, as one PNG, SVG or PDF page."""
    rows = _rows(list(_available(result).values()) or [next(iter(catalogue(result).values()))])
    with _file_style():
        figure = Figure((2 * _HALF_WIDTH + 0.6, _HEIGHT * len(rows) + 0.7), layout="constrained")
        figure.set_layout_engine("constrained", w_pad=0.2, h_pad=0.16)
        grid = figure.add_gridspec(len(rows), 2)
        for at, row in enumerate(rows):
            for column, chart in enumerate(row):
                place = grid[at, :] if len(row) == 1 else grid[at, column]
                _draw(figure.add_subfigure(place).add_subplot(), chart, result, {})
        heading = f"qanalyze {result.kind}: {canvas.short(subject_of(result))}"
        figure.suptitle(heading, fontsize=canvas.LARGE, color=canvas.GREY, parse_math=False)
        return _saved(figure, format)


def drawings(result: Result) -> Iterator[tuple[str, bool, bytes]]:
    """The title of each plot that the result has, whether it takes a whole row, and its SVG."""
    for at, row in enumerate(_rows(list(_available(result).values()))):
        for column, chart in enumerate(row):
            with _file_style(salt=f"{at} {column}"):
                figure = Figure((2 * _HALF_WIDTH / len(row), _HEIGHT), layout="constrained")
                ax = _draw(figure.add_subplot(), chart, result, {})
                drawing = _saved(figure, "svg", transparent=True)
            yield ax.get_title("left"), len(row) == 1, drawing


def _available(result: Result) -> dict[str, Plot]:
    return {kind: chart for kind, chart in catalogue(result).items() if chart.has(result)}


def _rows(plots: list[Plot]) -> list[list[Plot]]:
    """A wide plot has a row to itself, and the others pair up."""
    rows: list[list[Plot]] = []
    for chart in plots:
        lone = next((row for row in rows if len(row) == 1 and not row[0].wide), None)
        if lone is None or chart.wide:
            rows.append([chart])
        else:
            lone.append(chart)
    return rows


def _draw(ax: Axes, chart: Plot, result: Result, options: Mapping[str, Any]) -> Axes:
    canvas.prepare(ax)
    message = None if chart.has(result) else chart.lacking
    try:
        if message is None and chart.usual_row:
            name = options.get("name")
            chart.draw(ax, chart.usual_row(result) if name is None else result[name])
        elif message is None:
            chart.draw(ax, result, **options)
    except NothingToDraw as reason:
        message = str(reason)
    if message:
        ax.set_axis_off()
        style: Style = {"ha": "center", "color": canvas.GREY, "fontsize": canvas.NORMAL}
        ax.text(0.5, 0.5, message, transform=ax.transAxes, **style)
    if result.settings.get("random_inputs") and (title := ax.get_title("left")):
        left = next(text for text in ax.findobj(Text) if text.get_text() == title)
        left.set_text(f"{title} ({generated_kind(result)} inputs)")
    for text in ax.findobj(Text):  # a name from a model is never a formula
        text.set_parse_math(False)
        text.set_usetex(False)
    return ax


@contextmanager
def _file_style(salt: str = "qanalyze") -> Iterator[None]:
    """Ignore the user's matplotlib style, and silence warnings about glyphs the font lacks.

    The ids in an SVG follow from `salt`, so the plots of one page each need their own.
    """
    styles: list[Any] = ["default", _FILE_STYLE, {"svg.hashsalt": salt}]
    with matplotlib.style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _saved(figure: Figure, format: str, *, transparent: bool = False) -> bytes:
    file = io.BytesIO()
    metadata = _UNDATED.get(format)
    figure.savefig(file, format=format, dpi=_PNG_DPI, metadata=metadata, transparent=transparent)
    return file.getvalue()
