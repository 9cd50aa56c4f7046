"""The offline report, and the summary that a notebook shows."""
