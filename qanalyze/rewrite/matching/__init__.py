"""Pairing the tensors of a float model with those of a model that any tool made from it."""
