"""The result of `diff`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from qanalyze.results.base import Result, Skipped
from qanalyze.results.figures import Figures, SliceFigures
from qanalyze.units import meets


@dataclass(frozen=True, kw_only=True)
class DiffRow(Figures):
    """One name. A is the reference; samples lie along axis 0."""

    name: str
    name_b: str | None = None
    """Its name in B, where that is spelt differently."""
    only_in: Literal["a", "b"] | None = None
    shape_a: list[int] | None = None
    shape_b: list[int] | None = None
    dtype_a: str | None = None
    dtype_b: str | None = None
    slices: list[SliceFigures] | None = None
    layout: str | None = None
    """How B stores it, where that is not the reference's way: "channels last", for example."""
    node: str | None = None
    """The node that computes it. This field and those below need a model."""
    op: str | None = None
    fused: list[str] = field(default_factory=list)
    """The other nodes that its own error covers, as B lacks the tensors between them."""
    reads_input: bool = False
    """Those nodes read an input of the model that B lacks, so B may have been fed another."""
    local_qsnr: float | None = None
    """The node's own error: B's values against the node's, when it runs on B's inputs."""
    local_steps: float | None = None
    """The largest difference between those, in steps of the tensor's scale."""
    local_factor: float | None = None
    """Set where B's values are the node's times this factor, as under a wrong scale."""
    wrong: bool | None = None
    """Whether the own error is more than rounding explains. None if the inputs are not known."""
    scale_a: float | None = None
    scale_b: float | None = None
    """Its scale in the model, and in B if B states one."""
    weight_qsnr: float | None = None
    """Between two quantized models: B's weight against A's."""
    differs_in: list[Literal["weight", "scale", "values"]] = field(default_factory=list)
    """Between two quantized models: what parts them at this node. Any of these sets `wrong`."""

    @property
    def shown_name(self) -> str:
        """Its node, where a model has given one, and else its tensor."""
        return self.node or self.name


@dataclass(frozen=True, kw_only=True, repr=False)
class DiffResult(Result):
    """Every name of both sets, in A's order. With a model, B's tensors in the model's order."""

    kind: str = "diff"
    tensors: list[DiffRow]
    target_met: bool | None = None
    """Whether every tensor was compared, and reached `fail_below`, with no node wrong."""
    first_wrong: str | None = None
    """With a model: the first node, or input, whose own error is more than rounding explains."""
    samples: int | None = None
    skipped: list[Skipped] = field(default_factory=list)
    """With a model: the names that have no row."""
    _table = "tensors"

    @property
    def has_two_models(self) -> bool:
        """Whether `compare` made it, from two quantized models."""
        return "other" in self.settings

    def __getitem__(self, name: str) -> Any:
        """The row of this tensor, or else of this node."""
        tensors = (row for row in self.tensors if row.name == name)
        nodes = (row for row in self.tensors if row.node == name)
        return next(tensors, None) or next(nodes, None) or super().__getitem__(name)


def first_wrong(rows: Sequence[DiffRow]) -> str | None:
    """The first node, or input, whose own error is more than rounding explains."""
    return next((row.shown_name for row in rows if row.wrong), None)


def passes_gate(rows: Sequence[DiffRow], fail_below: float | None) -> bool | None:
    """Whether every tensor was compared and reaches `fail_below`, and no node is wrong."""
    if fail_below is None:
        return None
    return bool(rows) and all(meets(row.qsnr, fail_below) and not row.wrong for row in rows)
