"""Codebook weights written as standard ONNX, and turned back into floats."""
