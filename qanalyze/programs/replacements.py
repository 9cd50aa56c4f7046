"""Finding the model of a program that each quantized file stands for."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from qanalyze.data.folders import list_files
from qanalyze.errors import ModelError, listing
from qanalyze.files import PathLike
from qanalyze.programs.recording import SOURCE_SHA256, is_recording
from qanalyze.programs.spool import SeenModel


class Replacements:
    """The .onnx files of a folder, or one such file.

    A file that `quantize` wrote holds the digest of its float model, and stands for that model
    alone. Any other file stands for the model of its name.
    """

    def __init__(self, source: PathLike) -> None:
        path = Path(source)
        if is_recording(path):
            raise ModelError(
                f"{path} is a recording, which holds the float models. Run `qanalyze quantize "
                f"{path} -o OUT`, and replay OUT."
            )
        if not path.exists():
            raise ModelError(f"{path} does not exist. Name the folder of the quantized models.")
        folder, files = (path, list_files(path)) if path.is_dir() else (path.parent, [path])
        self.files = {
            file.relative_to(folder).as_posix(): file.absolute()
            for file in files
            if file.suffix.lower() == ".onnx"
        }
        """The path of each file, by its name inside the folder."""
        if not self.files:
            raise ModelError(
                f"{path} holds no .onnx file. Name the folder of the quantized models."
            )
        self._sources = {name: _source_of(file) for name, file in self.files.items()}

    def match(self, models: Sequence[SeenModel]) -> dict[str, str]:
        """The name of the file for each model that has one, by the model's digest."""
        matched: dict[str, str] = {}
        for name in self.files:
            found = self._models_for(name, models)
            if len(found) > 1:
                raise ModelError(
                    f"{name} could stand for {len(found)} of the program's models, which have the "
                    f"same file name. Rename it to one of {listing(m.name for m in found)}."
                )
            for model in found:
                if model.sha256 in matched:
                    raise ModelError(
                        f"{matched[model.sha256]} and {name} both stand for {model.name}. Move one "
                        "of them out of the folder."
                    )
                matched[model.sha256] = name
        return matched

    def why_unused(self, name: str, models: Sequence[SeenModel]) -> str:
        """A sentence about a file that stands for none of these models."""
        if self._sources[name] is None:
            return f"{name} was not used, as the program opened no model of that name."
        if any(Path(name).name in (model.name, *model.file_names) for model in models):
            return (
                f"{name} was not used, as it was made from another version of the program's model. "
                "Record the program again."
            )
        return f"{name} was not used, as the program did not open the model that it was made from."

    def _models_for(self, name: str, models: Sequence[SeenModel]) -> list[SeenModel]:
        if self._sources[name] is not None:
            return [model for model in models if model.sha256 == self._sources[name]]
        exact = [model for model in models if model.name == name.replace("/", "-")]
        return exact or [m for m in models if Path(name).name in (m.name, *m.file_names)]


def _source_of(file: Path) -> str | None:
    try:
        model = onnx.ModelProto.FromString(file.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}.") from error
    except DecodeError as error:
        raise ModelError(
            f"{file} is not an ONNX model, or is cut short. Write it again."
        ) from error
    return {entry.key: entry.value for entry in model.metadata_props}.get(SOURCE_SHA256)
