"""The spool: a temporary folder through which qanalyze and its hook exchange files.

The hook is the code in `hook/`, which runs inside the user's program. This module is qanalyze's
side: it sets the folder up, and reads what the hook has left there.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qanalyze.errors import MachineError
from qanalyze.programs.hook.tally import totals
from qanalyze.temporary import check_temporary_room, temporary_folder, writing_temporary_files

NO_SESSION = (
    "opened no onnxruntime session that qanalyze could see. It must be a Python program that makes "
    "an InferenceSession, and it must keep PYTHONPATH: not `python -I`, `-E` or `-S`, and no "
    "script that sets it anew."
)
"""Completes a sentence that starts with "The program"."""
_HOOK = Path(__file__).with_name("hook")


@dataclass(frozen=True, kw_only=True)
class SeenModel:
    """A model that the program opened, however often and in however many processes."""

    name: str
    """A name for its file that is unique in the run."""
    sha256: str
    file_names: frozenset[str]
    """The names of the files that it was loaded from. A model given as bytes has none."""
    calls: int
    seconds: float


@dataclass(frozen=True)
class Spool:
    """The folder of one run. `hook/__init__.py` lists its files."""

    folder: Path

    def python_path(self) -> str:
        """The PYTHONPATH under which every Python process installs the hook."""
        site = str(self.folder / "site")
        return os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))

    def models(self) -> list[SeenModel]:
        """The models, in the order in which they were first opened."""
        paths: dict[str, list[Path]] = {}
        for event in self._events("sha256"):
            paths.setdefault(event["sha256"], []).extend(
                [Path(event["path"])] if event["path"] else []
            )
        names, models = _unique_names(paths), []
        for sha256, files in paths.items():
            calls, seconds = totals(self.folder / sha256)
            file_names = frozenset(file.name for file in files)
            models.append(
                SeenModel(
                    name=names[sha256],
                    sha256=sha256,
                    file_names=file_names,
                    calls=calls,
                    seconds=seconds,
                )
            )
        return models

    def problems(self) -> list[str]:
        """What the hook could not do, as sentences."""
        found = list(dict.fromkeys(event["problem"] for event in self._events("problem")))
        with suppress(FileNotFoundError):
            fault = (self.folder / "fault.txt").read_text()
            found.append(f"qanalyze could not watch one of the program's processes: {fault}.")
        try:
            check_temporary_room()  # in a full folder, the hook could not even log its problems
        except MachineError as error:
            found.append(f"qanalyze {error}")
        return found

    def _events(self, key: str) -> Iterator[dict[str, Any]]:
        for line in (self.folder / "log.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # a full disk may have cut the line
                if key in (event := json.loads(line)):
                    yield event


@contextmanager
def open_spool(**settings: Any) -> Iterator[Spool]:
    """A spool for one run. `settings` are the arguments of a `Recorder` or a `Swapper`."""
    # The folder's name is also that of the hook's package, so it has no hyphen.
    with temporary_folder("qanalyze_") as folder:
        with writing_temporary_files():
            for part, pattern in (("hook", "*.py"), ("site", "sitecustomize.py")):
                (folder / part).mkdir()
                for file in _HOOK.glob(pattern):
                    shutil.copyfile(file, folder / part / file.name)
            (folder / "settings.json").write_text(json.dumps(settings), "utf-8")
            (folder / "log.jsonl").touch()
        yield Spool(folder)


def _unique_names(paths: dict[str, list[Path]]) -> dict[str, str]:
    """Name each model after its file, adding the file's folder or the digest where names clash.

    So unet/model.onnx beside vae/model.onnx is unet-model.onnx.
    """
    choices = {}
    for sha256, files in paths.items():
        file = files[0] if files else Path("model.onnx")
        name = file.name if file.suffix.lower() == ".onnx" else f"{file.name}.onnx"
        names = [name, f"{file.parent.name}-{name}"] if files else []
        names.append(f"{Path(name).stem}-{sha256[:8]}.onnx")
        choices[sha256] = [name.replace("\\", "-").replace(":", "-") for name in names]
    uses = Counter(name.lower() for names in choices.values() for name in names)
    return {
        sha256: next((name for name in names if uses[name.lower()] == 1), f"{sha256}.onnx")
        for sha256, names in choices.items()
    }
