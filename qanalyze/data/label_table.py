"""Labels in a text file: one a line, or a column of a table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from qanalyze.data.dataset import Dataset
from qanalyze.data.sheet import INDEX_NAME, LABEL_NAME, Sheet, counts_rows, open_sheet
from qanalyze.data.table import ONE_COLUMN, TableRow, TextTable, is_number, open_table
from qanalyze.errors import DataError, listing
from qanalyze.metrics.figures import Array

_MOST_TITLE_ROWS = 6


def read_lines(path: Path) -> list[str]:
    """The lines of a file that hold something."""
    return [row.cells[0] for row in TextTable(path, ONE_COLUMN).rows()]


def read_label_table(path: Path, data: Dataset) -> tuple[Array, list[str], bool]:
    """The labels, what to tell the user, and whether file names put them in `data`'s order."""
    sheet = _with_word_header(_one_column_if_commas(open_sheet(open_table(path))), data)
    rows = list(sheet.body())
    if not rows:
        raise DataError(f"{path.name} holds no labels. Give one for each sample.")
    columns = list(zip(*(row.cells for row in rows), strict=True))
    key = next((c for c, cells in enumerate(columns) if _names_samples(cells, data)), None)
    key = key if len(columns) > 1 else None
    chosen = _label_columns(sheet, columns, key)
    notes = sheet.notes
    if key is not None:
        rows = _in_order(rows, key, data, path.name)
        notes.append(f"The labels in {path.name} were matched to the samples by file name.")
    else:
        _check_order(sheet, columns, chosen)
    rows = [TableRow(row.line, [row.cells[column] for column in chosen]) for row in rows]
    return label_values(sheet.table, rows), notes, key is not None


def _one_column_if_commas(sheet: Sheet) -> Sheet:
    """Decide whether `0,5` is one label with a decimal comma, or two columns of integers."""
    table = sheet.table
    rows = [row for row in table.head() if not sheet.above or row.line > sheet.above[-1].line]
    split = [row for row in rows if len(row.cells) == 2]
    whole = all(cell.lstrip("-−").isdecimal() for row in rows for cell in row.cells)
    if table.separator != "," or not split or not whole or max(len(r.cells) for r in rows) > 2:
        return sheet
    if any(len(row.cells) > 1 for row in sheet.above[-1:]):
        return sheet
    one_hot = all(sorted(row.cells) == ["0", "1"] for row in rows)
    if len(split) == len(rows) and (one_hot or counts_rows([row.cells[0] for row in rows])):
        return sheet
    if sheet.above or len(split) < len(rows):
        return open_sheet(replace(table, separator=ONE_COLUMN))
    raise DataError(
        f"{table.at(split[0].line)} holds {','.join(split[0].cells)}, which may be one number with "
        "a decimal comma, or two cells. Add a header that names each column."
    )


def _with_word_header(sheet: Sheet, data: Dataset) -> Sheet:
    """Find a header that looks like a label, by its wording or because there is a row too many."""
    if sheet.header is not None:
        return sheet
    rows = list(sheet.body())
    uses = Counter(row.cells[-1] for row in rows)
    top = rows[: min(_MOST_TITLE_ROWS, len(rows) - 1)]
    named = [n for n, row in enumerate(top, 1) if any(map(LABEL_NAME.fullmatch, row.cells))]
    spare = len(rows) - (data.available or data.source_samples)
    if named and spare and uses[top[named[0] - 1].cells[-1]] < len(rows) // 4 + 2:
        count = named[0]
    elif spare == 1 and sheet.doubtful is not None:
        count = 1
    elif spare == 1 and len(rows) > 2 and rows[0].cells == ["0"]:
        raise DataError(
            f"{sheet.table.path.name} holds {len(rows)} labels, but {data.description} holds "
            f"{len(rows) - 1} samples. If the 0 at its top is the header that pandas writes, "
            "change it to 'label'. Otherwise give one label for each sample."
        )
    elif 0 < spare <= len(top) and len(uses) < len(rows) / 2:
        lone = all(uses[r.cells[-1]] == 1 and not is_number(r.cells[-1]) for r in top[:spare])
        count = spare if lone else 0
    else:
        count = 0
    if not count:
        return sheet
    last = rows[count - 1]
    above = [row for row in sheet.table.head() if row.line <= last.line]
    return replace(sheet, header=last.cells, above=above)


