"""`inspect`: one node's tensors, for a closer look."""
