"""Changes to the float model that leave its function alone, or nearly, but quantize better."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Adjustment:
    """One change."""

    kind: str


def apply_adjustments(model: ir.Model, adjustments: Sequence[Adjustment]) -> ir.Model:
    """A changed copy of a prepared model; the model itself if there is nothing to change."""
    return model
