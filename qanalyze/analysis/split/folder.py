"""Writing the two halves as a pair."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from qanalyze.errors import OutputError
from qanalyze.files import PathLike, check_output
from qanalyze.graph.save import save_model

HALF_FILES = ("head.onnx", "tail.onnx")


def check_folder(folder: PathLike, inputs: Sequence[PathLike]) -> None:
    """Refuse, before any work is done, a folder that the halves cannot go into."""
    path = Path(folder)
    if path.is_dir():
        for name in HALF_FILES:
            check_output(path / name, inputs)
    elif path.exists():
        raise OutputError(f"cannot write the halves into {path}: it is a file. Name a folder.")
    else:
        check_output(path)


def save_halves(models: Sequence[ir.Model], folder: PathLike, inputs: Sequence[Path]) -> None:
    """Write both before either replaces an earlier one, so that the pair always fits together."""
    check_folder(folder, inputs)
    target = Path(folder)
    try:
        target.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target) as stage:
            for model, name in zip(models, HALF_FILES, strict=True):
                save_model(model, Path(stage, name))
            data_first = sorted(Path(stage).iterdir(), key=lambda file: file.name in HALF_FILES)
            written = [file.replace(target / file.name) for file in data_first]
        kept = {file.resolve() for file in (*written, *inputs)}
        for name in HALF_FILES:
            for data in target.glob(f"{name}.{'[0-9a-f]' * 8}.data"):
                if data.resolve() not in kept:
                    data.unlink()
    except OSError as error:
        raise OutputError(
            f"cannot write the halves into {target}: {error.strerror}. Choose another folder."
        ) from error
