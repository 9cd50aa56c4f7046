"""The plot of `dump`."""

from __future__ import annotations

from matplotlib.axes import Axes

from qanalyze.report.plots import shapes
from qanalyze.report.plots.canvas import Plot
from qanalyze.results.dump import DumpResult


def _bytes(ax: Axes, result: DumpResult, top: int = shapes.BARS) -> None:
    shapes.size_bars(ax, [(row.name, row.bytes) for row in result.tensors], "array", top)


PLOTS = {"bytes": Plot(_bytes, has=lambda result: result.tensors)}
