"""The version of qanalyze."""

__version__ = "0.1.0"
