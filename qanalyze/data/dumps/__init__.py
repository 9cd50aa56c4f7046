"""The tensors that a device's tools have saved, in each vendor's layout."""
