"""Reading records from parsed JSON."""

import math
import re
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pytest
from numpy.typing import NDArray

from qanalyze.errors import FormatError
from qanalyze.records import from_plain


@dataclass(frozen=True)
class Limit:
    bits: int
    bounds: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self):
        if self.bits < 2:
            raise ValueError("give at least 2 bits.")


@dataclass(frozen=True)
class Sheet:
    values: list[float] = field(default_factory=list)
    optional: float | None = 1.0
    count: int | float = 0
    limits: dict[str, Limit | str] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    side: Literal["a", "b"] = "a"
    table: NDArray[Any] | None = None
    _private: int = 0


def test_words_and_null_are_numbers_unless_the_field_is_optional():
    data = {"values": ["inf", "-inf", None, 2], "optional": None, "table": [[1, "inf"]], "count": 3}
    sheet = from_plain(Sheet, data, "the sheet")
    np.testing.assert_equal(sheet.values, [math.inf, -math.inf, math.nan, 2.0])
    assert (sheet.optional, sheet.table.tolist()) == (None, [[1, math.inf]])
    assert (type(sheet.values[3]), type(sheet.count)) == (float, int)


def test_a_lenient_reader_skips_unknown_and_private_keys():
    data = {"later": 1, "_private": 1, "limits": {"x": {"bits": 4, "bounds": [1, 2], "new": 0}}}
    assert from_plain(Sheet, data, "", strict=False) == Sheet(limits={"x": Limit(4, (1, 2))})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "the file must be an object, not []."),
        ({"valeus": []}, "unknown key 'valeus'. Did you mean 'values'"),
        ({"values": [1, "2"]}, 'values[1] must be a number, not "2".'),
        ({"values": [True]}, "values[0] must be a number, not true."),
        ({"values": [10**400]}, "values[0] must be a number, not 1000"),
        ({"names": "abc"}, 'names must be a list, not "abc".'),
        ({"side": "c"}, "side is \"c\". Input should be 'a' or 'b'."),
        ({"limits": {"x": 3}}, "limits.x must be an object or text, not 3."),
        ({"limits": {"/a.b": {}}}, "limits['/a.b'].bits is missing."),
        ({"limits": {"x": {"bit": 4}}}, "in limits.x, unknown key 'bit'. Did you mean 'bits'?"),
        ({"limits": {"x": {"bits": 4.0}}}, "limits.x.bits must be a whole number, not 4.0."),
        ({"limits": {"x": {"bits": 1}}}, "in limits.x, give at least 2 bits."),
        ({"limits": {"x": {"bits": 4, "bounds": [1]}}}, "limits.x.bounds[1] is missing."),
        ({"table": [[1], [1, 2]]}, "in table, the rows must have one length."),
    ],
)
def test_an_error_names_the_file_the_key_and_what_was_found(data, message):
    with pytest.raises(FormatError, match=re.escape(f"the sheet: {message}")):
        from_plain(Sheet, data, "the sheet")


def test_only_reading_imports_pydantic():
    program = "import sys, qanalyze.commands.stats; sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
