"""A result's main table, as CSV and as a DataFrame."""

import csv
import io
import json
from typing import Any

from qanalyze.errors import OptionError
from qanalyze.records import stored_fields, to_plain
from qanalyze.results.base import Result

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_FIRST = ("step", "name", "op", "tensor", "fused")


def _records(result: Result) -> list[dict[str, Any]]:
    rows = result._rows()
    keys = stored_fields(rows[0]) if rows else []
    keys.sort(key=lambda key: _FIRST.index(key) if key in _FIRST else len(_FIRST))
    return [{key: getattr(row, key) for key in keys} for row in rows]


def to_csv(result: Result) -> str:
    """One line for each row. Lists are JSON, and an undefined value is empty."""
    records = _records(result)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(records[0] if records else ["name"])
    writer.writerows([_cell(value) for value in record.values()] for record in records)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would run a name that looks like a formula
        risky = value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS)
        return f"'{value}" if risky else value
    plain = to_plain(value)
    return json.dumps(plain) if isinstance(plain, list | dict | bool) else plain


def to_frame(result: Result) -> Any:
    """The same table for pandas."""
    try:
        import pandas
    except ImportError:
        raise OptionError("to_pandas() needs pandas. Run `pip install pandas`.") from None
    return pandas.DataFrame(_records(result))
