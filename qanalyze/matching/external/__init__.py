"""Another tool's model, described in terms of the float model's nodes."""
