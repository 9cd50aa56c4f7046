"""The plot of `dump`."""

from __future__ import annotations

from qanalyze.report.plots import shapes

PLOTS = {"bytes": shapes.size_plot("bytes", "array")}
