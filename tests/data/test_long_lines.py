"""Very long lines in each kind of table."""

import tracemalloc

import numpy as np
import pytest

from qanalyze.data.box_labels import _yolo_lines
from qanalyze.data.label_table import read_label_table, read_lines
from qanalyze.data.text_table import read_text_table
from qanalyze.errors import DataError
from tests.data.helpers import joined, opened, spec

READERS = {
    "samples": lambda path: opened(path, spec(["n", 64])),
    "labels": lambda path: read_label_table(path, opened(np.eye(2, dtype="f4"), spec(["n", 2]))),
    "classes": read_lines,
    "text": read_text_table,
    "boxes": _yolo_lines,
}


@pytest.mark.parametrize(
    ("reader", "separator"),
    [
        *(("samples", separator) for separator in ",;\t| "),
        *(("labels", separator) for separator in ", "),
        ("classes", ","),
        *(("text", separator) for separator in ",\t"),
        ("boxes", " "),
    ],
)
def test_a_very_long_line_is_refused_in_memory_of_about_its_size(tmp_path, reader, separator):
    path = tmp_path / "table.csv"
    path.write_text("\n" + f"1.5{separator}" * 300_000 + "\n")
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"line 2 of table.csv has over [\d,]+ cells"):
            READERS[reader](path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * path.stat().st_size


@pytest.mark.parametrize(("separator", "width"), [(",", 40_000), (" ", 40_000), (",", "values")])
def test_a_long_line_that_fits_the_input_is_read(tmp_path, separator, width):
    values = np.random.default_rng(0).integers(-999, 999, (1, 40_000)).astype("f4") / 4
    np.savetxt(tmp_path / "table.csv", values, "%.2f", separator)
    assert np.array_equal(joined(opened(tmp_path / "table.csv", spec(["n", width]))), values)
