"""Grids, the placement of quantizers, and the quantizing rewrite."""
