"""Statistics of the float model's tensors, gathered in one pass."""
