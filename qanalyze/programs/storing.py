"""Making a recording out of a spool, and putting it in its place whole or not at all.

Nothing here imports numpy, which would take as long as all the rest of recording a short program.
"""

import json
import os
import shutil
import struct
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from qanalyze.errors import OutputError, listing
from qanalyze.files import PathLike, check_folder, hidden_folder, staging
from qanalyze.programs.hook.sampling import ranked
from qanalyze.programs.recording import (
    FEEDS,
    MANIFEST,
    MODELS,
    VERSION,
    Manifest,
    ManifestRow,
    feeds_folder,
    is_recording,
)
from qanalyze.programs.spool import SeenModel, Spool

_README = "README.txt"
_WARNING = (
    "This folder is a recording that qanalyze made of a program.\n"
    "It holds the program's models, and a sample of YOUR DATA as the program fed it to them.\n"
    "Share it only where you would share that data.\n"
)
_PARTS = (MODELS, FEEDS, _README, MANIFEST)
"""The manifest is last, as it makes a folder a recording."""
_NPY_MAGIC, _NPY_ALIGNMENT = b"\x93NUMPY\x01\x00", 64


def check_place(folder: PathLike) -> None:
    """Refuse a place for a recording, unless it is new, empty or an earlier recording."""
    check_folder(folder)
    with _writing(folder):
        held = os.listdir(folder) if os.path.isdir(folder) else []
    held = [name for name in held if not name.startswith(".")]
    if held and not is_recording(folder):
        raise OutputError(
            f"{folder} holds {listing(sorted(held), 3)}, and is not a recording. Name a new folder."
        )
    if os.path.isdir(folder) and not os.access(folder, os.W_OK):
        raise OutputError(f"cannot write into {folder}: it is read-only. Choose another folder.")


@contextmanager
def replacing(folder: PathLike) -> Iterator[Path]:
    """Give a folder to fill with a recording, which then takes the place of any in `folder`."""
    check_place(folder)
    place = Path(folder)
    with staging() as stage, _writing(folder), ExitStack() as cleanup:
        stage.make_folder(place)
        hidden = cleanup.enter_context(hidden_folder(place))
        (staged := hidden / "new").mkdir()
        yield staged
        moves = [(place / name, hidden / name) for name in reversed(_PARTS)]
        moves += [(staged / name, place / name) for name in _PARTS]
        with ExitStack() as undo:
            for source, target in moves:
                if os.path.lexists(source):
                    source.rename(target)
                    undo.callback(target.rename, source)
            undo.pop_all()


def recorded_models(spool: Spool) -> tuple[list[SeenModel], list[str]]:
    """The models that have a feed, and notes on the others and on all that went wrong."""
    models, notes = [], spool.problems()
    for model in spool.models():
        if any((spool.folder / model.sha256).glob("feeds/[!.]*")):
            models.append(model)
        else:
            reason = "none of its calls was recorded" if model.calls else "the program never ran it"
            notes.append(f"{model.name} is not in the recording, as {reason}.")
    return models, notes


def store(
    spool: Spool,
    models: list[SeenModel],
    notes: list[str],
    folder: PathLike,
    samples: int,
    max_bytes: int,
) -> Manifest:
    """Write the recording of these models.

    Their files are copied, as on Windows a moved file would keep the spool's owner-only rights.
    """
    rows, notes = [], list(notes)
    with replacing(folder) as staged:
        (staged / MODELS).mkdir()
        for number, model in enumerate(models, 1):
            source = spool.folder / model.sha256
            shutil.copytree(source / "copy/data", staged / MODELS / str(number))
            shutil.copyfile(source / "copy/model.onnx", staged / MODELS / str(number) / model.name)
            feeds, count = ranked(source / "feeds", samples, max_bytes)
            if count < min(samples, len(feeds)):
                notes.append(
                    f"The feeds of {model.name} are large, so only {count} of them were kept. "
                    "A larger --max-size keeps more."
                )
            (data := staged / FEEDS / feeds_folder(model.name)).mkdir(parents=True)
            in_order = sorted(feeds[:count], key=lambda feed: (feed.nanoseconds, feed.call))
            for position, feed in enumerate(in_order):
                with suppress(FileNotFoundError):  # a worker that is still running has pruned it
                    _write_npz(source / "feeds" / feed.name, data / f"{position:06}.npz")
            kept = len(os.listdir(data))
            rows.append(
                ManifestRow(name=model.name, sha256=model.sha256, calls=model.calls, feeds=kept)
            )
        manifest = Manifest(version=VERSION, models=rows, notes=notes)
        (staged / _README).write_text(_WARNING, "utf-8")
        (staged / MANIFEST).write_text(json.dumps(asdict(manifest), indent=2) + "\n", "utf-8")
    return manifest


def _write_npz(spooled: Path, target: Path) -> None:
    """Convert a file that `hook/feeds.py` wrote."""
    with open(spooled, "rb") as source, zipfile.ZipFile(target, "w") as archive:
        for name, dtype, shape, length in json.loads(source.readline()):
            header = repr({"descr": dtype, "fortran_order": False, "shape": tuple(shape)})
            header += " " * (-(len(_NPY_MAGIC) + 2 + len(header) + 1) % _NPY_ALIGNMENT) + "\n"
            start = _NPY_MAGIC + struct.pack("<H", len(header)) + header.encode()
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), start + source.read(length))


@contextmanager
def _writing(folder: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write the recording {folder}: {error.strerror or error}. Any earlier one is "
            "unchanged. Free some space, or choose another folder."
        ) from error
