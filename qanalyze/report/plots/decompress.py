"""The plot of `decompress`."""

from __future__ import annotations

from matplotlib.axes import Axes

from qanalyze.report.plots import shapes
from qanalyze.report.plots.canvas import Plot
from qanalyze.results.compress import DecompressResult


def _bytes(ax: Axes, result: DecompressResult, top: int = shapes.BARS) -> None:
    shapes.size_bars(ax, [(row.name, row.bytes_after) for row in result.tensors], "tensor", top)


PLOTS = {"bytes": Plot(_bytes, has=lambda result: result.tensors)}
