"""Plots. The module named after a kind of result lists that kind's `PLOTS`."""
