"""Samples in a .csv or .tsv file, one a row."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.fit import checked_cast, is_float
from qanalyze.data.folders import digest_files
from qanalyze.data.inputs import Input, batch_size, only_input
from qanalyze.data.numeric_rows import TotalsCheck
from qanalyze.data.options import DataOptions
from qanalyze.data.sampling import select_samples
from qanalyze.data.scratch import Scratch
from qanalyze.data.sheet import INDEX_NAME, LABEL_NAME, Sheet, counts_rows, open_sheet
from qanalyze.data.table import HEAD_ROWS, ONE_COLUMN, TableRow, is_number, open_table
from qanalyze.errors import DataError, listing
from qanalyze.metrics.figures import Array

_EXACT_INTEGERS = 2**53
_MOST_OPEN_CELLS = 1 << 22
_SPARE_CELLS = 1 << 15
"""Room for ids, labels and empty cells. A spreadsheet may save all its 16,384 columns."""


def rows_source(path: Path, specs: Sequence[Input], options: DataOptions) -> Source:
    """Parse the rows once, into a temporary file that every pass reads."""
    spec = _flat_input(path, specs)
    step = batch_size([spec], options.batch_size)
    sheet, columns, notes = _features(path, spec)

    def picked(row: TableRow) -> TableRow:
        whole = len(columns) == len(row.cells)
        return row if whole else TableRow(row.line, [row.cells[column] for column in columns])

    mark = sheet.table.decimal_mark(map(picked, sheet.body()))
    scratch = Scratch()
    totals = TotalsCheck(sheet.table)
    count = 0
    for row in sheet.body():
        values = sheet.table.numbers(picked(row), mark)
        scratch.append(_typed(values, spec, sheet.table.at(row.line)).tobytes())
        totals.add(row.line, values)
        count += 1
    totals.finish()
    fixed = spec.batch_axis == 0 and spec.batch is not None
    taken = select_samples(count, options, step, fixed, path.name)
    row_bytes = len(columns) * spec.dtype.itemsize

    def read(indices: Sequence[int]) -> Feeds:
        for rows in map(taken.batch, indices):
            stored = (scratch.read(row * row_bytes, row_bytes) for row in rows)
            values = np.frombuffer(b"".join(stored), spec.dtype)
            yield {spec.name: values.reshape(_feed_shape(spec, len(rows)))}

    all_notes = (*sheet.notes, *notes, *taken.notes)
    source = Source(path.name, taken.sizes, read, lambda: digest_files([path]), count, all_notes)
    return replace(source, files=(path,), positions=taken.positions)


def _flat_input(path: Path, specs: Sequence[Input]) -> Input:
    spec = only_input(specs, path.name)
    if spec.unbatched:
        raise DataError(
            f"the model combines the rows of {spec.name!r}, as for a point cloud, so the rows of "
            f"{path.name} are not samples. Save each whole sample as a .npy file."
        )
    if spec.sequence or spec.dtype.hasobject or _feed_shape(spec, 1).count(-1) > 1:
        raise DataError(
            f"{path.name} holds flat rows of numbers, but input {spec.name!r} wants {spec}. "
            "Give a .npy file, or fix the open dimensions with --shape."
        )
    return spec


def _feed_shape(spec: Input, size: int) -> tuple[int, ...]:
    """The shape of a batch, with −1 for an open dimension."""
    dims = (None, None) if spec.shape is None else spec.shape
    return tuple(
        size if axis == spec.batch_axis else dim if isinstance(dim, int) else -1
        for axis, dim in enumerate(dims)
    )


def _features(path: Path, spec: Input) -> tuple[Sheet, list[int], list[str]]:
    """The table, and those of its columns that hold the input's values."""
    shape = _feed_shape(spec, 1)
    known = abs(math.prod(shape))
    wanted = None if -1 in shape else known
    sheet = open_sheet(open_table(path, _most_cells(wanted)))
    if wanted == 1 and sheet.table.separator == "," and sheet.header is None:
        sheet = _with_decimal_commas(sheet)
    head = list(islice(sheet.body(), HEAD_ROWS))
    every = range(len(sheet.columns))
    spare = (
        []
        if len(every) == wanted
        else [c for c in every if _is_id_or_label(sheet, head, c, wanted)]
    )
    columns = [column for column in every if column not in spare]
    if not any(is_number(cell) for row in head for cell in row.cells):
        raise DataError(f"{path.name} holds no rows of numbers. Give one row for each sample.")
    if len(columns) != (wanted or len(columns)) or not columns or len(columns) % max(known, 1):
        raise DataError(
            f"input {spec.name!r} wants {spec}, but the rows of {path.name} hold {len(columns)} "
            "values. Keep only the input's columns, or head the others 'id' or 'label'. A file "
            "with decimal commas needs semicolons or tabs between its cells."
        )
    if sheet.doubtful is not None:
        raise DataError(
            f"{sheet.table.at(sheet.doubtful.line)} holds {listing(sheet.doubtful.filled, 4)}, "
            "which may be the names of the columns or the first sample. Head the columns with "
            "words: in place of that line if it is a header, and above it if it is a sample."
        )
    notes = []
    if sheet.header is not None and len(columns) > 1:
        names = [sheet.header[column] for column in columns]
        notes.append(f"Columns were fed in the file's order: {listing(names, 4)}.")
    if spare:
        names = [(sheet.header and sheet.header[c]) or f"column {c + 1}" for c in spare]
        notes.append(f"Not fed from {path.name}, as they are ids or labels: {listing(names)}.")
    return sheet, columns, notes


def _most_cells(wanted: int | None) -> int:
    """The limit on a line's cells, for an input of `wanted` values or of any number of them.

    It is generous, as cells are counted by their separators, and "1,234,567.8" has two more.
    """
    return _MOST_OPEN_CELLS if wanted is None else 4 * wanted + _SPARE_CELLS


def _with_decimal_commas(sheet: Sheet) -> Sheet:
    """For an input of one value, read `0,5` as 0.5, unless the first column is a row index."""
    whole = open_sheet(replace(sheet.table, separator=ONE_COLUMN))
    rows = [row for row in sheet.table.head() if is_number(row.cells[0])]
    plain = all(is_number(row.cells[0]) for row in islice(whole.body(), HEAD_ROWS))
    digits = all(len(row.cells) < 3 and "." not in "".join(row.cells) for row in rows)
    return whole if plain and digits and not counts_rows([row.cells[0] for row in rows]) else sheet


def _is_id_or_label(
    sheet: Sheet, head: Sequence[TableRow], column: int, wanted: int | None
) -> bool:
    if sheet.header is not None:
        name = sheet.header[column]
        if INDEX_NAME.fullmatch(name) or (LABEL_NAME.fullmatch(name) and (wanted or name != "y")):
            return True
    cells = [row.cells[column] for row in head]
    words = all(cells) and not any(re.match(r"\W*\d", cell) or is_number(cell) for cell in cells)
    return wanted is not None and (words or (column == 0 and counts_rows(cells)))


def _typed(values: Array, spec: Input, place: str) -> Array:
    cast, changed = checked_cast(values, spec.dtype)
    if not is_float(spec.dtype):
        changed |= np.abs(values) >= _EXACT_INTEGERS
    if changed.any():
        raise DataError(
            f"input {spec.name!r} wants {spec.dtype}, but {place} holds {values[changed][0]:g}, "
            "which cannot be read as that type exactly. Mend the cell, or give a .npy file."
        )
    return cast
