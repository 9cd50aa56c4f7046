"""Cutting a graph into segments, so that the tensors between its nodes can be read."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property

import onnx_ir as ir

from qanalyze.execute.bodies import Bodies
from qanalyze.execute.layout import Layout
from qanalyze.execute.memo import OutputMemo
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.segment import Segment
from qanalyze.graph.defaults import defaults
from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.traverse import ancestors, name_of, reads, values_by_name, writes, written
from qanalyze.graph.types import FLOAT_TYPE_NAMES, type_name
from qanalyze.graph.weights import is_large

SEGMENT_NODES = 32
"""The nodes in a segment: so few that its tensors are still in the CPU's cache when read."""
_SEGMENT_WEIGHTS = 1 << 26
_MOST_LAYOUTS = 32


class Program:
    """Builds, on demand and in order, the segments that compute values of one graph."""

    def __init__(
        self, model: ir.Model, runtime: Runtime, wanted: Iterable[str] | None = None
    ) -> None:
        """If only the values `wanted` will be asked for, the other nodes are never built."""
        self.model = model
        self.runtime = runtime
        self.values = values_by_name(self.model.graph)
        inputs = [value for value in self.model.graph.inputs if not value.is_initializer()]
        self.types = {name_of(value): type_name(value.type) for value in inputs}
        """The type of each value that is fed, or that a segment was asked for so far."""
        self.constants = defaults(self.model.graph)
        """The inputs' defaults, and tensors that are computed once, such as dequantized weights."""
        self._ready = set(self.types)
        self._large = is_large(model)
        needed = set(ancestors(self.values[name] for name in wanted or ()))
        self._nodes = {node: None for node in self.model.graph if wanted is None or node in needed}
        self._fixed = constant_nodes(self._nodes)

    def is_float(self, name: str) -> bool:
        """Whether a value is a float tensor."""
        return self.types.get(name) in FLOAT_TYPE_NAMES

    @property
    def has_float16(self) -> bool:
        """Whether a tensor is float16. If so, cutting the graph changes its values.

        Within a session, onnxruntime keeps such tensors in float32.
        """
        return "tensor(float16)" in self.types.values()

    def fold(self, keep: Collection[str] = ()) -> None:
        """Compute once the tensors that do not depend on the inputs, such as dequantized weights.

        A large model has no memory for them, so it computes them again in each run.
        """
        if self._large:
            return
        wanted = [
            value
            for value in written(self._fixed)
            if name_of(value) in keep or any(map(self._varies, value.consumers()))
        ]
        for start in range(0, len(wanted), SEGMENT_NODES):
            names = [name_of(value) for value in wanted[start : start + SEGMENT_NODES]]
            segment = self.extend(names, only=True)
            if segment is not None:
                self.constants.update(segment.run(self.constants))

    def extend(
        self, wanted: Iterable[str], keep: Collection[str] = (), *, only: bool = False
    ) -> Segment | None:
        """Add a segment that computes `wanted` from the outputs of the earlier segments.

        The result is None if those already give all of `wanted`. Unless `only` is set, the segment
        also returns the tensors in `keep` and those that later nodes read. A tensor that numpy
        cannot hold is not passed on: each segment that needs it computes it again.
        """
        names = dict.fromkeys(wanted)
        nodes = ancestors((self.values[name] for name in names), self._is_ready)
        if not nodes:
            return None
        inside = set(nodes)
        outputs = [
            name_of(value)
            for value in written(nodes)
            if name_of(value) in names
            or (not only and (name_of(value) in keep or not inside.issuperset(value.consumers())))
        ]
        segment = Segment.of_nodes(
            self.model, nodes, outputs, self.types, self.runtime, prepack=not self._large
        )
        self.types.update(segment.types)
        self._ready.update(segment.outputs)
        return segment

    def reach(self, wanted: Sequence[str], keep: Collection[str]) -> list[Segment]:
        """Like `extend`, but a large model gets several short segments.

        One session would dequantize all its weights before it used the first.
        """
        steps = []
        if self._large:
            nodes = ancestors((self.values[name] for name in wanted), self._is_ready)
            ends = ([node for node in run if node not in self._fixed][-1:] for run in _runs(nodes))
            steps = [[name_of(value) for value in writes(end[0])] for end in ends if end][:-1]
        segments = (self.extend(step, keep) for step in [*steps, list(wanted)])
        return [segment for segment in segments if segment is not None]

    def _varies(self, node: ir.Node) -> bool:
        return node not in self._fixed and (
            node in self._nodes or node.graph is not self.model.graph
        )

    def _is_ready(self, value: ir.Value) -> bool:
        return value.name in self._ready


class Reference(Program):
    """The float graph, cut into short segments that return every tensor."""

    def __init__(
        self,
        model: ir.Model,
        runtime: Runtime,
        wanted: Collection[str] | None = None,
        states: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(model, runtime, wanted)
        self.states = states or {}
        """For each input that carries a stream's state, the output that feeds it."""
        self.fold({*map(name_of, self.model.graph.outputs), *(wanted or ())})
        self._layouts: dict[Hashable, dict[str, Layout]] = {}
        self.trimmable: dict[Hashable, set[str]] = defaultdict(set)
        """By a frame's signature, the values that were shown not to depend on its padding."""
        self.memo = OutputMemo()
        self.nodes = [node for node in self._nodes if node not in self._fixed]
        """The nodes that depend on the inputs."""
        self.varying = set(map(name_of, (*self.model.graph.inputs, *written(self.nodes))))
        """The inputs, and all that is computed from them."""
        self.segments: list[Segment] = []
        self.stage = dict.fromkeys(self._ready, 0)
        """For each tensor that a run can return, the index of the segment that computes it."""
        for nodes in _runs(self.nodes):
            segment = self.extend(map(name_of, written(nodes)))
            if segment is not None:
                for name in segment.outputs:
                    self.stage.setdefault(name, len(self.segments))
                self.segments.append(segment)

    @cached_property
    def bodies(self) -> Bodies:
        """The tensors inside the graph's Ifs, Loops and Scans, which a schedule can also return."""
        bodies = Bodies(self.model, self.nodes, self.types, self.runtime)
        self.types |= bodies.types
        return bodies

    def layouts_for(self, signature: Hashable) -> dict[str, Layout]:
        """The cache of layouts that all batches with this signature share."""
        if signature in self._layouts or len(self._layouts) < _MOST_LAYOUTS:
            return self._layouts.setdefault(signature, {})
        return {}

    def hands_out(self, name: str) -> bool:
        """Whether a run can return this tensor."""
        return name in self.stage or name in self.model.graph.initializers


def _runs(nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """Cut `nodes` into runs that are short and that do not hold too many weights."""
    runs: list[list[ir.Node]] = []
    weight = 0
    for node in nodes:
        if not runs or len(runs[-1]) == SEGMENT_NODES or weight > _SEGMENT_WEIGHTS:
            runs.append([])
            weight = 0
        runs[-1].append(node)
        weight += sum(v.const_value.size for v in reads(node) if v.const_value is not None)
    return runs
