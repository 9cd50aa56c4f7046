"""Each node's own error on a device: the node runs alone on the device's inputs.

One walk through the graph carries three sets of values:

- `ours` are the model's own, from its inputs. They give the shapes and the total error.
- `theirs` are the device's. Where it has fused a tensor away, they are computed from those before.
- `shaken` are `theirs` with each such tensor a step off. They show how much rounding can explain.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from qanalyze.data.dumps.dump import DumpReader
from qanalyze.data.fit import is_float
from qanalyze.evaluate.nodes.rounding_noise import RoundingNoise
from qanalyze.evaluate.nodes.tensor_pair import TensorPair, sentinels_in
from qanalyze.graph.operators import is_op
from qanalyze.matching.device.graph import DeviceGraph, Saved, integer_coding, step_of
from qanalyze.matching.device.readings import Convention, Decoded, UnreadableError, read_tensor
from qanalyze.matching.steps import Operand, Tensor
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.coding import only_moves
from qanalyze.results.diff import DiffRow

_SAME_SCALE = 1e-4
Values = dict[Tensor, Any]


@dataclass(frozen=True)
class Side:
    """A dump that is being read."""

    reader: DumpReader
    saved: Mapping[Tensor, Saved]
    convention: Convention = field(default_factory=Convention)

    @property
    def has_more(self) -> bool:
        """Whether there is another run to read."""
        return any(self.reader.peek(saved.name) for saved in self.saved.values())

    def read(self, tensor: Tensor, like: Array, *, trust_values: bool) -> Decoded | None:
        """The next run's values of a tensor, if the dump has them."""
        saved = self.saved.get(tensor)
        if saved is None or (taken := self.reader.take(saved.name, like.size)) is None:
            return None
        coding = integer_coding(saved.operand)
        found = read_tensor(*taken, like, coding, self.convention, trust_values=trust_values)
        if np.isinf(saved.limits).all():
            return found
        return replace(found, values=np.clip(found.values, *saved.limits))


@dataclass
class _Evidence:
    local: ErrorSums = field(default_factory=lambda: ErrorSums(per_channel=False))
    noise: RoundingNoise = field(default_factory=RoundingNoise)
    total: TensorPair | None = None
    dtype: str | None = None
    """None until the device's values were read."""
    layout: str | None = None
    shape: list[int] | None = None
    scale: float | None = None
    """The device's own, if it states one."""
    problem: str | None = None


@dataclass(frozen=True)
class _RunValues:
    """The values of one run that later nodes still need."""

    ours: Values
    theirs: Values
    shaken: Values
    unknown: set[Tensor]
    """The tensors that depend on an input that is not known. `ours` has only their shapes."""


