"""`compare` shows what `stats` shows."""

from qanalyze.report.views.stats import blocks

__all__ = ["blocks"]
