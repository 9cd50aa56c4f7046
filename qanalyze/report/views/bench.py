"""What `bench` shows."""

from collections import defaultdict

from qanalyze.report.formats import number, percent, plural, size, times
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views.verdict import speed_phrase
from qanalyze.results.bench import (
    FLOAT_ACTIVATIONS,
    NOT_QUANTIZED,
    BenchResult,
    BenchRow,
    FloatNode,
)

_NAMED = 3


def blocks(result: BenchResult, display: Display) -> list[Block]:
    """The times, the machine, and what stays in float in each quantized model."""
    columns = [
        Column("model", "name", name=True),
        Column("ms", "ms", number),
        Column("spread", _spread, "±{:.1%}".format),
        Column("speed", "speedup", times),
        Column("integer", "integer_share", percent),
        Column("size", "bytes", size, optional=True),
    ]
    caption = (
        "The median run, and half of the range between the quartiles. Integer: the share of the "
        "matrix work that runs in integer kernels."
    )
    shown = [row for row in result.models if _is_quantized(row) and row.float_nodes]
    return [
        Text(_headline(result)),
        Table("", columns, result.models, caption, main=True).without_empty_columns(),
        *([_machine(result)] if any(row.ms for row in result.models) else []),
        *(_float_nodes(row, display) for row in shown),
    ]


def _spread(row: BenchRow) -> float | None:
    return (
        (row.ms_high - row.ms_low) / 2 / row.ms if row.ms and row.ms_low and row.ms_high else None
    )


def _headline(result: BenchResult) -> str:
    if not any(row.ms for row in result.models):
        return "No model was timed."
    first, *others = result.models
    sentences = [f"{first.name} takes {number(first.ms)} ms."]
    sentences += [f"{row.name} is {speed_phrase(row.speedup or 1, first.name)}." for row in others]
    return " ".join(sentences)


def _machine(result: BenchResult) -> Facts:
    flags, machine = result.environment.get("cpu_flags", []), result.environment.get("machine", "")
    cpu = ", ".join([machine, *flags])
    if "avx2" in flags and not any("vnni" in flag for flag in flags):
        cpu += "; no VNNI, with which integers would be faster"
    inputs = result.settings.get("inputs", {})
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in inputs.items())
    threads = plural(result.settings.get("threads") or 1, "thread")
    usual = f"onnxruntime {result.versions.get('onnxruntime')}"
    runtime = f"{result.settings.get('timed_in') or usual}, {threads}"
    return Facts("", [("inputs", shapes), ("runtime", runtime), ("CPU", cpu)])


def _is_quantized(row: BenchRow) -> bool:
    plain = NOT_QUANTIZED, FLOAT_ACTIVATIONS
    return bool(row.integer_share) or any(node.reason not in plain for node in row.float_nodes)


def _float_nodes(row: BenchRow, display: Display) -> Facts:
    by_reason: dict[str, list[FloatNode]] = defaultdict(list)
    for node in row.float_nodes:
        by_reason[node.reason].append(node)
    lines = []
    for reason, nodes in by_reason.items():
        share = percent(sum(node.share or 0 for node in nodes))
        lines.append(("-", f"{plural(len(nodes), 'node')}, {share} of the work: {reason}."))
        named = display.cut(nodes, _NAMED)
        lines += [("", f"  {node.name}") for node in named]
        if rest := len(nodes) - len(named):
            lines.append(("", f"  and {rest} more; --all lists them"))
    return Facts(f"In float in {row.name}", lines)
