"""What a model asks to be fed."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.errors import ModelError
from qanalyze.graph.defaults import default_of, overridable
from qanalyze.graph.heads import head_size
from qanalyze.graph.lookups import Lookup, find_lookups
from qanalyze.graph.operators import Role, role
from qanalyze.graph.rows import rows_interact
from qanalyze.graph.traverse import name_of

Feed = dict[str, Any]
"""Values for one run, by input name: arrays, or lists of arrays for sequence inputs."""


@dataclass(frozen=True)
class InputSpec:
    """One input of a model."""

    name: str
    dtype: np.dtype[Any]
    """The element type; `object` for strings."""
    shape: tuple[int | str | None, ...] | None
    """Each dimension is a size, a name, or None when open. None when the rank is unknown."""
    sequence: bool = False
    """Whether the input is a sequence of such tensors."""
    lookups: tuple[Lookup, ...] = ()
    """The tables that this input, or a part of it, indexes."""
    optional: bool = False
    """Whether it may be left out of a feed."""
    default: ir.TensorProtocol | None = None
    """The initializer that stands in for it, unless the data gives it a value."""
    unbatched: bool = False
    """Whether the model combines its inputs' rows, as a GNN does, so that a feed is one sample."""

    @property
    def index_limit(self) -> int | None:
        """The length of the shortest of those tables: an index below it is valid everywhere."""
        return min((lookup.rows for lookup in self.lookups), default=None)


def input_specs(model: ir.Model) -> list[InputSpec]:
    """The inputs that a model must be fed, and those whose default the data may override."""
    optional = overridable(model)
    specs = [_spec(v) for v in model.graph.inputs if not v.is_initializer() or v in optional]
    return [replace(spec, unbatched=True) for spec in specs] if rows_interact(model) else specs


def _spec(value: ir.Value) -> InputSpec:
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    if kind is None or kind.dtype is None or kind.dtype == ir.DataType.UNDEFINED:
        raise ModelError(f"input {value.name!r} is not a tensor or a sequence of tensors.")
    sequence = isinstance(kind, ir.SequenceType)
    shape = None if value.shape is None else tuple(_dimension(dim) for dim in value.shape)
    if shape and not isinstance(shape[0], int) and any(map(_reads_time_first, value.uses())):
        shape = ("time", *shape[1:])
    if shape and not isinstance(shape[-1], int):
        shape = (*shape[:-1], head_size(value) or shape[-1])
    dtype = np.dtype(object if value.dtype == ir.DataType.STRING else kind.dtype.numpy())
    optional = kind is not value.type
    default = default_of(value)
    lookups = tuple(find_lookups(value))
    return InputSpec(name_of(value), dtype, shape, sequence, lookups, optional, default)


def _reads_time_first(use: tuple[ir.Node, int]) -> bool:
    node, index = use
    return role(node) is Role.RECURRENT and index == 0 and not node.attributes.get_int("layout", 0)


def _dimension(dim: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in (None, "", "?", "-1", "None") else str(dim.value)
