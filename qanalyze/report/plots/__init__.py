"""Plots. The module named after the first word of a result's kind lists that kind's `PLOTS`."""
