"""Scales and zero points, the placement of quantizers, and the quantizing rewrite."""
