"""Recording this process, for a notebook."""

import atexit
import os
import shutil
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from qanalyze.errors import ModelError
from qanalyze.files import PathLike
from qanalyze.programs.hook.install import install
from qanalyze.programs.recording import RecordedModel, open_recording
from qanalyze.programs.spool import open_spool
from qanalyze.programs.storing import recorded_models, replacing, store
from qanalyze.temporary import writing_temporary_files


class LiveRecording:
    """Records while its `with` block runs. Afterwards it is the path of the recording.

    That is a temporary folder, which is deleted when Python exits. `save` keeps a copy.
    """

    def __init__(self, samples: int, max_bytes: int) -> None:
        self._limits = {"samples": samples, "max_bytes": max_bytes}
        self._folder: Path | None = None
        self._lacking = "the recording is not finished. Use it after its `with` block."

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._spool = cleanup.enter_context(open_spool(**self._limits))
            cleanup.callback(_set_python_path, os.environ.get("PYTHONPATH"))
            _set_python_path(self._spool.python_path())  # for child processes
            self._hook = install(self._spool.folder)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: Any) -> None:
        with self._cleanup:
            self._hook.remove()
            models, notes = recorded_models(self._spool)
            if models:
                if raised is not None:
                    notes.append(f"The recording ended early, with {raised.__name__}.")
                with writing_temporary_files():
                    folder = Path(tempfile.mkdtemp(prefix="qanalyze-recording-"))
                atexit.register(_delete, folder, os.getpid())
                notes = store(self._spool, models, notes, folder, **self._limits).notes
                self._folder = folder
        if not models:
            notes = notes or ["No onnxruntime session ran inside the `with` block."]
            self._lacking = " ".join(["nothing was recorded.", *notes])
        if raised is None:
            for note in notes:
                warnings.warn(note, stacklevel=2)

    def __fspath__(self) -> str:
        if self._folder is None:
            raise ModelError(self._lacking)
        return str(self._folder)

    def __repr__(self) -> str:
        if self._folder is None:
            return f"<qanalyze recording: {self._lacking}>"
        models = (f"{row.name} ({row.feeds:,} of {row.calls:,} calls)" for row in self.models)
        return f"<qanalyze recording of {', '.join(models)}>"

    @property
    def models(self) -> list[RecordedModel]:
        """Each model's `name`, `calls` and `feeds`, with the paths of its `file` and `data`."""
        return open_recording(self).models

    def save(self, folder: PathLike) -> None:
        """Write the recording, which holds your data, to a new folder or over an earlier one."""
        source = os.fspath(self)
        with replacing(folder) as staged:
            shutil.copytree(source, staged, dirs_exist_ok=True)


def _set_python_path(value: str | None) -> None:
    if value is None:
        os.environ.pop("PYTHONPATH", None)
    else:
        os.environ["PYTHONPATH"] = value


def _delete(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits this exit handler
        shutil.rmtree(folder, ignore_errors=True)
