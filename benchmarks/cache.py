"""The folder where downloaded and generated benchmark files are kept between runs."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent


def folder() -> Path:
    """The cache folder: $QANALYZE_BENCHMARK_CACHE, or ~/.cache/qanalyze-benchmarks."""
    default = Path.home() / ".cache" / "qanalyze-benchmarks"
    path = Path(os.environ.get("QANALYZE_BENCHMARK_CACHE", default))
    path.mkdir(parents=True, exist_ok=True)
    return path


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cached file or folder `name`. `build(path)` makes it the first time."""
    path = folder() / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as work:
            build(Path(work) / path.name)
            os.replace(Path(work) / path.name, path)
    return path


def cached_feeds(name: str, make: Callable[[], Sequence[Mapping[str, np.ndarray]]]) -> Path:
    """The cached folder `name`, with one .npz for each feed that `make()` returns."""

    def save(path: Path) -> None:
        path.mkdir()
        for index, feed in enumerate(make()):
            np.savez(path / f"{index:02}.npz", **feed)

    return cached(name, save)


def supplied(variable: str, name: str) -> Path:
    """The file or folder `name`, inside the folder that an environment variable names."""
    advice = "docs/benchmarks.md says where to get it."
    if variable not in os.environ:
        raise SystemExit(f"Set ${variable} to a folder that holds {name}. {advice}")
    path = Path(os.environ[variable]) / name
    if not path.exists():
        raise SystemExit(f"${variable} names a folder without {name}. {advice}")
    return path


def peer_python() -> str:
    """The interpreter that has torch, transformers and NNCF: $QANALYZE_PEER_PYTHON, or this one."""
    return os.environ.get("QANALYZE_PEER_PYTHON", sys.executable)
