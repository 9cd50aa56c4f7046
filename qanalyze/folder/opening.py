"""Opening what the user gives as MODEL, if that is a folder or a repository on the Hub."""

import os
import re
from pathlib import Path
from typing import Any

from qanalyze.errors import ModelError, listing
from qanalyze.folder.configuration import MODEL_SUBFOLDER
from qanalyze.folder.hub import is_repository, open_repository
from qanalyze.folder.layout import ModelFolder

_HUB_NAME = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+)/?")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth")


def is_folder(source: Any) -> bool:
    """Whether a model was given as a folder or a repository, and not as a file or in memory."""
    return is_repository(source) or (
        isinstance(source, str | os.PathLike) and bool(os.fspath(source)) and os.path.isdir(source)
    )


def holds_models(source: Any) -> bool:
    """Whether the source is a repository or a folder with models, rather than a folder of data."""
    return is_repository(source) or (is_folder(source) and bool(model_names(Path(source))))


def open_folder(source: Any) -> ModelFolder | None:
    """Open a folder or a repository. Return None for a file, or for a model in memory."""
    if not is_folder(source):
        named = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
        if named and not os.path.lexists(source) and not source.endswith((".onnx", ".qnz")):
            raise ModelError(
                f"the model {source} does not exist. For the Hub, write hf:{named[1]}."
            )
        return None
    if is_repository(source):
        return open_repository(source)
    root = Path(source)
    if names := model_names(root):
        return ModelFolder(os.fspath(source), root, names)
    deeper = {str(f.parent) for depth in (1, 2, 3) for f in root.glob("*/" * depth + "*.onnx")}
    if deeper:
        fix = f"Name one of the folders that do: {listing(sorted(deeper), 3)}."
    elif any(any(root.glob(pattern)) for pattern in _WEIGHTS):
        fix = f"Export its weights first: `optimum-cli export onnx --model {root} OUT`."
    else:
        fix = "Name a model, or the folder that holds it."
    raise ModelError(f"the folder {root} holds no .onnx file. {fix}")


def model_names(root: Path) -> list[str]:
    """The ONNX files at the top of a folder, and then those in its `onnx` subfolder."""
    files = (
        file
        for folder in (root, root / MODEL_SUBFOLDER)
        for file in sorted(folder.glob("*.[oO][nN][nN][xX]"))
    )
    visible = (file for file in files if not file.name.startswith(".") and not file.is_dir())
    return [file.relative_to(root).as_posix() for file in visible]


def model_file(source: Any) -> Any:
    """The file that stands for a folder or a repository. Any other model stays as it is."""
    folder = open_folder(source)
    return source if folder is None else folder.path(folder.main)
