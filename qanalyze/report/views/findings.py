"""The findings of `stats` and `compare`."""

import shlex
from collections.abc import Sequence
from contextlib import suppress

from qanalyze.errors import listing
from qanalyze.report.formats import in_decibels
from qanalyze.report.view import Block, Facts
from qanalyze.results.findings import CombinedFix, Finding

WHAT_TO_DO = "What to do"
_ROOM = 70
"""What an 80-column terminal leaves for a line of a fix."""


def finding_blocks(findings: Sequence[Finding]) -> list[Block]:
    """One block for each finding."""
    blocks: list[Block] = []
    for rank, finding in enumerate(findings, start=1):
        first, *rest = (line for option in finding.fix.split("\n") for line in _typeable(option))
        at = [("at", listing(finding.nodes, 3))] if finding.nodes else []
        lines = [("seen", finding.evidence), *at, ("fix", first)]
        lines += [("", line) for line in rest]
        untried = "" if finding.tried else " (untried)"
        blocks.append(Facts(f"Finding {rank}: {finding.cause}{untried}", lines, "warn", rank - 1))
    return blocks


def fix_blocks(fix: CombinedFix | None, *, simulated: bool) -> list[Block]:
    """What to do: the best fixes together."""
    if fix is None or simulated:
        return []
    gives = f"The best fixes together give {in_decibels(fix.qsnr)} ({fix.advice})."
    if fix.command is None:
        lines = [f"{gives} `result.best_fix.apply()` adds:", *_continued(fix.flags)]
    else:
        lines = [gives, *_continued(shlex.split(fix.command))]
    return [Facts(WHAT_TO_DO, [("", line) for line in lines])]


def _continued(words: Sequence[str]) -> list[str]:
    """Lines that end in a backslash, so that a shell takes them as pasted."""
    parts: list[str] = []
    for word in words:
        if word.startswith("-") or not parts:
            parts.append(shlex.quote(word))
        else:
            parts[-1] += f" {shlex.quote(word)}"
    lines: list[str] = []
    for part in parts:
        if lines and len(f"{lines[-1]} {part} \\") <= _ROOM:
            lines[-1] += f" {part}"
        else:
            lines.append(part)
    return [*(f"{line} \\" for line in lines[:-1]), lines[-1]]


def _typeable(option: str) -> list[str]:
    advice, colon, flags = option.partition(": --")
    if colon and len(option) > _ROOM:
        with suppress(ValueError):  # a name in the other tool's keywords may look like flags
            return [f"{advice}:", *_continued(shlex.split(f"--{flags}"))]
    return [option]
