"""A recording: a folder with a program's models, and a sample of what the program fed each one.

    qanalyze-recording.json       the version, and a row for each model
    models/1/det.onnx             the first model, with its external data
    feeds/det.feeds/000000.npz    its feeds, in the order of the calls

The folders follow from the rows' numbers and names, so the manifest holds no path.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from qanalyze.errors import FormatError
from qanalyze.files import PathLike

VERSION = 1
MANIFEST = "qanalyze-recording.json"
MODELS, FEEDS = "models", "feeds"
SOURCE_SHA256 = "qanalyze.source_sha256"
"""The key in a quantized model's `metadata_props` that holds the `sha256` of its float model."""


@dataclass(frozen=True, kw_only=True)
class ManifestRow:
    """What the manifest says of one model."""

    name: str
    """A file name that ends in .onnx and is unique in the recording."""
    sha256: str
    """The digest of the model's bytes as the program loaded them, and then of its data files."""
    calls: int
    """How often the program ran the model."""
    feeds: int
    """How many of those calls were kept."""

    def __post_init__(self) -> None:
        is_plain = PureWindowsPath(self.name).name == self.name and "\0" not in self.name
        if not is_plain or not self.name.lower().endswith(".onnx"):
            raise ValueError(f"{self.name!r:.80} is not the name of an .onnx file.")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of the manifest."""

    version: int
    models: list[ManifestRow]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.models or len({row.name.lower() for row in self.models}) < len(self.models):
            raise ValueError("it must list one model or more, each under a name of its own.")


@dataclass(frozen=True, kw_only=True)
class RecordedModel(ManifestRow):
    """One model of a recording, with its data."""

    file: Path
    """The float model."""
    data: Path
    """A folder with one .npz for each feed, as `--data` reads it."""


@dataclass(frozen=True, kw_only=True)
class Recording:
    """A recording that has been opened."""

    path: Path
    models: list[RecordedModel]
    """In the order in which the program opened them."""
    notes: list[str]
    """What went wrong while recording, such as a model that could not be kept."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def feeds_folder(name: str) -> str:
    """The folder of a model's feeds. Reports call the data by it, so it has the model's name."""
    return Path(name).with_suffix(".feeds").name


def is_recording(path: PathLike) -> bool:
    """Whether `path` is a folder that `record` wrote."""
    return os.path.isfile(Path(path) / MANIFEST)


def open_recording(path: PathLike) -> Recording:
    """Read a recording's manifest, and check that the files that it lists are there."""
    from qanalyze.records import from_plain, read_json  # here, as `record` starts without numpy

    folder = Path(path)
    if not is_recording(folder):
        raise FormatError(
            f"{folder} is not a recording, as it has no {MANIFEST}. Make one with "
            "`qanalyze record -o DIR -- python app.py`."
        )
    stored = read_json(folder / MANIFEST, "recording")
    if isinstance(stored, dict) and stored.get("version", VERSION) != VERSION:
        raise FormatError(
            f"the recording {folder} has version {stored['version']!r:.20}, but this qanalyze "
            f"reads version {VERSION}. Upgrade qanalyze."
        )
    manifest = from_plain(Manifest, stored, f"the recording {folder}", strict=False)
    models = [
        RecordedModel(
            **vars(row),
            file=_part(folder, MODELS, str(number), row.name),
            data=_part(folder, FEEDS, feeds_folder(row.name)),
        )
        for number, row in enumerate(manifest.models, 1)
    ]
    return Recording(path=folder, models=models, notes=manifest.notes)


def _part(folder: Path, *names: str) -> Path:
    part = folder.joinpath(*names)
    if not os.path.exists(part) or not part.resolve().is_relative_to(folder.resolve()):
        raise FormatError(
            f"the recording {folder} does not hold {'/'.join(names)}. Copy the whole folder, or "
            "record the program again."
        )
    return part
