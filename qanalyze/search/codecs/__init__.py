"""Trying codecs on tensors."""
