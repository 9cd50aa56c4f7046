"""The figures of each node, for `stats` and `compare`."""
