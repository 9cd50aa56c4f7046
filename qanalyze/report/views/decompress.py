"""What `decompress` shows."""

from qanalyze.report.formats import plural, size
from qanalyze.report.view import Block, Column, Display, Facts, Table
from qanalyze.results.compress import DecompressResult


def blocks(result: DecompressResult, display: Display) -> list[Block]:
    """The sizes, and on request the tensors."""
    lines = [
        ("size", f"{size(result.bytes_before)} to {size(result.bytes_after)}"),
        ("weights", f"{plural(len(result.tensors), 'tensor')} stored as floats again"),
    ]
    summary = Facts(str(result.settings.get("model") or "model"), lines)
    if not (display.all or display.top):
        return [summary]
    columns = [
        Column("tensor", "name", name=True),
        Column("shape", lambda row: "x".join(map(str, row.shape))),
        Column("size", "bytes_after", size),
    ]
    return [summary, Table("Tensors", columns, display.cut(result.tensors), main=True)]
