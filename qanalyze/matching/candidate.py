"""A quantized model, described in terms of the reference's nodes and tensors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qanalyze.execute.resuming import NodeSession
from qanalyze.metrics.figures import Array
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.recipe import ReadRange
from qanalyze.results.base import Skipped
from qanalyze.results.figures import WeightRow
from qanalyze.rewrite.fusion import Unit
from qanalyze.rewrite.local import LocalPath


def row_limits(
    limits: ReadRange | None, divisor: Array | None = None
) -> tuple[Array | None, Array | None] | None:
    """Convert a quantizer's read range to the units of the reference's undivided tensor."""
    if limits is None:
        return None
    scale = 1.0 if divisor is None else divisor
    low, high = (None if limit is None else np.asarray(limit * scale) for limit in limits)
    return low, high


@dataclass(frozen=True)
class TensorQuantizer:
    """An activation quantizer. It is judged on the reference's values."""

    tensor: str
    """The reference tensor that it rounds."""
    qparams: QuantParams
    """Its scale and zero point. For a dynamic quantizer, only the format matters."""
    divisor: Array | None = None
    """What SmoothQuant or equalization divides the tensor by first."""
    read: ReadRange | None = None
    """The range outside which its readers see no change, so that clipping there is no loss."""

    def values(self, array: Array) -> Array:
        """The values that this quantizer rounds, given the reference's tensor."""
        divided = array if self.divisor is None else array / self.divisor
        return divided if self.read is None else np.clip(divided, *self.read)


@dataclass(frozen=True)
class RowSpec:
    """One float tensor of the reference, and what stands for it in the candidate."""

    unit: Unit
    """The reference's nodes that compute it."""
    tensor: str
    value: str
    """The float value in `Candidate.model`."""
    exact: bool = False
    """Whether the nodes have no quantizer and no changed weight, and so add no error."""
    format: str | None = None
    quantizers: Sequence[int] = ()
    """The quantizers on its inputs and its output, as positions in `Candidate.quantizers`."""
    qparams: QuantParams | None = None
    """The scale and zero point that its output is quantized with."""
    read: tuple[Array | None, Array | None] | None = None
    """The range outside which its readers see no change. Both models' values are clipped to it."""
    match: str | None = None
    """How `value` was found, for a model that another tool made."""
    lost_clamp: str | None = None
    local_key: Hashable = None
    """Under one `Candidate.shared_key`, rows with equal keys have equal local error."""
    alone: Callable[[], tuple[NodeSession, Mapping[str, str]]] | None = None
    """Only for a row inside a subgraph: a function that gives the session of its quantized nodes,
    and the reference tensor for each input of that session."""


@dataclass(frozen=True)
class Candidate:
    """A quantized model, with all that `measure_nodes` needs to compare it with the reference."""

    model: ir.Model
    """The graph to run, with the reference's branches inlined."""
    whole: ir.Model
    """The model as its user runs it."""
    outputs: Mapping[str, str]
    """For reference tensors, the values of `whole` that stand for them."""
    rows: Sequence[RowSpec]
    local: Callable[[Mapping[str, str]], LocalPath]
    """Given some rows as `tensor`: `value`, adds the nodes that measure their local error."""
    size: Callable[[], int]
    """Gives the bytes of its file."""
    quantizers: Sequence[TensorQuantizer] = ()
    weights: Sequence[WeightRow] = ()
    skipped: Sequence[Skipped] = ()
    notes: list[str] = field(default_factory=list)
    run_whole: bool = False
    """Whether it must run in one session, because segments would change its values."""
    may_saturate: bool = False
    """Whether it may have signed weights that can saturate an x86 kernel without VNNI."""
    shared_key: object = None
    """All that the local error of a row depends on, besides the row's key."""
