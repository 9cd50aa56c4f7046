"""`hf:OWNER/NAME[/FILE]`: a repository on the Hugging Face Hub. Nothing else uses the network.

Only the configuration and the models that a command needs are downloaded, into the usual cache.
"""

import glob
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from qanalyze.errors import ModelError, listing, suggest
from qanalyze.folder.configuration import MODEL_SUBFOLDER, is_companion
from qanalyze.folder.layout import ModelFolder
from qanalyze.progress import waiting

_PREFIX = "hf:"


def is_repository(source: Any) -> bool:
    """Whether a model is named as one on the Hub."""
    return isinstance(source, str) and source.startswith(_PREFIX)


def open_repository(source: str) -> ModelFolder:
    """Download the configuration. FILE may be a model, or a folder inside the repository."""
    words = source.removeprefix(_PREFIX).strip("/").split("/")
    if len(words) < 2 or ".." in words:
        raise ModelError(f"{source} names no repository. Write hf:OWNER/NAME[/FILE].")
    repository, inner = "/".join(words[:2]), PurePosixPath(*words[2:])
    with _downloading(source):
        files = _list_files(repository)
    models = [file for file in files if file.suffix == ".onnx"]
    top = inner.parent if inner in models else inner
    top = top.parent if top.name == MODEL_SUBFOLDER else top
    near = [file for file in models if file.parent in (top, top / MODEL_SUBFOLDER)]
    if not near:
        raise ModelError(_no_model(source, repository, inner, models))

    def download(wanted: list[PurePosixPath]) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(str(file)) for file in wanted]
        with _downloading(source):
            return Path(str(snapshot_download(repository, allow_patterns=patterns))) / top

    def fetch(name: str) -> None:
        if not all((root / file.relative_to(top)).exists() for file in _with_weights(name)):
            download(_with_weights(name))

    def _with_weights(name: str) -> list[PurePosixPath]:
        model = top / name
        beside = (file for file in files if file.parent == model.parent and file not in models)
        return [model, *(file for file in beside if file.name.startswith(f"{model.stem}."))]

    inside = (file for file in files if file.is_relative_to(top))
    root = download([file for file in inside if is_companion(file.relative_to(top))])
    names = [str(file.relative_to(top)) for file in sorted(near, key=lambda f: (len(f.parts), f))]
    chosen = str(inner.relative_to(top)) if inner in models else None
    return ModelFolder(source, root, names, fetch, chosen)


def _list_files(repository: str) -> list[PurePosixPath]:
    """List a repository's files. In offline mode, list those that were downloaded before."""
    from huggingface_hub import constants, list_repo_files, snapshot_download

    if not constants.HF_HUB_OFFLINE:
        return list(map(PurePosixPath, list_repo_files(repository)))
    root = Path(str(snapshot_download(repository, allow_patterns=[])))
    return [PurePosixPath(file.relative_to(root).as_posix()) for file in root.rglob("*.*")]


def _no_model(
    source: str, repository: str, inner: PurePosixPath, models: list[PurePosixPath]
) -> str:
    if not models:
        return (
            f"{source} holds no .onnx file. Export it first: "
            f"`optimum-cli export onnx --model {repository} OUT`."
        )
    if inner.name:
        return f"{source} does not exist. {suggest(str(inner), map(str, models))}"
    folders = dict.fromkeys(f"{_PREFIX}{repository}/{file.parent}" for file in models)
    return f"{source} keeps its models in subfolders. Name one: {listing(folders, 3)}."


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the library's bars, which would garble ours, and leave them as the user had them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # in a notebook without widgets
        utils = importlib.import_module("huggingface_hub.utils")
        were_shown = not utils.are_progress_bars_disabled()
        warnings.filterwarnings("ignore", "Cannot disable")  # the user's environment demands them
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown and utils.are_progress_bars_disabled():
            utils.enable_progress_bars()


@contextmanager
def _downloading(source: str) -> Iterator[None]:
    try:
        with _without_progress_bars(), waiting(f"Downloading {source}"):
            yield
    except Exception as error:  # each version of the library has other errors for the network
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise ModelError(
            f"cannot download {source}: {reason}. Check its name, and run `hf auth login` if it "
            "is private. With HF_HUB_OFFLINE=1, what was downloaded before is used."
        ) from error
