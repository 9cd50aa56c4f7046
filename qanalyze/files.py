"""Writing outputs safely. Every file that qanalyze gives to a user is written through this module.

Outputs are first written to hidden folders, and then renamed into place together. So a failure
leaves the earlier files whole. No output may replace an input.
"""

import os
import shutil
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from qanalyze.errors import OutputError
from qanalyze.temporary import temporary_folder, writing_temporary_files

PathLike = str | os.PathLike[str]
_MOST_LINKS = 40
_HIDDEN_FOLDER_MODE = 0o777 if os.name == "nt" else 0o700
"""On Windows a file inherits the rights of the folder that it is made in, and keeps them when it is
moved. So outputs must not be made in an owner-only folder there, such as `tempfile` gives."""
_FILE_OPTIONS = (
    "data",
    "calib",
    "recipe",
    "target",
    "tokenizer",
    "labels",
    "classes",
    "match",
    "custom_ops",
)


def descriptor(path: PathLike) -> int | None:
    """The open file descriptor that a path such as /dev/stdout stands for."""
    place = Path(path)
    for _ in range(_MOST_LINKS):
        if place.name.isdecimal() and os.path.realpath(place.parent) == os.path.realpath("/dev/fd"):
            return int(place.name)
        if not os.path.islink(place):
            break
        place = place.parent / os.readlink(place)
    return None


