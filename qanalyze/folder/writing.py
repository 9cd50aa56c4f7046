"""Writing a model into a folder that loads as its source did."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

from qanalyze.errors import OutputError
from qanalyze.files import PathLike, check_folder, check_output, is_stream, same_file, staging
from qanalyze.folder.configuration import Configuration, is_companion
from qanalyze.records import read_json

_MODEL_SUFFIXES = (".onnx", ".qnz", ".tflite")
_FOR_JAVASCRIPT = "transformers.js_config"
_PICK_A_FILE = ("dtype", "use_external_data_format", "device_config")
"""These settings would send transformers.js to files that the new folder does not have."""


@dataclass(frozen=True)
class Destination:
    """Where a model goes if `-o` is a folder, and what goes with it."""

    name: str = "model.onnx"
    """The model's path inside the folder."""
    companions: Mapping[str, Path] = field(default_factory=dict)
    """The configuration and the tokenizer, by their paths inside the folder."""
    expects_folder: bool = False
    """Whether the source was a folder. If so, a new path without a model's suffix is a folder
    too."""
    sources: tuple[Path, ...] = ()
    """The float model's file."""
    is_recorded: bool = False
    """Whether the float model is a recording's copy of the one that a program uses."""

    @classmethod
    def like(cls, model: Path, *, expects_folder: bool) -> Self:
        """Make a destination with the layout of the folder that `model` lies in."""
        root = Configuration.beside(model).folders[-1]
        name = model.absolute().relative_to(root).with_suffix(".onnx").as_posix()
        return cls(name, dict(_companions(root, model.absolute().parent)), expects_folder, (model,))

    def is_folder(self, path: PathLike) -> bool:
        """Whether `path` names a folder, which need not exist yet."""
        if os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)):
            return True
        is_file = Path(path).suffix.lower() in _MODEL_SUFFIXES or os.path.isfile(path)
        return self.expects_folder and not is_file and not is_stream(path)

    def model_file(self, path: PathLike) -> PathLike:
        """The file that the model itself is written to."""
        return Path(path, self.name) if self.is_folder(path) else path

    def check(self, path: PathLike, inputs: list[PathLike]) -> None:
        """Refuse, before any work is done, a place that cannot or must not be written."""
        if not self.is_folder(path):
            check_output(path, inputs)
            return
        check_folder(Path(path))
        file = Path(path, self.name)
        if file.parent.is_dir():
            check_output(file, inputs)
        if same_file(path, [source.parent for source in self.sources]):
            raise OutputError(f"{path} holds the float model. Name another folder.")
        merged = file.with_name("decoder_model_merged.onnx")
        if file.name == "decoder_model.onnx" and merged.exists():
            raise OutputError(
                f"{merged} is in the way: loaders would take it in place of the new decoder. Name "
                "another folder, or remove that file."
            )
        for name, source in self.companions.items():
            if (target := Path(path, name)).exists() and not _is_copy(target, source):
                raise OutputError(
                    f"{target} is in the way: it differs from the model's own {name}. Name "
                    "another folder, or remove that file."
                )

    def prepare(self, path: PathLike) -> None:
        """Make the folder, and copy the companions. Call it within `staging`."""
        if not self.is_folder(path):
            return
        with staging() as stage:
            for name in (self.name, *self.companions):
                for folder in reversed(PurePosixPath(name).parents):
                    stage.make_folder(Path(path, folder))
            for name, source in self.companions.items():
                target = Path(path, name)
                if target.exists() or target in stage.files:
                    continue
                with stage.open(target) as file, open(source, "rb") as original:
                    if (edited := _edited(source)) is None:
                        shutil.copyfileobj(original, file)
                    else:
                        file.write(edited)


def _companions(root: Path, models: Path) -> Iterator[tuple[str, Path]]:
    """Yield the files to copy.

    Only known names count, as the folder may hold the user's own too.
    """
    files = {*root.glob("*"), *models.glob("*"), *root.glob("[0-9]_*/*")}
    for file in sorted(files):
        name = file.relative_to(root).as_posix()
        if is_companion(PurePosixPath(name)) and file.is_file():
            yield name, file


def _edited(source: Path) -> bytes | None:
    """The edited content of a config.json that cannot be copied as it is, or else None."""
    if source.name != "config.json" or _FOR_JAVASCRIPT.encode() not in source.read_bytes():
        return None
    config = read_json(source, "model's configuration")
    settings = config.get(_FOR_JAVASCRIPT) if isinstance(config, dict) else None
    if not isinstance(settings, dict) or settings.keys().isdisjoint(_PICK_A_FILE):
        return None
    kept = {key: value for key, value in settings.items() if key not in _PICK_A_FILE}
    return json.dumps(config | {_FOR_JAVASCRIPT: kept}, indent=2).encode()


def _is_copy(target: Path, source: Path) -> bool:
    if not target.is_file():
        return False
    return filecmp.cmp(target, source, shallow=False) or target.read_bytes() == _edited(source)
