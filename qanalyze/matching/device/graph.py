"""A model as nodes that can each run alone, and the names under which a device may save them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.data.dumps.dump import Dump
from qanalyze.data.dumps.spelling import partners
from qanalyze.execute.program import Reference
from qanalyze.execute.resuming import NodeSession
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import ancestors, name_of
from qanalyze.graph.types import element_type
from qanalyze.matching.steps import Operand, Tensor
from qanalyze.matching.trace import GraphTrace
from qanalyze.matching.view import View, ViewBuilder
from qanalyze.quant.coding import Coding
from qanalyze.results.base import Skipped
from qanalyze.rewrite.fusion import clamp_limits


@dataclass(frozen=True)
class Saved:
    """One of the model's tensors, as a dump has it."""

    name: str
    """In the dump."""
    operand: Operand
    """The form of the tensor that it is compared with: after its quantizer, if it has one."""
    limits: tuple[float, float] = (-math.inf, math.inf)
    """If it was saved before its Relu, Clip or quantizer, the range that those cut it to."""


def integer_coding(operand: Operand) -> Coding | None:
    """A value's coding, if it is quantized to integers with a constant scale."""
    coding = operand.coding
    return coding if coding and coding.scale is not None and coding.dtype.is_integer() else None


def step_of(operand: Operand) -> float | None:
    """One quantization step of such a value: its scale, or the largest of its scales."""
    coding = integer_coding(operand)
    return None if coding is None or coding.scale is None else float(np.abs(coding.scale).max())


def view_of(program: Reference) -> View:
    """The model as float operators, without shapes, so that it need not run."""
    types = program.types.items()
    dtypes = {name: element_type(kind) for name, kind in types if kind.startswith("tensor(")}
    return ViewBuilder(program.model, GraphTrace(dtypes, {}), program.runtime).read()


def fused_into(tensor: Tensor) -> Tensor:
    """The output of the Relu or Clip that integer kernels apply before they store `tensor`."""
    after = tensor.follower
    if tensor.step is None or after is None or not is_op(after.plain, "Relu", "Clip"):
        return tensor
    is_fused = integer_coding(after.outputs[0].final) and not integer_coding(tensor.final)
    return after.outputs[0] if is_fused else tensor


class DeviceGraph:
    """Computes each tensor from those before it, with the quantizers on both sides of its node."""

    def __init__(self, program: Reference, view: View | None = None) -> None:
        self._program, self.view = program, view or view_of(program)
        self.tensors = [
            tensor
            for tensor in self.view.tensors
            if program.hands_out(tensor.name) and program.hands_out(name_of(tensor.final.value))
        ]
        """The tensors that numpy can hold, in topological order."""
        self._by_name = {tensor.name: tensor for tensor in self.tensors}
        self._sessions: dict[tuple[Tensor, Operand], NodeSession | None] = {}
        self._forms: dict[Tensor | None, list[Operand]] = {}
        for operand in self.view.operands.values():
            if program.hands_out(name_of(operand.value)):
                self._forms.setdefault(operand.tensor, []).append(operand)

    def label(self, tensor: Tensor) -> str:
        """The shortest of a tensor's names, which is the one without a quantizer's suffix."""
        return min((name_of(operand.value) for operand in self._forms[tensor]), key=len)

    def sources(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that its node reads."""
        session = None if tensor.step is None else self._session(tensor, tensor.final)
        return [self._by_name[name] for name in session.inputs] if session else []

    def compute(self, tensor: Tensor, form: Operand, values: Mapping[Tensor, Any]) -> Any:
        """The real values of one form of `tensor`. `values` has its sources, or an input itself."""
        if (session := self._session(tensor, form)) is None:
            return values[tensor]
        sources = (self._by_name[name] for name in session.inputs)
        result = session.run({t.name: _as_stored(t, values[t]) for t in sources})
        return real_values(form, result[name_of(form.value)])

    def _session(self, tensor: Tensor, form: Operand) -> NodeSession | None:
        def is_source(value: ir.Value) -> bool:
            return value.name in self._by_name and value is not tensor.value

        if (tensor, form) not in self._sessions:
            program, nodes = self._program, ancestors([form.value], is_source)
            arguments = program.model, nodes, [name_of(form.value)], program.types, program.runtime
            self._sessions[tensor, form] = NodeSession.of_nodes(*arguments) if nodes else None
        return self._sessions[tensor, form]

    def find(self, dump: Dump) -> tuple[dict[Tensor, Saved], list[Skipped]]:
        """Return the model's tensors that a dump holds, and the dump's names that match none.

        If a tensor was saved both before and after its quantizer, the later form is taken.
        """
        known = {name_of(form.value): form for t in self.tensors for form in self._forms[t]}
        by_node = {t.step.name: known[t.name] for t in reversed(self.tensors) if t.step}
        found = {name: known[ours] for name, ours in partners(dump.tensors, known).items()}
        rest = [name for name in dump.tensors if name not in found]
        constants = partners(rest, self._program.values)
        rest = [name for name in rest if name not in constants]
        found |= {name: by_node[ours] for name, ours in partners(rest, by_node).items()}
        offers: dict[Tensor, list[tuple[int, Saved]]] = {}
        for name, operand in found.items():
            stored = dump.tensors[name][0]
            holds_integers = stored.is_native or (
                stored.form == "shaped" and stored.open().dtype.kind in "iu"
            )
            tensor, rank, saved = self._offer(name, operand, holds_integers)
            offers.setdefault(tensor, []).append((rank, saved))
        chosen = {t: min(offers[t], key=lambda o: o[0])[1] for t in self.tensors if t in offers}
        skipped = [
            Skipped(name=name, reason="a constant" if name in constants else "not in the model")
            for name in dump.tensors
            if name not in found
        ]
        return chosen, skipped

    def _offer(
        self, name: str, operand: Operand, holds_integers: bool
    ) -> tuple[Tensor, int, Saved]:
        """Return the tensor that a saved value stands for, and a rank for its form: 0 is best."""
        assert operand.tensor is not None
        tensor, final = operand.tensor, operand.tensor.final
        if coding := integer_coding(operand):
            is_final = final.coding is not None and coding.equals(final.coding)
            return tensor, 0 if is_final else 2, Saved(name, final if is_final else operand)
        fused = fused_into(tensor)
        forms: Iterable[Operand] = self._forms[fused] if holds_integers else ()
        form = next(filter(integer_coding, [fused.final, *forms]), fused.final)
        clamp = fused.step.node if fused is not tensor and fused.step else None
        (low, high), coding = clamp_limits(clamp), integer_coding(form)
        if coding and not holds_integers and (span := coding.span()):
            low, high = max(low, span[0]), min(high, span[1])
        return fused, 1 if fused is tensor else 3, Saved(name, form, (low, high))


def real_values(form: Operand, values: Any) -> Any:
    """Dequantize the values if this form holds integers."""
    return form.coding.decode(values) if form.encoded and form.coding else values


def _as_stored(tensor: Tensor, values: Any) -> Any:
    """Convert real values to the type in which the model stores `tensor`."""
    if not isinstance(values, np.ndarray | np.generic) or tensor.dtype is None:
        return values
    coding = tensor.coding
    if coding is not None and coding.scale is not None:
        zero = 0 if coding.zero_point is None else coding.zero_point
        values = np.clip(np.rint(values / coding.scale) + zero, *coding.ends)
    with np.errstate(all="ignore"):
        return np.asarray(values, tensor.dtype.numpy(), order="C")