class OwnErrors:
    """Measures the nodes whose outputs a device has saved, one run after another."""

    def __init__(
        self, graph: DeviceGraph, saved: Mapping[Tensor, Saved], axis: int | None = None
    ) -> None:
        """The total error is also measured for each slice along `axis`."""
        self._graph, self._saved, self._axis = graph, saved, axis
        self._evidence = {tensor: _Evidence() for tensor in saved}
        self.exceptions = 0
        """The number of times that a tensor did not follow the device's convention."""
        self._random = np.random.default_rng(0)
        self._sources = {tensor: graph.sources(tensor) for tensor in graph.tensors}
        last = {s: tensor for tensor, sources in self._sources.items() for s in (tensor, *sources)}
        self._done_after: dict[Tensor, list[Tensor]] = {}
        for source, reader in last.items():
            self._done_after.setdefault(reader, []).append(source)

    def add(self, inputs: Values, blanks: Values, device: Side, reference: Side | None) -> None:
        """Walk through one run. `blanks` stand in for the `inputs` that are not known.

        Without a `reference`, the total error is against the model's own values.
        """
        walk = _RunValues(inputs | blanks, dict(inputs), {}, set(blanks))
        for tensor in self._graph.tensors:
            saved = self._saved.get(tensor)
            form = saved.operand if saved else tensor.final
            expected, moved = self._run_node(tensor, form, walk)
            if (
                found := self._judge(tensor, device, walk.ours[tensor], expected, moved)
            ) is not None:
                walk.theirs[tensor] = found
                if self._is_requantized(tensor):
                    walk.shaken[tensor] = self._shake(found, self._step(tensor))
                self._add_total(tensor, form, walk, reference)
            elif expected is not None:
                walk.theirs[tensor] = expected
                rounds = tensor.step is None or not only_moves(tensor.step.plain)
                if rounds and (step := step_of(form)):
                    walk.shaken[tensor] = self._shake(expected if moved is None else moved, step)
                elif moved is not None:
                    walk.shaken[tensor] = moved
            for done in self._done_after.get(tensor, ()):
                for values in (walk.ours, walk.theirs, walk.shaken):
                    values.pop(done, None)

    def _run_node(self, tensor: Tensor, form: Operand, walk: _RunValues) -> tuple[Any, Any]:
        """Add the model's own value to the walk, and run the node on `theirs` and on `shaken`.

        The first result is None if the node's inputs are not known, the second if none is shaken.
        """
        compute = partial(self._graph.compute, tensor)
        sources = [] if _reads_only_shape(tensor) else self._sources[tensor]
        walk.ours[tensor] = compute(tensor.final, walk.ours)
        if not walk.unknown.isdisjoint(sources):
            walk.unknown.add(tensor)
        if not sources:
            return None if tensor in walk.unknown else compute(form, walk.ours), None
        if not all(source in walk.theirs for source in sources):
            return None, None
        is_shaken = any(source in walk.shaken for source in sources)
        moved = compute(form, ChainMap(walk.shaken, walk.theirs)) if is_shaken else None
        return compute(form, walk.theirs), moved

    def _add_total(
        self, tensor: Tensor, form: Operand, walk: _RunValues, reference: Side | None
    ) -> None:
        evidence, found, wanted = self._evidence[tensor], walk.theirs[tensor], None
        if tensor not in walk.unknown:
            is_final = form is tensor.final
            wanted = walk.ours[tensor] if is_final else self._graph.compute(tensor, form, walk.ours)
        if reference is not None:
            try:
                read = reference.read(
                    tensor, found if wanted is None else wanted, trust_values=True
                )
            except UnreadableError as error:
                evidence.problem, read = f"in A, {error}", None
            wanted = None if read is None else read.values
        if wanted is not None:
            evidence.total = evidence.total or TensorPair(wanted.shape, self._axis)
            evidence.total.add_run(wanted, found)

    def _judge(
        self, tensor: Tensor, device: Side, ours: Any, expected: Array | None, moved: Array | None
    ) -> Array | None:
        """Read the device's values of a tensor, and compare them with the expected ones."""
        if (evidence := self._evidence.get(tensor)) is None:
            return None
        stored = device.reader.peek(self._saved[tensor].name)
        try:
            if not isinstance(ours, np.ndarray) or ours.dtype.kind in "OSU":
                raise UnreadableError("not real numbers")
            like = ours if expected is None else expected
            reading = device.read(tensor, like, trust_values=expected is not None)
        except UnreadableError as error:
            evidence.problem = evidence.problem or str(error)
            return None
        if reading is None or stored is None:
            evidence.problem = evidence.problem or "has fewer samples than the other tensors"
            return None
        evidence.dtype, evidence.layout = reading.dtype, reading.layout
        evidence.shape = list(reading.values.shape)
        self.exceptions += reading.is_exception
        evidence.scale = stored.scale
        evidence.noise.looks_quantized |= bool(stored.scale and not self._step(tensor))
        if expected is not None:
            x, y = map(np.ascontiguousarray, (expected, reading.values))
            evidence.local.add(x, y, sentinels=sentinels_in([x]))
            evidence.noise.add(expected, reading.values, moved, self._step(tensor))
        return reading.values

    def _step(self, tensor: Tensor) -> float | None:
        """The coarser of the model's step and the device's. None if the model has a float there."""
        step = step_of(self._saved[tensor].operand)
        return step and max(step, self._evidence[tensor].scale or 0.0)

    def _is_requantized(self, tensor: Tensor) -> bool:
        """Whether the saved values have another scale than the one that the next nodes read."""
        saved, scale = self._saved[tensor], self._evidence[tensor].scale
        step = step_of(saved.operand)
        is_rescaled = bool(step and scale and abs(scale / step - 1) > _SAME_SCALE)
        return is_rescaled or saved.operand is not tensor.final

    def _shake(self, values: Array, step: float | None) -> Array:
        if not step or not is_float(values.dtype):
            return values
        signs = self._random.integers(-1, 2, values.shape, np.int8)
        return np.asarray(values + signs * np.float32(step))

    @property
    def has_unread(self) -> bool:
        """Whether any saved tensor did not fit the model's."""
        return any(evidence.problem for evidence in self._evidence.values())

    @property
    def device_quantizes(self) -> bool:
        """Whether the device has quantized nodes that the model leaves in float."""
        return any(evidence.noise.looks_quantized for evidence in self._evidence.values())

    def rows(self) -> dict[Tensor, DiffRow]:
        """A row for each saved tensor."""
        rows, quantizes = {}, self.device_quantizes
        for tensor, evidence in self._evidence.items():
            saved, label = self._saved[tensor], self._graph.label(tensor)
            head, others, reads_input = self._nodes_of(tensor)
            wrong = None if evidence.local.qsnr is None else evidence.noise.is_wrong(quantizes)
            total = evidence.total.fields() if evidence.total and not evidence.problem else {}
            rows[tensor] = DiffRow(
                **{"not_comparable": evidence.problem, **total},
                name=label,
                name_b=None if saved.name == label else saved.name,
                shape_b=evidence.shape,
                dtype_b=evidence.dtype,
                layout=evidence.layout,
                node=head.step.name if head.step else None,
                op=head.step.op if head.step else "input",
                fused=others,
                reads_input=reads_input,
                scale_a=step_of(saved.operand),
                scale_b=evidence.scale,
                local_qsnr=evidence.local.qsnr,
                local_steps=evidence.noise.steps,
                local_factor=evidence.noise.factor if wrong else None,
                wrong=wrong,
            )
        return rows

    def _nodes_of(self, tensor: Tensor) -> tuple[Tensor, list[str], bool]:
        """Find the nodes between a tensor and the saved tensors before it, which share one row.

        Return the output of the node that names the row, the names of the other nodes, and whether
        any of them reads a model input that the device has not saved.
        """

        def is_hidden(source: Tensor) -> bool:
            evidence = self._evidence.get(source)
            return evidence is None or evidence.dtype is None

        inside, pending = {tensor}, [tensor]
        while pending:
            found = [s for s in self._sources[pending.pop()] if is_hidden(s) and s not in inside]
            inside.update(found)
            pending += [s for s in found if not _reads_only_shape(s)]
        head = tensor
        while head.step and is_op(head.step.plain, "Relu", "Clip", "BatchNormalization"):
            before = self._sources[head][:1]
            if not before or before[0] not in inside or before[0].step is None:
                break
            head = before[0]
        steps = (t.step for t in self._graph.tensors if t in inside and t.is_real)
        others = dict.fromkeys(step.name for step in steps if step and step is not head.step)
        return head, list(others), any(t.step is None and t is not tensor for t in inside)


def _reads_only_shape(tensor: Tensor) -> bool:
    return tensor.step is not None and is_op(tensor.step.plain, "Shape", "Size")
