"""What all results share. A result is frozen, prints nothing, and renders without its model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from qanalyze.errors import ModelError, RefusalError, UnknownNameError, suggest
from qanalyze.files import PathLike, holds_file, write_text
from qanalyze.records import dumps, to_plain
from qanalyze.version import __version__

if TYPE_CHECKING:
    import onnx
    from matplotlib.axes import Axes

SCHEMA = 1
T = TypeVar("T")


def _versions() -> dict[str, str]:
    # onnxruntime is distributed under several names, so only the loaded module knows its version.
    runtime = import_module("onnxruntime").__version__
    return {"qanalyze": __version__, "onnxruntime": runtime, "onnx": metadata.version("onnx")}


def renderer() -> ModuleType:
    """The one step from a result up to what shows it."""
    from qanalyze.report import render

    return render


def look_up(known: Mapping[str, T], name: str, what: str) -> T:
    """`known[name]`, or an error that suggests a similar name."""
    if name not in known:
        raise UnknownNameError(f"there is no {what} {name!r}. {suggest(str(name), known)}")
    return known[name]


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """Something that was not analysed, and why."""

    name: str
    reason: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """A result's attributes are its JSON keys. Subclasses repeat the decorator's arguments."""

    schema: int = SCHEMA
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=_versions)
    environment: dict[str, Any] = field(default_factory=dict)
    """The provider and the CPU's flags, where a model ran."""
    command: str | None = None
    """The command line that made it, if one did."""
    notes: list[str] = field(default_factory=list)
    """What the user should know when reading the figures."""
    _inputs: tuple[Path, ...] = field(default=(), compare=False)
    """The files that were read, which no output may replace."""
    _table = ""
    """The field that holds the main table."""

    def __post_init__(self) -> None:
        # A notebook may change its working folder between reading and saving.
        inputs = tuple(file.absolute() for file in self._inputs)
        vars(self)["_inputs"] = inputs
        if (recipe := vars(self).get("recipe")) is not None:
            vars(self)["recipe"] = replace(recipe, _inputs=inputs)

    def _rows(self) -> Sequence[Any]:
        """The main table, as dataclasses: what CSV, pandas and `result[name]` give."""
        return cast(Sequence[Any], getattr(self, self._table))

    def __getitem__(self, name: str) -> Any:
        """The row with this name, or else the one that covers the node or tensor so named."""
        known: dict[str, Any] = {}
        for key in ("name", "tensor", "fused"):
            for row in self._rows():
                names = getattr(row, key, None) or []
                for alias in [names] if isinstance(names, str) else names:
                    known.setdefault(alias, row)
        return look_up(known, name, "row")

    __iter__ = None  # without this, Python would iterate through __getitem__

    def to_dict(self) -> dict[str, Any]:
        """The result as the plain values of its JSON."""
        return dict(to_plain(self))

    def to_json(self, path: PathLike | None = None) -> str:
        """Strict JSON, also written to `path` if one is given. `load_result` reads it."""
        return self._write(path, dumps(self))

    def to_csv(self, path: PathLike | None = None) -> str:
        """The main table as CSV, also written to `path` if one is given."""
        return self._write(path, renderer().csv(self))

    def to_html(self, path: PathLike | None = None) -> str:
        """A report that needs no network, also written to `path` if one is given."""
        return self._write(path, renderer().html(self))

    def to_pandas(self) -> Any:
        """The main table as a DataFrame."""
        return renderer().frame(self)

    def plot(self, kind: str | None = None, ax: Axes | None = None, **options: Any) -> Axes:
        """Draw one of the result's plots, by default its main one, and return the axes."""
        axes: Axes = renderer().plot(self, kind, ax, **options)
        return axes

    def __repr__(self) -> str:
        return str(renderer().brief(self))

    def __str__(self) -> str:
        return str(renderer().text(self))

    def _repr_html_(self) -> str:
        return str(renderer().summary(self))

    def _write(self, path: PathLike | None, text: str) -> str:
        if path is not None:
            write_text(path, text, self._inputs)
        return text


class Writable(Protocol):
    """A model that a command made."""

    def to_proto(self) -> onnx.ModelProto: ...

    def place(self, path: PathLike, inputs: Iterable[PathLike]) -> PathLike:
        """The model's own file under `path`, which may be a folder. Refuses an unfit place."""

    def check(self, path: PathLike) -> None: ...

    def save(self, path: PathLike, inputs: Iterable[PathLike] = ()) -> None: ...


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelResult(Result):
    """A result that made a model. One loaded from JSON has only the figures."""

    _model: Writable | None = field(default=None, compare=False)

    @property
    def model(self) -> onnx.ModelProto:
        """The model that was made."""
        return self._made().to_proto()

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model, whole or not at all, never over an input, and only if it runs.

        A folder also gets the configuration and the tokenizer that lie beside the float model.
        Without `force`, a quantized model is refused if it is broken or was calibrated on random
        inputs, and a model that missed its target does not replace a file.
        """
        self._refuse(path, force)
        self._made().save(path, self._inputs)

    def _refusal(self, path: PathLike) -> str | None:
        """Why the model should not be written to `path`, and what to do."""
        return None

    def _missed(
        self, path: PathLike, met: bool | None, fix: str = ", or pass --force"
    ) -> str | None:
        if met is False and holds_file(path):
            return f"the model misses its target, and that file exists. Choose another name{fix}."
        return None

    def _refuse(self, path: PathLike, force: bool) -> None:
        file = self._made().place(path, self._inputs)
        if not force and (reason := self._refusal(file)):
            raise RefusalError(f"{path} was not written: {reason}")

    def _made(self) -> Writable:
        if self._model is None:
            raise ModelError("this result holds figures, but no model. Run the command again.")
        return self._model
