"""Starting the hook that a spool's settings ask for."""

from __future__ import annotations

import json
from pathlib import Path

from .recorder import Recorder
from .sessions import SessionHook
from .swapper import Swapper


def install(spool: str | Path) -> SessionHook:
    """Watch the sessions of this process, until the hook's `remove` is called."""
    folder = Path(spool)
    settings = json.loads((folder / "settings.json").read_text("utf-8"))
    return (Swapper if "swaps" in settings else Recorder)(folder, **settings)
