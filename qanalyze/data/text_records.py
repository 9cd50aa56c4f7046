"""Records of text, from JSON Lines, JSON, Parquet and Python. A table's rows are records too."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.data.table import read_lines
from qanalyze.errors import DataError

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")


@dataclass(frozen=True)
class Records:
    """Data in which the text and the labels are still to be found."""

    origin: str
    items: Sequence[Any]
    """Each is a mapping of keys to values, or else a bare string, pair of strings or chat."""
    numbers: Sequence[int]
    unit: str = "line"
    """Messages point to an item by this word and its number, as in "line 3"."""
    has_names: bool = True
    """False for a table without a header, whose keys are "column 1", "column 2" and so on."""
    notes: tuple[str, ...] = ()

    def place(self, index: int) -> str:
        """Where an item is, for messages."""
        return f"{self.unit} {self.numbers[index]} of {self.origin}"

    def columns(self) -> dict[str, list[Any]]:
        """The values under each key, without those that are null or blank."""
        columns: dict[str, list[Any]] = {}
        for item in self.items:
            for key, value in item.items() if isinstance(item, Mapping) else ():
                values = columns.setdefault(str(key), [])
                if not is_blank(value):
                    values.append(value)
        return columns


def is_blank(value: Any) -> bool:
    """Whether a value is null, NaN or a string of white space."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def text_lines(path: Path) -> list[str]:
    """The lines of a file, each with its line feed. A byte that cannot be decoded is an error."""
    try:
        return list(read_lines(path, errors="strict"))
    except UnicodeError as error:
        raise DataError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from error


def read_records(path: Path) -> Records:
    """The records of a file with one of `RECORD_SUFFIXES`."""
    if path.suffix.lower() == ".parquet":
        return _counted(path, _parquet_rows(path), "row")
    lines = text_lines(path)
    if path.suffix.lower() == ".json":
        try:
            whole = json.loads("".join(lines))
            return _counted(path, whole if isinstance(whole, list) else [whole], "record")
        except (ValueError, RecursionError) as error:
            # Hugging Face's `Dataset.to_json` writes JSON Lines under this suffix.
            if getattr(error, "msg", None) != "Extra data":
                raise DataError(f"{path.name} is not valid JSON: {error}.") from error
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    return Records(path.name, [_parsed(lines[n - 1], n, path) for n in numbers], numbers)


def given_records(source: Any) -> Records | None:
    """The items of a list, a pandas DataFrame or Series, or an array of strings."""
    has_names = True
    if hasattr(source, "notna"):
        if not any(t.kind in "OU" for t in (source.dtypes if source.ndim == 2 else [source.dtype])):
            return None
        source = source.astype(object).where(source.notna(), None)
        if source.ndim == 2:
            has_names = any(isinstance(name, str) for name in source.columns)
            rows = source.to_dict("records")
            source = [{key: _as_list(cell) for key, cell in row.items()} for row in rows]
        else:
            source = list(map(_as_list, source))
    elif isinstance(source, np.ndarray) and source.dtype.kind in "OUT":
        source = source.tolist()
    if not isinstance(source, list | tuple):
        return None
    return Records("the texts given", source, range(len(source)), "item", has_names)


def _as_list(cell: Any) -> Any:
    """pandas reads a list in a Parquet file, such as a chat, as an array."""
    return cell.tolist() if isinstance(cell, np.ndarray) else cell


def _counted(path: Path, items: Sequence[Any], unit: str) -> Records:
    return Records(path.name, items, range(1, len(items) + 1), unit)


def _parsed(line: str, number: int, path: Path) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"line {number} of {path.name} is not JSON. Put one whole record on each line."
        ) from error


def _parquet_rows(path: Path) -> list[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise DataError(
            f"{path.name} is a Parquet file, and reading one needs pyarrow. Install it with "
            "pip install 'qanalyze[hub]', or save the data as .csv or .jsonl."
        ) from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return list(file.read().to_pylist())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path.name} cannot be read as Parquet: {error}") from error
