"""The measuring that `stats` and `compare` share."""
