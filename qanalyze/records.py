"""Dataclasses to strict JSON and back, checked against their type annotations.

Infinities are the strings "inf" and "-inf", and NaN is null. A field whose name starts with an
underscore is not stored. A missing key takes its field's default, so a field that a later version
adds needs one.
"""

import dataclasses
import inspect
import json
import math
import os
import sys
import types
import typing
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numpy as np

from qanalyze import limits
from qanalyze.errors import FormatError, listing, suggest
from qanalyze.files import PathLike

T = TypeVar("T")
_WORDS: dict[str | None, float] = {"inf": math.inf, "-inf": -math.inf, None: math.nan}
_KINDS = {bool: "true or false", int: "a whole number", str: "text", float: "a number"}


def stored_fields(record: Any) -> list[str]:
    """The names of a dataclass's fields that are stored."""
    return [field.name for field in dataclasses.fields(record) if not field.name.startswith("_")]


def to_plain(value: Any) -> Any:
    """`value` as the dicts, lists, numbers and strings of strict JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {name: to_plain(getattr(value, name)) for name in stored_fields(value)}
    return [item if type(item) is float and item - item == 0 else to_plain(item) for item in value]


def dumps(value: Any) -> str:
    """Strict JSON text, with one line for each row and for each list of numbers."""

    def text(item: Any, depth: int) -> str:
        pad = "  " * (depth + 1)
        if isinstance(item, dict) and item and depth < 2:
            lines = [f"{pad}{json.dumps(key)}: {text(v, depth + 1)}" for key, v in item.items()]
            return "{\n" + ",\n".join(lines) + f"\n{pad[2:]}}}"
        if isinstance(item, list) and item and isinstance(item[0], dict) and depth < 2:
            return "[\n" + ",\n".join(pad + text(row, 2) for row in item) + f"\n{pad[2:]}]"
        return json.dumps(item, allow_nan=False)

    return text(to_plain(value), 0) + "\n"


def read_json(path: PathLike, what: str) -> Any:
    """Parse a JSON file. `what` names its kind in messages."""
    file = Path(path)
    try:
        if file.stat().st_size > limits.MAX_JSON_BYTES:
            raise FormatError(f"the {what} {file} is over {limits.MAX_JSON_BYTES >> 30} GiB.")
        return json.loads(file.read_bytes(), object_pairs_hook=_no_repeats)
    except OSError as error:
        raise FormatError(f"cannot read the {what} {file}: {error.strerror}.") from error
    except FormatError:
        raise
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the {what} {file} is not valid JSON: {error}.") from error


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def from_plain(kind: type[T], data: Any, where: str, *, strict: bool = True) -> T:
    """Rebuild a `kind` from parsed JSON. With `strict`, an unknown key is an error."""
    return cast(T, _Reader(where, strict).read(kind, data, ""))


@cache
def _hints(kind: type) -> dict[str, Any]:
    """The annotations of the stored fields; the others may name what is not imported."""
    stored = stored_fields(kind)
    hints = {}
    for base in reversed(kind.__mro__):
        declared = {k: v for k, v in inspect.get_annotations(base).items() if k in stored}
        holder = types.SimpleNamespace(__annotations__=declared)
        hints.update(typing.get_type_hints(holder, vars(sys.modules[base.__module__])))
    return hints


@dataclasses.dataclass(frozen=True)
class _Reader:
    where: str
    strict: bool

    def wrong(self, path: str, wanted: str, data: Any) -> FormatError:
        found = json.dumps(data)[:40] if not isinstance(data, dict | list) else "a collection"
        return FormatError(f"{self.where}: {path or 'the file'} must be {wanted}, not {found}.")

    def read(self, kind: Any, data: Any, path: str) -> Any:
        if kind is float:
            if type(data) is float or (type(data) is int and abs(data) < 1e308):
                return float(data)
            if isinstance(data, str | None) and data in _WORDS:
                return _WORDS[data]
        if kind is Any or type(data) is kind:
            return data
        if kind in _KINDS:
            raise self.wrong(path, _KINDS[kind], data)
        if dataclasses.is_dataclass(kind):
            return self.record(cast(type, kind), data, path)
        origin, parts = typing.get_origin(kind), typing.get_args(kind)
        if origin in (types.UnionType, typing.Union):
            return self.either(parts, data, path)
        if origin is Literal:
            if any(data == part and type(data) is type(part) for part in parts):
                return data
            raise self.wrong(path, f"one of {listing(map(str, parts), 12)}", data)
        if origin in (dict, Mapping):
            if not isinstance(data, dict):
                raise self.wrong(path, "an object", data)
            return {k: self.read(parts[1], v, f"{path}[{k!r}]") for k, v in data.items()}
        if not isinstance(data, list):
            raise self.wrong(path, "a list", data)
        if origin is np.ndarray:
            return self.array(data, path)
        if origin is tuple and parts[-1] is not ...:
            if len(data) != len(parts):
                raise self.wrong(path, f"a list of {len(parts)}", data)
            return tuple(self.read(p, v, path) for p, v in zip(parts, data, strict=True))
        items = [
            item if type(item) is parts[0] else self.read(parts[0], item, f"{path}[{index}]")
            for index, item in enumerate(data)
        ]
        return tuple(items) if origin is tuple else items

    def either(self, parts: tuple[Any, ...], data: Any, path: str) -> Any:
        if data is None and type(None) in parts:
            return None
        *first, last = (part for part in parts if part is not type(None))
        for part in first:
            try:
                return self.read(part, data, path)
            except FormatError:
                continue
        return self.read(last, data, path)

    def array(self, data: list[Any], path: str) -> Any:
        nested = bool(data) and isinstance(data[0], list)
        rows = self.read(list[list[float]] if nested else list[float], data, path)
        if nested and len({len(row) for row in rows}) > 1:
            raise self.wrong(path, "rows of one length", data)
        return np.array(rows, np.float64)

    def record(self, kind: type, data: Any, path: str) -> Any:
        if not isinstance(data, dict):
            raise self.wrong(path, "an object", data)
        hints = _hints(kind)
        place = f" in {path}" if path else ""
        for key in data if self.strict else ():
            if key not in hints:
                raise FormatError(
                    f"{self.where}: unknown key {key!r}{place}. {suggest(key, hints)}"
                )
        values = {}
        for field in dataclasses.fields(kind):
            if field.name in data and field.name in hints and field.init:
                inner = f"{path}.{field.name}" if path else field.name
                values[field.name] = self.read(hints[field.name], data[field.name], inner)
            elif field.default is field.default_factory is dataclasses.MISSING:
                raise FormatError(f"{self.where}: the key {field.name!r} is missing{place}.")
        try:
            return kind(**values)
        except ValueError as error:
            raise FormatError(f"{self.where}: {path or 'the file'}: {error}") from error
