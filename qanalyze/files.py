"""Outputs are written whole or not at all, and never over an input."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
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


def check_folder(folder: PathLike, names: Iterable[str], inputs: Sequence[PathLike]) -> None:
    """`check_output` for files in a folder that is made if need be."""
    path = Path(folder)
    if path.is_dir():
        for name in names:
            check_output(path / name, inputs)
    elif path.exists():
        raise OutputError(f"cannot write into {path}: it is a file. Name a folder.")
    else:
        check_output(path)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only when the block ends without error."""
    check_output(path)
    with _writing(path):
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
            with open(path, "wb") as file:
                yield file
            return
        real = Path(os.path.realpath(path))  # a link stays a link
        with _staging(real.parent) as staging:
            with open(staging / real.name, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _move(staging / real.name, real)


@contextmanager
def atomic_folder(
    folder: PathLike, models: Sequence[str], inputs: Sequence[PathLike]
) -> Iterator[Path]:
    """Give a temporary folder whose `models` replace those in `folder` once all are written."""
    check_folder(folder, models, inputs)
    target = Path(folder)
    with _writing(target):
        target.mkdir(exist_ok=True)
        with _staging(target) as staging:
            yield staging
            data_first = sorted(staging.iterdir(), key=lambda file: file.name in models)
            written = [_move(file, target / file.name) for file in data_first]
    for name in models:
        remove_data_files(target / name, keep=[*written, *inputs])


def remove_data_files(model: Path, keep: Iterable[PathLike]) -> None:
    """Delete the data files that earlier models of this name were saved with."""
    kept = {Path(file).resolve() for file in keep}
    for file in model.parent.glob(f"{glob.escape(model.name)}.{'[0-9a-f]' * 8}.data"):
        if file.resolve() not in kept:
            with suppress(OSError):
                file.unlink()


def names_archive(path: PathLike) -> bool:
    """Whether a path ends in .qnz."""
    return Path(path).suffix.lower() == ".qnz"


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text whole or not at all."""
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(".tmp", ".", folder, ignore_cleanup_errors=True) as staging:
        yield Path(staging)


def _move(source: Path, target: Path) -> Path:
    with suppress(OSError):
        shutil.copymode(target, source)
    os.replace(source, target)
    return target


@contextmanager
def _writing(target: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {target}: {error.strerror or error}. Any earlier file is unchanged. "
            "Free some space, or choose another folder."
        ) from error
