"""Pairing the tensors of a quantized graph with those of the float one."""
