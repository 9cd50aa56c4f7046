"""The version of qanalyze."""

__version__ = "0.3.0"
