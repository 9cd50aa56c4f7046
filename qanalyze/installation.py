"""Checking that exactly one build of onnxruntime is installed.

onnxruntime-gpu, onnxruntime-openvino and the other builds all put their files in the same folder,
`onnxruntime/`, and pip does not notice. So installing qanalyze, which requires the plain build,
overwrites any other. Uninstalling one of two builds then deletes the files of both.
"""

import os
import re
import shlex
import sys
import warnings
from contextlib import suppress
from functools import cache
from importlib.machinery import NamespaceLoader
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from qanalyze.errors import MachineError, MachineWarning

LOWEST_ONNXRUNTIME = (1, 24, 1)
_PLAIN = "onnxruntime"


class _Build(NamedTuple):
    """An installed package that provides the module `onnxruntime`."""

    name: str
    version: str
    is_from_uv: bool

    @property
    def requirement(self) -> str:
        """The version that the user chose, as it fits their drivers, unless it is too old."""
        if tuple(map(int, re.findall(r"\d+", self.version)[:3])) >= LOWEST_ONNXRUNTIME:
            return f"{self.name}=={self.version}"
        return f"{self.name}>={'.'.join(map(str, LOWEST_ONNXRUNTIME))}"


@cache
def check_onnxruntime() -> None:
    """Raise if onnxruntime is missing, and warn if two builds of it are installed."""
    builds = _installed_builds()
    if not _can_be_imported():
        if not builds:
            raise MachineError(
                "onnxruntime is not installed. Install it, or another build such as "
                f"onnxruntime-gpu:\n{_pip('install', _PLAIN, uses_uv=False)}"
            )
        raise MachineError(
            f"the files of {builds[-1].name} are gone, as happens when another build of "
            f"onnxruntime is uninstalled. To bring them back, run:\n{_repair(builds)}"
        )
    if len(builds) > 1:
        names = " and ".join(build.name for build in builds)
        warnings.warn(
            f"{names} are installed together. They overwrite each other's files, so the providers "
            f"of {builds[-1].name} may be missing. To keep only that build, run:\n"
            f"{_repair(builds)}",
            MachineWarning,
            stacklevel=2,
        )


def _can_be_imported() -> bool:
    """Python would import a folder that an uninstaller has left behind, as an empty namespace."""
    if hasattr(sys.modules.get(_PLAIN), "InferenceSession"):
        return True
    spec = find_spec(_PLAIN)
    return spec is not None and not isinstance(spec.loader, NamespaceLoader | None)


def _installed_builds() -> list[_Build]:
    """The plain build comes first. Plug-ins such as onnxruntime-qnn have folders of their own.

    `importlib.metadata` would read the list of files of every installed package to find these.
    """
    builds: dict[str, _Build] = {}
    for folder in (entry for entry in sys.path if isinstance(entry, str)):
        with suppress(OSError, ValueError):
            for info in Path(folder).glob("onnxruntime*.dist-info"):
                if _owns_the_module(info):
                    name, _, version = info.stem.partition("-")
                    installer = info / "INSTALLER"
                    is_from_uv = installer.is_file() and installer.read_bytes().strip() == b"uv"
                    builds.setdefault(name, _Build(name.replace("_", "-"), version, is_from_uv))
    return sorted(builds.values())


def _owns_the_module(info: Path) -> bool:
    record = info / "RECORD"
    return record.is_file() and b"\nonnxruntime/__init__.py," in b"\n" + record.read_bytes()


def _repair(builds: list[_Build]) -> str:
    """The commands that leave only the last of these builds, with all its files."""
    *others, kept = builds
    uses_uv = builds[0].is_from_uv
    commands = []
    if others:
        unasked = [] if uses_uv else ["-y"]
        names = [build.name for build in others]
        commands.append(_pip("uninstall", *unasked, *names, uses_uv=uses_uv))
    reinstall = ["--force-reinstall", "--no-deps", kept.requirement]
    commands.append(_pip("install", *reinstall, uses_uv=uses_uv))
    return "\n".join(commands)


def _pip(action: str, *arguments: str, uses_uv: bool) -> str:
    """An indented command for the environment that is running, which need not be the active one."""
    if uses_uv:
        words = ["uv", "pip", action, "--python", sys.executable, *arguments]
    else:
        words = [sys.executable, "-m", "pip", action, *arguments]
    if os.name == "nt":  # its shells read an unquoted > as a redirection
        return "  " + " ".join(f'"{word}"' if {" ", ">"} & set(word) else word for word in words)
    return "  " + shlex.join(words)
