"""Listing and identifying the files that data comes from."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unicodedata import normalize

from qanalyze.errors import DataError, listing

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_PROBES = 64
_PROBE_BYTES = 1 << 14


def natural_key(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts 2.npy before 10.npy."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure of the file system inside the block into an error that names `path`."""
    try:
        yield
    except FileNotFoundError as error:
        raise DataError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}.") from error


def list_files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Every file under `folder` in natural order, without hidden and system files."""
    real = folder.resolve()
    if real in above:  # a link back to a parent
        return []
    with reading(folder):
        entries = sorted(folder.iterdir(), key=lambda entry: natural_key(entry.name))
    files: list[Path] = []
    for entry in entries:
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES:
            files += list_files(entry, (*above, real)) if entry.is_dir() else [entry]
    return files


def inside(folder: Path, file: Path) -> str:
    """The name of `file` as reports show it."""
    return normalize("NFC", file.relative_to(folder).as_posix())


def class_folders(names: Sequence[str]) -> list[str] | None:
    """For each file, its folder at the first level where they differ."""
    paths = [name.split("/")[:-1] for name in names]
    for level in zip(*paths, strict=False):
        if len(set(level)) > 1:
            return list(level)
    return None


def short_name(path: Path) -> str:
    """The last part of a path, also for `.`."""
    return Path(os.path.abspath(path)).name


def stray_notes(folder: Path, files: Sequence[Path], used: Sequence[Path]) -> list[str]:
    """A note that names the files of a folder that were not read."""
    taken = set(used)
    strays = [inside(folder, file) for file in files if file not in taken]
    if not strays:
        return []
    return [f"Not read from {short_name(folder)}, as they are not samples: {listing(strays, 4)}."]


def probes(length: int, width: int = _PROBE_BYTES) -> list[int]:
    """Offsets of up to 64 evenly spaced windows of `width`, which a fingerprint hashes."""
    if length <= _PROBES * width:
        return list(range(0, length, width))
    return [(length - width) * index // (_PROBES - 1) for index in range(_PROBES)]


def digest_files(files: Sequence[Path]) -> bytes:
    """Identify files by their sizes and a bounded part of their bytes, wherever they lie."""
    digest = hashlib.sha256()
    opened = set(probes(len(files), 1))
    for index, path in enumerate(files):
        with reading(path):
            size = path.stat().st_size
            digest.update(f"{size},".encode())
            if index in opened:
                with open(path, "rb") as file:
                    for start in probes(size):
                        file.seek(start)
                        digest.update(file.read(_PROBE_BYTES))
    return digest.digest()
