"""Every figure about an output or a node."""
