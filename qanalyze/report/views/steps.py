"""The table of the steps that made a model."""

from collections.abc import Sequence

from qanalyze.report.formats import count, decibels, percent, signed
from qanalyze.report.view import Column, Table
from qanalyze.results.steps import StepRow

_ACTIONS = {
    "equalize": "equalize layers",
    "smooth": "smooth activations",
    "calibrate": "choose calibrators",
    "correct": "correct biases",
    "round": "round by GPTQ",
    "raise": "raise precision",
    "weights only": "quantize only the weights",
}


def steps_table(title: str, steps: Sequence[StepRow], *, with_cost: bool = False) -> Table:
    """The start, and each step that proposed a change."""
    columns = [
        Column("step", step_title),
        Column("changes", lambda step: None if step.action == "start" else step.changes, count),
        Column("QSNR dB", "output_qsnr", decibels),
        Column("gain dB", "gain", signed),
    ]
    if with_cost:
        columns.append(Column("cost", "cost", percent))
    return Table(title, columns, active_steps(steps))


def active_steps(steps: Sequence[StepRow]) -> list[StepRow]:
    """Without the named steps that found nothing to change."""
    return [step for step in steps if step.changes or step.action == "start" or not step.name]


def step_title(step: StepRow) -> str:
    """A step in words."""
    title = step.name or _ACTIONS.get(step.action, step.action)
    return f"{title} (undone)" if step.changes and not step.kept else title
