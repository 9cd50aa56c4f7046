"""Samples in a .csv or .tsv file, one a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from qanalyze.data.dataset import Feeds, Source, even_batches
from qanalyze.data.fit import is_float
from qanalyze.data.folders import digest_files
from qanalyze.data.options import DataOptions
from qanalyze.data.scratch import Scratch
from qanalyze.data.sheet import INDEX_NAME, LABEL_NAME, Sheet, counts_rows, open_sheet
from qanalyze.data.slots import Slot, batch_size
from qanalyze.data.table import HEAD_ROWS, ONE_COLUMN, TableRow, is_number, open_table
from qanalyze.errors import DataError, listing
from qanalyze.metrics.figures import Array

_EXACT_INTEGERS = 2**53


def rows_source(path: Path, slots: Sequence[Slot], options: DataOptions) -> Source:
    """Parse the rows once, into a temporary file that every pass reads."""
    slot = _only_slot(path, slots)
    step = batch_size(slots, options.batch_size)
    sheet, columns, notes = _features(path, slot)

    def picked(row: TableRow) -> TableRow:
        whole = len(columns) == len(row.cells)
        return row if whole else TableRow(row.line, [row.cells[column] for column in columns])

    mark = sheet.table.decimal_mark(map(picked, sheet.body()))
    scratch = Scratch()
    count = 0
    for count, row in enumerate(sheet.body(), 1):
        if count <= max(options.samples or count, step):
            values = sheet.table.numbers(picked(row), mark)
            scratch.append(_typed(values, slot, sheet.table.at(row.line)).tobytes())
    fixed = slot.batch_axis == 0 and slot.batch is not None
    if fixed and count < step:
        raise DataError(
            f"the model's batch is fixed at {step}, but {path.name} holds only {count} rows. "
            f"Give at least {step}."
        )
    sizes, left_over = even_batches(count, options.samples, step, fixed)
    row_bytes = len(columns) * slot.dtype.itemsize

    def read(indices: Sequence[int]) -> Feeds:
        for index in indices:
            with scratch.at(index * step * row_bytes) as file:
                content = file.read(int(sizes[index]) * row_bytes)
            values = np.frombuffer(content, slot.dtype)
            yield {slot.name: values.reshape(_feed_shape(slot, int(sizes[index])))}

    told = (*sheet.notes, *notes, *left_over)
    return Source(path.name, sizes, read, lambda: digest_files([path]), count, told, (path,))


def _only_slot(path: Path, slots: Sequence[Slot]) -> Slot:
    if len(slots) != 1:
        raise DataError(
            f"{path.name} can feed one input, but the model has {len(slots)} "
            f"({listing(slot.name for slot in slots)}). Give a .npz file with those keys."
        )
    slot = slots[0]
    if slot.sequence or slot.dtype.hasobject or _feed_shape(slot, 1).count(-1) > 1:
        raise DataError(
            f"{path.name} holds flat rows of numbers, but input {slot.name!r} wants {slot}. "
            "Give a .npy file, or fix the open dimensions with --shape."
        )
    return slot


def _feed_shape(slot: Slot, size: int) -> tuple[int, ...]:
    """The shape of a batch, with −1 for an open dimension."""
    dims = (None, None) if slot.shape is None else slot.shape
    return tuple(
        size if axis == slot.batch_axis else dim if isinstance(dim, int) else -1
        for axis, dim in enumerate(dims)
    )


def _features(path: Path, slot: Slot) -> tuple[Sheet, list[int], list[str]]:
    """The table, and those of its columns that hold the input's values."""
    shape = _feed_shape(slot, 1)
    known = abs(math.prod(shape))
    wanted = None if -1 in shape else known
    sheet = open_sheet(open_table(path))
    if wanted == 1 and sheet.table.separator == "," and sheet.header is None:
        sheet = _with_decimal_commas(sheet)
    head = list(islice(sheet.body(), HEAD_ROWS))
    every = range(len(sheet.columns))
    spare = [] if len(every) == wanted else [c for c in every if _is_spare(sheet, head, c, wanted)]
    columns = [column for column in every if column not in spare]
    if not any(is_number(cell) for row in head for cell in row.cells):
        raise DataError(f"{path.name} holds no rows of numbers. Give one row for each sample.")
    if len(columns) != (wanted or len(columns)) or not columns or len(columns) % max(known, 1):
        raise DataError(
            f"input {slot.name!r} wants {slot}, but the rows of {path.name} hold {len(columns)} "
            "values. Keep only the input's columns, or head the others 'id' or 'label'. A file "
            "with decimal commas needs semicolons or tabs between its cells."
        )
    notes = []
    if sheet.header is not None and len(columns) > 1:
        names = [sheet.header[column] for column in columns]
        notes.append(f"Columns were fed in the file's order: {listing(names, 4)}.")
    if spare:
        names = [(sheet.header and sheet.header[c]) or f"column {c + 1}" for c in spare]
        notes.append(f"Not fed from {path.name}, as they are ids or labels: {listing(names)}.")
    if len(columns) > 2 and head[0].cells == [str(number) for number in every]:
        notes.append(
            f"The first row of {path.name} counts 0, 1, 2 and so on, and was read as a sample. "
            "Remove it if it is a header."
        )
    return sheet, columns, notes


def _with_decimal_commas(sheet: Sheet) -> Sheet:
    """Where one number a row is wanted, 0,5 is that number, unless the 0 counts the rows."""
    whole = open_sheet(replace(sheet.table, separator=ONE_COLUMN))
    rows = [row for row in sheet.table.head() if is_number(row.cells[0])]
    plain = all(is_number(row.cells[0]) for row in islice(whole.body(), HEAD_ROWS))
    digits = all(len(row.cells) < 3 and "." not in "".join(row.cells) for row in rows)
    return whole if plain and digits and not counts_rows([row.cells[0] for row in rows]) else sheet


def _is_spare(sheet: Sheet, head: Sequence[TableRow], column: int, wanted: int | None) -> bool:
    if sheet.header is not None:
        name = sheet.header[column]
        if INDEX_NAME.fullmatch(name) or (LABEL_NAME.fullmatch(name) and (wanted or name != "y")):
            return True
    return column == 0 and wanted is not None and counts_rows([row.cells[0] for row in head])


def _typed(values: Array, slot: Slot, place: str) -> Array:
    with np.errstate(all="ignore"):
        cast = values.astype(slot.dtype)
    if is_float(slot.dtype):
        changed = np.isfinite(values) & ~np.isfinite(cast)
    else:
        changed = (cast != values) | (np.abs(values) >= _EXACT_INTEGERS)
    if changed.any():
        raise DataError(
            f"input {slot.name!r} wants {slot.dtype}, but {place} holds {values[changed][0]:g}, "
            "which cannot be read as that type exactly. Mend the cell, or give a .npy file."
        )
    return cast
