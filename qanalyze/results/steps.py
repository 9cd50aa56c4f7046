"""How a model came about: the steps that ran, and the changes that they made."""

from dataclasses import dataclass
from typing import Literal

Action = Literal[
    "start",
    "equalize",
    "smooth",
    "calibrate",
    "correct",
    "round",
    "raise",
    "step back",
    "weights only",
    "other",
]


@dataclass(frozen=True, kw_only=True)
class StepRow:
    """One stage on the way to a model, measured on samples that the step did not learn from."""

    name: str = ""
    """That of the step. The stages of the search of `tune` have only an action."""
    action: Action
    changes: int
    kept: bool
    output_qsnr: float | None
    gain: float | None
    """In dB, over the last step that was kept."""
    cost: float
    """As a share of the float model's."""


@dataclass(frozen=True, kw_only=True)
class Change:
    """One way in which the model differs from the start."""

    name: str
    """A node's, or for "calibrate" a tensor's."""
    action: Action
    detail: str
    gain: float | None = None
    """For a node that `tune` raised: the dB that it was expected to gain as the only change."""
