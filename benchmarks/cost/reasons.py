"""Why some cells cost far more than their command's median. Add a reason only once it is known."""

REASONS: dict[tuple[str, str, str], str] = {}
"""By model, by "time" or "memory", and by the names of the commands with spaces between them."""


def stated(model: str, quantity: str, command: str) -> str | None:
    """The reason for a cell, from the command line and through an `Analyzer` alike."""
    for (name, kind, commands), reason in REASONS.items():
        if (name, kind) == (model, quantity) and command in commands.split():
            return reason
    return None
