"""The system's temporary folder, and the one error for when it is full."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qanalyze.errors import MachineError

_PROBE_BYTES = 1 << 16


@contextmanager
def writing_temporary_files() -> Iterator[None]:
    """Report an OSError in this block as a fault of the temporary folder."""
    try:
        yield
    except OSError as error:
        place = f" {tempfile.tempdir}" if tempfile.tempdir else ""
        raise MachineError(
            f"cannot write to the temporary folder{place}: {error.strerror or error}. Free some "
            "space there, or set TMPDIR to a folder with room."
        ) from error


@contextmanager
def temporary_folder(prefix: str = "qanalyze-") -> Iterator[Path]:
    """A private folder that is deleted at the end of the block."""
    with writing_temporary_files():
        folder = tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
    with folder as name:
        yield Path(name)


def check_temporary_room() -> None:
    """Raise if the temporary folder is full.

    Call this after onnxruntime or another program has written there. They report a full disk in
    their own way or not at all, which would look like a fault of the model.
    """
    with writing_temporary_files(), tempfile.TemporaryFile() as probe:
        probe.write(bytes(_PROBE_BYTES))