def _label_columns(sheet: Sheet, columns: Sequence[Sequence[str]], key: int | None) -> list[int]:
    header = sheet.header or ["?"] * len(columns)
    left = [column for column in range(len(columns)) if column != key]
    counter = counts_rows(columns[0]) and not LABEL_NAME.fullmatch(header[0])
    if len(left) > 1 and counter and left[0] == 0:
        left = left[1:]
    left = [column for column in left if not INDEX_NAME.fullmatch(header[column])]
    if not left:
        raise DataError(
            f"{sheet.table.path.name} has only the column {listing(header)}, which names samples. "
            "Add a column headed 'label'."
        )
    named = [column for column in left if LABEL_NAME.fullmatch(header[column])]
    if len(named) == 1 and not (header[named[0]].lower() == "y" and "x" in map(str.lower, header)):
        return named
    numeric = [column for column in named or left if is_number(columns[column][0])]
    if len(left) == 1 or len(numeric) == len(left):
        return left
    if len(numeric) == 1:  # beside a file name, or a class's number beside its name
        return numeric
    raise DataError(
        f"{sheet.table.path.name} has {len(columns)} columns, and it is not clear which holds the "
        "labels. Head that one 'label', or keep it alone."
    )


def _check_order(sheet: Sheet, columns: Sequence[Sequence[str]], chosen: Sequence[int]) -> None:
    """Refuse a table whose id column is shuffled: its rows are not in the samples' order."""
    for column, cells in enumerate(columns):
        if column not in chosen and all(cell.isdecimal() and len(cell) < 12 for cell in cells):
            ordered = sorted(cells, key=int)
            is_id = sheet.header and INDEX_NAME.fullmatch(sheet.header[column])
            if is_id and counts_rows(ordered) and ordered != list(cells):
                raise DataError(
                    f"column {column + 1} of {sheet.table.path.name} numbers the samples, but out "
                    "of order. Sort the rows as the samples are, and remove that column."
                )


def _spellings(name: str) -> list[str]:
    """The ways in which a table may name a sample's file, the most exact first."""
    path = PurePosixPath(name)
    return [name, path.name] + ([] if is_number(path.stem) else [path.stem])


def _path_suffixes(cell: str) -> list[str]:
    """A path, and what is left of it without each of its leading folders."""
    parts = cell.replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _sample_names(data: Dataset) -> list[str]:
    return [name for index in range(data.source_samples) if (name := data.sample_name(index))]


def _names_samples(cells: Sequence[str], data: Dataset) -> bool:
    known = {spelling for name in _sample_names(data) for spelling in _spellings(name)}
    return bool(known) and any(end in known for cell in cells for end in _path_suffixes(cell))


def _in_order(rows: Sequence[TableRow], key: int, data: Dataset, origin: str) -> list[TableRow]:
    by_name: dict[str, list[TableRow]] = {}
    for row in rows:
        for end in _path_suffixes(row.cells[key]):
            by_name.setdefault(end, []).append(row)
    names = _sample_names(data)
    shared = Counter(spelling for name in names for spelling in set(_spellings(name)))
    ordered = []
    for name in names:
        keys = [s for s in _spellings(name) if s in by_name and (s == name or shared[s] == 1)]
        found = by_name[keys[0]] if keys else []
        if len(found) != 1:
            lines = f" (lines {listing(str(row.line) for row in found)})" if found else ""
            raise DataError(
                f"{origin} has {len(found) or 'no'} rows for {name}{lines}. Give each sample one, "
                "under its path inside the folder."
            )
        ordered += found
    return ordered


def label_values(table: TextTable, rows: Sequence[TableRow]) -> Array:
    """Cells that hold only labels, as numbers or else as class names."""
    cells = [cell for row in rows for cell in row.cells]
    if 2 * sum(map(is_number, cells)) > len(cells) or len(cells) > len(rows):
        mark = table.decimal_mark(rows)
        return np.array([table.numbers(row, mark) for row in rows])
    for row in rows:
        if not row.cells[0]:
            raise DataError(f"{table.at(row.line)} has no label. Fill it in.")
    return np.array(cells)
