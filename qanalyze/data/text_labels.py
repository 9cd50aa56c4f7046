"""The labels that lie beside the texts, in the same table or records."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from qanalyze.data.label_table import label_values
from qanalyze.data.table import TableRow, TextTable
from qanalyze.data.text_records import Records, is_blank
from qanalyze.errors import DataError, listing
from qanalyze.metrics.figures import Array

_UNLABELLED = -1
"""The label of every sample in GLUE's test files."""


def labels_of(records: Records, keys: Sequence[str], kept: Sequence[int]) -> Array:
    """The label of each record in `kept`. `keys` are those that may hold it."""
    if not keys:
        raise DataError(f"{records.origin} has no column of labels. Head one 'label'.")
    if len(keys) > 1:
        raise DataError(
            f"it is not clear which of {listing(keys)} holds the labels of {records.origin}. "
            "Head that one 'label'."
        )
    rows: list[TableRow] = []
    for index in kept:
        item = records.items[index]
        label = item.get(keys[0]) if isinstance(item, Mapping) else None
        values = label if isinstance(label, list | tuple) else [label]
        if not values or any(map(is_blank, values)):
            raise DataError(f"{records.place(index)} has no label. Fill it in, or remove the row.")
        if isinstance(label, Mapping) or (rows and len(values) != len(rows[0].cells)):
            raise DataError(
                f"{records.place(index)} has no single label under {keys[0]!r}. Give each sample "
                "a class, a score, or the same number of scores."
            )
        rows.append(TableRow(records.numbers[index], [str(value).strip() for value in values]))
    labels = label_values(TextTable(Path(records.origin), ","), rows)
    if labels.dtype.kind == "f" and (labels == _UNLABELLED).all():
        raise DataError(
            f"every label in {records.origin} is −1, which marks a sample without one. Use a "
            "file with labels, such as the validation split."
        )
    return labels
