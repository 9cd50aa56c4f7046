"""The plot of `decompress`."""

from qanalyze.report.plots import shapes

PLOTS = {"bytes": shapes.size_plot("bytes_after", "tensor")}
