"""The findings of `stats` and `compare`."""

from collections.abc import Sequence

from qanalyze.errors import listing
from qanalyze.report.view import Block, Facts
from qanalyze.results.stats import Finding

_ROOM = 70
"""What an 80-column terminal leaves for a line of a fix."""


def finding_blocks(findings: Sequence[Finding]) -> list[Block]:
    """One block for each finding."""
    blocks: list[Block] = []
    for rank, finding in enumerate(findings, start=1):
        first, *rest = (line for option in finding.fix.split("\n") for line in _typeable(option))
        lines = [("seen", finding.evidence), ("at", listing(finding.nodes, 3)), ("fix", first)]
        lines += [("", line) for line in rest]
        blocks.append(Facts(f"Finding {rank}: {finding.cause}", lines, "warn"))
    return blocks


def _typeable(option: str) -> list[str]:
    """Long flags go on lines that end in a backslash, so that a shell takes them as pasted."""
    advice, colon, flags = option.partition(": --")
    if not colon or len(option) <= _ROOM:
        return [option]
    lines: list[str] = []
    for flag in (f"--{rest}" for rest in flags.split(" --")):
        if lines and len(f"{lines[-1]} {flag} \\") <= _ROOM:
            lines[-1] += f" {flag}"
        else:
            lines.append(flag)
    return [f"{advice}:", *(f"{line} \\" for line in lines[:-1]), lines[-1]]
