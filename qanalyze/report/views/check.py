"""What `check` shows."""

from qanalyze.report.formats import plural
from qanalyze.report.view import Block, Display, Facts, Text
from qanalyze.results.check import CheckResult

_NAMED = 3


def blocks(result: CheckResult, display: Display) -> list[Block]:
    """The outcome, and each broken rule with its nodes and its fix."""
    model, target = result.settings.get("model"), result.settings.get("target")
    name = target.get("name") if isinstance(target, dict) else target
    if result.passed:
        return [Text(f"{model} follows every rule of {name}.", "good")]
    rules = plural(len({violation.rule for violation in result.violations}), "rule")
    shown: list[Block] = [Text(f"{model} breaks {rules} of {name}.", "bad")]
    for violation in result.violations:
        named = [repr(node) for node in display.cut(violation.nodes, _NAMED)]
        rest = len(violation.nodes) - len(named)
        at = ", ".join(named) + (f" and {rest} more; --all lists them" if rest else "")
        lines = [("seen", f"{violation.problem}."), ("at", at), ("fix", violation.fix)]
        shown.append(Facts(f"Rule: {violation.rule}", lines))
    return [
        *shown,
        Text("From the float model, `qanalyze quantize --target` writes one that passes."),
    ]
