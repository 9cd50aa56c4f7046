"""`compare` has the plots of `stats`."""

from qanalyze.report.plots.stats import PLOTS

__all__ = ["PLOTS"]
