"""Outputs are written whole or not at all, and never over an input."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from qanalyze.errors import OutputError

PathLike = str | os.PathLike[str]


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    target = Path(path)
    if os.path.isdir(target):
        raise OutputError(f"cannot write {target}: it is a folder. Give a file name.")
    if not os.path.isdir(target.parent):
        raise OutputError(
            f"cannot write {target}: the folder {target.parent} does not exist. Create it first."
        )
    special = os.path.exists(target) and not os.path.isfile(target)
    if not special and not os.access(Path(os.path.realpath(target)).parent, os.W_OK):
        raise OutputError(f"cannot write {target}: its folder is read-only. Choose another.")
    for source in inputs:
        if os.path.exists(target) and os.path.exists(source) and os.path.samefile(target, source):
            raise OutputError(
                f"{target} is an input, and inputs are never overwritten. Choose another name."
            )


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only when the block ends without error."""
    check_output(path)
    target = Path(path)
    real = Path(os.path.realpath(target))  # a link stays a link
    temporary = real.with_name(f".{real.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        if target.exists() and not target.is_file():  # a pipe or device cannot be replaced
            with open(target, "wb") as file:
                yield file
            return
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(real, temporary)
        os.replace(temporary, real)
    except OSError as error:
        raise OutputError(
            f"cannot write {target}: {error.strerror or error}. Any earlier file is unchanged. "
            "Free some space, or choose another folder."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text whole or not at all."""
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
