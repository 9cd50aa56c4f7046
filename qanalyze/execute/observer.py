"""Observers, which receive tensors from the paired executor, and the graphs that they observe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import onnx_ir as ir

from qanalyze.execute.deployed import Deployed
from qanalyze.execute.frame import Frame

S = TypeVar("S")

REFERENCE = "reference"
Key = tuple[str, str]
"""The name of a graph, and of a value in it."""


class Observer(ABC, Generic[S]):
    """Reads some values of each batch, and adds them to running sums.

    Each thread has sums of its own, which are joined with their `merge` method at the end.
    """

    in_order = False
    """Set this to see the batches one after another. The sums then need no `merge`."""
    needs_padding = False
    """Set this to read padded positions too. No batch then has its padding cut off."""

    @property
    @abstractmethod
    def keys(self) -> Sequence[Key]:
        """The tensors that `add` gets together.

        A tensor of another graph is taken to have the layout of the last reference tensor before it
        in this list.
        """

    @abstractmethod
    def start(self) -> S:
        """Make empty sums."""

    @abstractmethod
    def add(self, sums: S, values: Sequence[Any], frame: Frame) -> None:
        """Add one batch's values, without changing them."""


@dataclass(frozen=True, eq=False)
class Callback(Observer[None]):
    """Calls a function with one tensor of each batch, in order and with its padding."""

    key: Key
    function: Callable[[Any, Frame], None]
    in_order = needs_padding = True

    @property
    def keys(self) -> Sequence[Key]:
        return [self.key]

    def start(self) -> None:
        return None

    def add(self, sums: None, values: Sequence[Any], frame: Frame) -> None:
        self.function(values[0], frame)


@dataclass(frozen=True)
class PairedGraph:
    """A graph that runs beside the reference, on the same inputs."""

    model: ir.Model
    borrowed: Mapping[str, str] = field(default_factory=dict)
    """Extra inputs of the graph, each with the name of the reference tensor that feeds it."""
    whole: bool = False
    """Whether to run it in one session, as its user would, and not in segments."""
    deployed: Deployed | None = None
    """The session to use. If that fails, the observers get the error in place of each value."""