def is_stream(path: PathLike) -> bool:
    """Whether `path` is a pipe, a device or a descriptor: written to, and never replaced."""
    return descriptor(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


def holds_file(path: PathLike) -> bool:
    """Whether writing to `path` would replace a file."""
    return os.path.isfile(path) and not is_stream(path)


def same_file(path: PathLike, others: Iterable[PathLike]) -> bool:
    """Whether one of `others` is `path` under any name. Neither need exist yet."""
    return _identity(path) in map(_identity, others)


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    target = Path(path)
    if os.path.isdir(target):
        raise OutputError(f"cannot write {target}: it is a folder. Give a file name.")
    folder = Path(os.path.realpath(target)).parent if os.path.islink(target) else target.parent
    if not is_stream(target) and not os.path.isdir(folder):
        raise OutputError(
            f"cannot write {target}: the folder {folder} does not exist. Create it first."
        )
    if not is_stream(target) and not os.access(folder, os.W_OK):
        raise OutputError(f"cannot write {target}: its folder is read-only. Choose another.")
    if os.path.isfile(target) and same_file(target, inputs):
        raise OutputError(
            f"{target} is an input, and inputs are never overwritten. Choose another name."
        )


def check_distinct(path: PathLike, others: Iterable[PathLike]) -> None:
    """Refuse an output that is also one of the `others`."""
    if same_file(path, others) and not same_file(path, [os.devnull]):
        raise OutputError(f"two outputs are both named {path}. Give each its own name.")


def check_folder(folder: PathLike) -> None:
    """Refuse a folder for outputs that is not there and cannot be made."""
    if not os.path.isdir(folder):
        if os.path.lexists(folder):
            raise OutputError(f"cannot write into {folder}: it is a file. Name a folder.")
        check_output(folder)


class Staging:
    """Outputs that wait in hidden folders beside their places. Get one from `staging`."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.inputs: list[PathLike] = []
        self.files: dict[Path, Path] = {}
        """The staged file of each output, in the order in which they will be put in place."""
        self.obsolete: list[Path] = []
        """Files to delete once the outputs are in place."""
        self._cleanup = cleanup
        self._folders: dict[Path | None, Path] = {}

    @contextmanager
    def open(self, path: PathLike) -> Iterator[BinaryIO]:
        """Open the file that will take the place of `path`."""
        target = Path(path)
        check_output(target, self.inputs)
        check_distinct(target, self.files)
        with writing_temporary_files() if is_stream(target) else _writing(target):
            real = Path(os.path.realpath(target))  # a link stays a link
            if is_stream(target):
                staged = self._temporary(None) / str(len(self.files))
            else:  # under its own name and beside the others, as a model must find its data file
                if real.parent not in self._folders:
                    self._folders[real.parent] = self._temporary(real.parent)
                staged = self._folders[real.parent] / real.name
            with open(staged, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        self.files[target] = staged

    def make_folder(self, folder: PathLike) -> None:
        """Make a folder if need be. It is removed again if no output reaches it."""
        check_folder(folder)
        if not os.path.isdir(folder):
            with _writing(folder):
                os.mkdir(folder)
            self._cleanup.callback(_remove_if_empty, folder)

    def commit(self) -> None:
        """Put every output in place, or none."""
        # A stream cannot be taken back, but it can fail: so it goes before any file is replaced.
        streams = [target for target in self.files if is_stream(target)]
        for target in streams:
            _send(self.files[target], target)
        with ExitStack() as undo:
            for target in (target for target in self.files if target not in streams):
                with _writing(target):
                    self._replace(self.files[target], Path(os.path.realpath(target)), undo)
            undo.pop_all()
        for file in self.obsolete:
            if not same_file(file, [*self.inputs, *self.files]):
                with suppress(OSError):
                    file.unlink()

    def _replace(self, staged: Path, real: Path, undo: ExitStack) -> None:
        earlier = None
        if real.exists():
            _copy_permissions(real, staged)
            earlier = self._temporary(real.parent) / real.name
            try:
                os.link(real, earlier)
            except OSError:  # FAT and some network drives have no hard links
                shutil.copy2(real, earlier)
        undo.callback(_restore, staged, real, earlier)
        os.replace(staged, real)

    def _temporary(self, parent: Path | None) -> Path:
        folder = temporary_folder() if parent is None else hidden_folder(parent)
        return self._cleanup.enter_context(folder)


@contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    """A folder in which outputs wait to be moved into `parent`. It is deleted after the block."""
    folder = parent / f".{os.urandom(8).hex()}.tmp"
    try:
        folder.mkdir(_HIDDEN_FOLDER_MODE)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


_current: ContextVar[Staging | None] = ContextVar("staging", default=None)


@contextmanager
def staging(inputs: Iterable[PathLike] = ()) -> Iterator[Staging]:
    """What is written in this block is put in place at its end, and dropped after an error.

    A block inside another leaves its outputs for the outer one to put in place.
    """
    with ExitStack() as cleanup:
        outer = _current.get()
        stage = outer or Staging(cleanup)
        cleanup.callback(_current.reset, _current.set(stage))
        stage.inputs += inputs
        before = dict(stage.files), list(stage.obsolete)
        try:
            yield stage
        except BaseException:
            stage.files, stage.obsolete = before
            raise
        if outer is None:
            stage.commit()


@contextmanager
def atomic_write(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[BinaryIO]:
    """Open one output: see `staging`."""
    with staging(inputs) as stage, stage.open(path) as file:
        yield file


def write_text(path: PathLike, text: str, inputs: Iterable[PathLike] = ()) -> None:
    """Write UTF-8 text: see `staging`."""
    with atomic_write(path, inputs) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def names_archive(path: PathLike) -> bool:
    """Whether a path ends in .qnz."""
    return Path(path).suffix.lower() == ".qnz"


def _identity(path: PathLike) -> Hashable:
    """A key that is the same for all names of one file."""
    # Stdout and stderr on one terminal are two outputs, though they are one device.
    if not os.path.isfile(path) and (number := descriptor(path)) is not None:
        return number
    try:
        status = os.stat(path)
    except OSError:
        return os.path.normcase(os.path.realpath(path))
    return status.st_dev, status.st_ino


def _send(staged: Path, target: Path) -> None:
    """Copy a staged file to a stream.

    A descriptor is used as it is: opening /dev/stdout by name would empty a log that it goes to.
    """
    number = descriptor(target)
    with _writing(target), suppress(BrokenPipeError), open(staged, "rb") as source:
        if number == 1 and sys.stdout is not None:
            sys.stdout.flush()
        with open(target if number is None else os.dup(number), "wb") as sink:
            shutil.copyfileobj(source, sink)


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    for owner in (status.st_uid, -1) if hasattr(os, "chown") else ():
        with suppress(OSError):  # only root may set the owner, but a member may set the group
            os.chown(target, owner, status.st_gid)
    with suppress(OSError):
        shutil.copymode(source, target)


def _restore(staged: Path, real: Path, earlier: Path | None) -> None:
    if staged.exists():
        return
    if earlier is None:
        real.unlink()
    else:
        os.replace(earlier, real)


def _remove_if_empty(folder: PathLike) -> None:
    with suppress(OSError):
        os.rmdir(folder)


@contextmanager
def _writing(target: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {target}: {error.strerror or error}. Any earlier file is unchanged. "
            "Free some space, or choose another folder."
        ) from error


def named_files(options: Mapping[str, Any]) -> list[Path]:
    """The input files that a command's options name. An option that holds an array is skipped."""
    given = [options.get(key) for key in _FILE_OPTIONS]
    if isinstance(libraries := options.get("custom_ops"), list | tuple):
        given += libraries
    return [Path(item) for item in given if isinstance(item, str | os.PathLike)]
