"""What recording and swapping share: patching onnxruntime, and knowing each session's model."""

from __future__ import annotations

import functools
import json
import os
import sys
import threading
import weakref
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from .sources import ModelFiles, UnrecordableError, identify
from .tally import Tally

RUNS = ("run", "run_with_ort_values", "run_with_iobinding", "run_async")
_PACKAGE = __name__.rpartition(".")[0]


class SessionHook:
    """Patches the classes themselves, which reaches subclasses and sessions that are open already.

    Sessions are known by their `id`, so nothing is added to the program's objects. No fault of the
    hook reaches the program: it goes to the log, and qanalyze reports it afterwards.
    """

    def __init__(self, spool: Path) -> None:
        self.spool = spool
        self.runtime = import_module("onnxruntime.capi.onnxruntime_inference_collection")
        self._models: dict[int, ModelFiles | None] = {}
        self._originals: list[tuple[type, str, Any]] = []
        self._logged: set[str] = set()
        self._is_removed = False
        self._start_process()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_process)
        self.patch(self.runtime.InferenceSession, "_create_inference_session", self.wrap_opening)
        for name in RUNS:
            self.patch(self.runtime.Session, name, self.wrap_run)

    def _start_process(self) -> None:
        """Reset the tallies, so that a forked child counts its own calls."""
        self.tallies: dict[int, Any] = {}
        """The tally of each session that has run, or None if it is not watched."""
        self._tally_of_model: dict[str, Tally] = {}
        self._lock = threading.RLock()

    def wrap_opening(self, original: Any) -> Any:
        """What replaces the method that loads a model, also after `set_providers`."""
        raise NotImplementedError

    def wrap_run(self, original: Any) -> Any:
        """What replaces each of `RUNS`."""
        raise NotImplementedError

    def new_tally(self, model_folder: Path) -> Tally:
        """What counts this process's calls of a model."""
        return Tally(model_folder)

    def add_model(self, session: Any, model: ModelFiles) -> None:
        """Take note of a session's model."""
        self.log(sha256=model.sha256, path=model.path)

    def patch(self, owner: type, name: str, wrap: Any) -> None:
        """Replace a method by `wrap(method)`, if this version of onnxruntime has it."""
        original = vars(owner).get(name)
        if original is not None:
            self._originals.append((owner, name, original))
            setattr(owner, name, functools.wraps(original)(wrap(original)))

    def remove(self) -> None:
        """Put the methods back. A wrapper that somebody still holds does nothing from now on."""
        for owner, name, original in self._originals:
            setattr(owner, name, original)
        self._is_removed = True
        self._start_process()

    def model_of(self, session: Any) -> ModelFiles | None:
        """The model of a session, or None if it is not to be watched."""
        key = id(session)
        if key not in self._models:
            weakref.finalize(session, self._forget, key)
            model = None
            try:
                if not _is_called_by_qanalyze():
                    found = identify(session)
                    (self.spool / found.sha256).mkdir(exist_ok=True)
                    self.add_model(session, found)
                    model = found
            except Exception as error:
                self.report(session, "was left out", error)
            self._models[key] = model
        return self._models[key]

    def forget(self, session: Any) -> None:
        """Forget a session that is about to load a model."""
        self._forget(id(session))

    def _forget(self, key: int) -> None:
        self._models.pop(key, None)
        self.tallies.pop(key, None)

    def first_run(self, session: Any) -> Any:
        """Find the tally for a session that has not run in this process, or None."""
        if self._is_removed:
            return None
        with self._lock:
            model, tally = self.model_of(session), None
            try:
                if model is not None:
                    if model.sha256 not in self._tally_of_model:
                        folder = self.spool / model.sha256
                        self._tally_of_model[model.sha256] = self.new_tally(folder)
                    tally = self._tally_of_model[model.sha256]
            except Exception as error:
                self.report(session, "was not watched in one process", error)
            self.tallies[id(session)] = tally
            return tally

    def report(self, session: Any, what: str, error: Exception) -> None:
        """Log a problem as a sentence."""
        path = getattr(session, "_model_path", None)
        name = os.path.basename(path) if path else "given as bytes"
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if not isinstance(error, UnrecordableError):
            cause = f"{type(error).__name__}: {cause:.300}"
        self.log(problem=f"The model {name} {what}: {cause}.")

    def log(self, **event: Any) -> None:
        """Append an event once. A single write keeps the lines of several processes apart."""
        line = json.dumps(event) + "\n"
        if line not in self._logged:
            self._logged.add(line)
            with suppress(OSError), open(self.spool / "log.jsonl", "ab", 0) as file:
                file.write(line.encode())


def _is_called_by_qanalyze() -> bool:
    """Whether the nearest caller outside onnxruntime and this package is qanalyze itself."""
    frame: Any = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("onnxruntime.", _PACKAGE)):
            return module.startswith("qanalyze.execute.")
        frame = frame.f_back
    return False
