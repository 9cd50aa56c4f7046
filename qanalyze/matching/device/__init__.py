"""Pairing the tensors that a device has saved with those of the model that it runs."""
