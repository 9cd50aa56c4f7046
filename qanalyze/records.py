"""Dataclasses to strict JSON and back, checked against their type annotations.

Infinities are the strings "inf" and "-inf", and NaN is null. A field whose name starts with an
underscore is not stored. A missing key takes its field's default, so a field that a later version
adds needs one. pydantic does the checking, and is imported only when a record is read.
"""

import dataclasses
import inspect
import json
import math
import operator
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cache, partial, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import numpy as np

from qanalyze import limits
from qanalyze.errors import FormatError, suggest
from qanalyze.files import PathLike

T = TypeVar("T")
_WORDS: dict[str | None, float] = {"inf": math.inf, "-inf": -math.inf, None: math.nan}
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "an object",
    "dataclass_type": "an object",
}
"""What each of pydantic's errors asks for, in the words of JSON."""
_ALTERNATIVE = "|"
"""The label of each member of a union. pydantic puts it in an error's path, and we take it out."""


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
    from pydantic import ValidationError

    try:
        return cast(T, _validator(cast(Any, kind), strict)(data))
    except ValidationError as error:
        raise FormatError(f"{where}: {_explain(error.errors())}") from None


@cache
def _validator(kind: type, strict: bool) -> Callable[[Any], Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(_as_stored(kind, strict)).validate_python


def _as_stored(kind: Any, strict: bool) -> Any:
    """The annotation that pydantic checks for a `kind`, with this module's conventions."""
    from pydantic import AfterValidator, BeforeValidator, Strict, Tag, WrapValidator

    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is float:
        return Annotated[float, Strict(), BeforeValidator(_word_as_number)]
    if kind in (bool, int, str):
        return Annotated[kind, Strict()]
    if origin is np.ndarray:
        rows = _as_stored(list[float] | list[list[float]], strict)
        return Annotated[rows, AfterValidator(_as_array)]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        fields = [
            (field.name, _as_stored(hints[field.name], strict), copy(field))
            for field in dataclasses.fields(kind)
            if field.name in hints
        ]
        stored = dataclasses.make_dataclass(kind.__name__, fields, kw_only=True)
        return Annotated[stored, WrapValidator(partial(_build, kind, strict))]
    if origin in (None, Literal):
        return kind
    members = [_as_stored(part, strict) for part in parts]
    if origin in (types.UnionType, typing.Union):
        labelled = [m if m is type(None) else Annotated[m, Tag(_ALTERNATIVE)] for m in members]
        return reduce(operator.or_, labelled)
    return origin[*members]


def _word_as_number(data: Any) -> Any:
    return _WORDS.get(data, data) if isinstance(data, str | None) else data


def _as_array(rows: list[Any]) -> Any:
    if len({len(row) for row in rows if isinstance(row, list)}) > 1:
        raise ValueError("the rows must have one length.")
    return np.array(rows, np.float64)


def _build(kind: type, strict: bool, data: Any, validate: Callable[[Any], Any]) -> Any:
    """Make a dataclass of `data`. Its `__post_init__` may raise a ValueError too."""
    if isinstance(data, kind):
        return data
    if strict and isinstance(data, dict):
        known = stored_fields(kind)
        for key in data:
            if key not in known:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), known)}")
    return kind(**vars(validate(data)))


def _explain(errors: Sequence[Any]) -> str:
    """Describe the error that lies deepest in the data.

    For a union, that is the error of the member that the data came nearest to matching.
    """
    paths = [[step for step in error["loc"] if step != _ALTERNATIVE] for error in errors]
    deepest = max(paths, key=len)
    there = [error for error, path in zip(errors, paths, strict=True) if path == deepest]
    steps = (f".{step}" if str(step).isidentifier() else f"[{step!r}]" for step in deepest)
    place, error = "".join(steps).removeprefix(".") or "the file", there[0]
    if error["type"] == "missing":
        return f"{place} is missing."
    if error["type"] == "value_error":
        return f"in {place}, {error['ctx']['error']}" if deepest else str(error["ctx"]["error"])
    found = f"{json.dumps(error['input'], default=repr):.40}"
    if error["type"] not in _WANTED:
        return f"{place} is {found}. {error['msg']}."
    wanted = dict.fromkeys(_WANTED[other["type"]] for other in there if other["type"] in _WANTED)
    return f"{place} must be {' or '.join(wanted)}, not {found}."


def _hints(kind: type) -> dict[str, Any]:
    """The type annotations of the stored fields.

    Those of the other fields are not evaluated, as they may name a type that is not imported.
    """
    stored = stored_fields(kind)
    hints = {}
    for base in reversed(kind.__mro__):
        declared = {k: v for k, v in inspect.get_annotations(base).items() if k in stored}
        holder = types.SimpleNamespace(__annotations__=declared)
        hints.update(typing.get_type_hints(holder, vars(sys.modules[base.__module__])))
    return hints
