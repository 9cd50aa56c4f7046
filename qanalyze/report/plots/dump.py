"""The plot of `dump`."""

from qanalyze.report.plots import shapes

PLOTS = {"bytes": shapes.size_plot("bytes", "array")}
