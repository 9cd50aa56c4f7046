"""The findings of `stats` and `compare`, and the advice of those and of `quantize`."""

from collections.abc import Iterator, Sequence

from qanalyze.errors import listing
from qanalyze.report.view import Block, Facts
from qanalyze.results.findings import Finding, Suggestion
from qanalyze.shell import quoted

WHAT_TO_DO = "What to do"
OTHER_CHOICES = "Other choices"
_ROOM = 70
"""What an 80-column terminal leaves for a line of a command."""


def finding_blocks(findings: Sequence[Finding]) -> list[Block]:
    """One block for each finding."""
    blocks: list[Block] = []
    for rank, finding in enumerate(findings, start=1):
        first, *rest = list(_lines(finding.suggestions)) or finding.fix.split("\n")
        at = [("at", listing(finding.nodes, 3))] if finding.nodes else []
        lines = [("seen", finding.evidence), *at, ("fix", first)]
        lines += [("", line) for line in rest]
        untried = "" if finding.tried else " (untried)"
        blocks.append(Facts(f"Finding {rank}: {finding.cause}{untried}", lines, "warn", rank - 1))
    return blocks


def advice_blocks(suggestions: Sequence[Suggestion], title: str = WHAT_TO_DO) -> list[Block]:
    """Each suggestion with its command."""
    lines = [("", line) for line in _lines(suggestions)]
    return [Facts(title, lines, is_advice=True)] if lines else []


def _lines(suggestions: Sequence[Suggestion]) -> Iterator[str]:
    for suggestion in suggestions:
        typed = suggestion.typed
        yield suggestion.sentence if not typed else f"{suggestion.text}:"
        yield from _continued(typed)


def _continued(words: Sequence[str]) -> list[str]:
    """Lines that end in a backslash, so that a shell takes them as pasted."""
    parts: list[str] = []
    for word in map(quoted, words):
        follows_flag = bool(parts) and parts[-1].startswith("-") and " " not in parts[-1]
        if follows_flag and not word.startswith("-") and len(f"{parts[-1]} {word} \\") <= _ROOM:
            parts[-1] += f" {word}"
        else:
            parts.append(word)
    lines: list[str] = []
    for part in parts:
        if lines and len(f"{lines[-1]} {part} \\") <= _ROOM:
            lines[-1] += f" {part}"
        else:
            lines.append(part)
    return [*(f"{line} \\" for line in lines[:-1]), *lines[-1:]]
