"""What `--acc-bits` adds to the view of `stats` and `compare`."""

from qanalyze.report.formats import count, plural
from qanalyze.report.view import Block, Column, Display, Table, Text
from qanalyze.report.views import common
from qanalyze.results.base import Skipped
from qanalyze.results.stats import StatsResult

_COLUMNS = (
    Column("node", "name", name=True),
    Column("op", "op", optional=True),
    Column("dot over", "overflow_dot", count),
    Column("acc over", "overflow_acc", count),
    Column("needed", "acc_bits_needed", count),
    Column("worst", "acc_bits_worst", count),
)
_MEANING = (
    "over: sums that do not fit, without (dot) and with (acc) the bias. needed: bits for this "
    "data. worst: bits for any input."
)


def accumulator_blocks(result: StatsResult, display: Display) -> list[Block]:
    """The verdict, the layers that need the most bits, and those that have no accumulator."""
    bits = result.settings.get("acc_bits")
    if bits is None:
        return []
    rows = [row for row in result.nodes if row.acc_bits_needed is not None]
    left = [Skipped(name=r.name, reason=r.acc_skipped) for r in result.nodes if r.acc_skipped]
    skipped = common.skipped_blocks(left, display, "No accumulator to check")
    if not rows:
        text = "--acc-bits does not apply: no Conv, Gemm or MatMul here sums integers."
        return [Text(text, "warn"), *skipped]
    over = sum(bool(row.overflow_dot or row.overflow_acc) for row in rows)
    needed = max(row.acc_bits_needed or 0 for row in rows)
    worst = max(row.acc_bits_worst or 0 for row in rows)
    verdict = (
        f"With {bits}-bit accumulators, {over or 'none'} of {plural(len(rows), 'product')} "
        f"{'overflow' if over > 1 else 'overflows'}. This data needs {needed} bits, and no input "
        f"can need more than {worst}."
    )
    ranked = sorted(rows, key=lambda r: (-(r.acc_bits_needed or 0), -(r.overflow_acc or 0)))
    shown = display.cut(rows if display.all else ranked)
    more = f" The widest {len(shown)} of {len(rows)}." if len(shown) < len(rows) else ""
    table = Table("", _COLUMNS, shown, _MEANING + more).without_empty_columns()
    return [Text(verdict, "bad" if over else "good"), table, *skipped]
