"""The order in which the reference and the paired graphs run side by side.

The caller asks for groups of tensors, such as a float tensor with its quantized counterpart. The
reference runs in short segments. After each segment, every other graph runs just the nodes that it
needs to complete a group. Complete groups go to the caller, and tensors that nothing reads any more
are dropped.

A tensor inside an If, a Loop or a Scan is handed out once for each time that it is computed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from qanalyze.errors import DataError
from qanalyze.execute.bodies import BodyRunner, each_iteration, inner_values
from qanalyze.execute.embeddings import gather_first
from qanalyze.execute.frame import Frame
from qanalyze.execute.memo import Remembered
from qanalyze.execute.observer import REFERENCE, Key, PairedGraph
from qanalyze.execute.program import Program, Reference
from qanalyze.execute.segment import Segment
from qanalyze.graph.traverse import name_of, reads, writes

Visitor = Callable[[int, Sequence[Any], Frame], None]
"""Receives the index of a group, its tensors and the frame of their batch."""
_STATES = -1
"""The index of an extra group, which holds the states for the next step of a stream."""


@dataclass
class _Stage:
    """The segments to run, then the groups to hand out, and then the tensors to drop."""

    segments: list[tuple[str, Segment | BodyRunner]] = field(default_factory=list)
    groups: list[tuple[int, Sequence[Key]]] = field(default_factory=list)
    drops: list[Key] = field(default_factory=list)


class Schedule:
    """The sessions that give some groups of values. It can run on any batches, from any thread."""

    def __init__(
        self,
        reference: Reference,
        groups: Sequence[Sequence[Key]],
        graphs: Mapping[str, PairedGraph],
    ) -> None:
        self._reference, self._graphs = reference, graphs
        self._constants = {REFERENCE: dict(reference.constants)}
        self._stages = [_Stage([(REFERENCE, segment)]) for segment in reference.segments]
        self._stages.append(_Stage())
        used = {graph for keys in groups for graph, _ in keys} - {REFERENCE}
        self._states = {
            (name, output): state
            for name in sorted(used)
            for state, output in _state_outputs(reference, graphs[name]).items()
        }
        """The outputs that the graphs feed back to themselves, with the input of each."""
        self._holders = {
            (name, v): n for name in (REFERENCE, *used) for v, n in self._inside(name, groups)
        }
        self._read_by = {
            node: [name_of(value) for value in reads(node) if not value.is_initializer()]
            for node in set(self._holders.values())
        }
        self.enters_bodies = bool(self._holders)
        self._place_groups(groups)
        for stage in self._stages:
            self._place_bodies(stage, REFERENCE, reference)
        for name, graph in graphs.items():
            self._place_segments(name, graph)
        self._add_initializers(key for keys in groups for key in keys)
        self._place_drops()
        borrows = any(graphs[name].borrowed for name in used)
        read = {name for keys in groups for graph, name in keys if graph == REFERENCE}
        self._recallable = None if borrows or self.enters_bodies else read & reference.varying
        """The reference tensors asked for. If the memo has them all, the reference does not run."""
        self.workers = reference.runtime.workers
        self._peak_bytes: int | None = None

    def room(self) -> int:
        """How many batches may run at once. It is one until a batch has shown its size."""
        room = self._reference.runtime.parallel_bytes
        return 1 if self._peak_bytes is None else room // max(self._peak_bytes, 1)

    def due(self, position: int) -> int:
        """The number of `stages` after which the group at `position` has been handed out."""
        return self._due[position] + 1

    def run(self, frame: Frame, visit: Visitor) -> None:
        """Take one batch through the graphs."""
        deque(self.stages(frame, visit), maxlen=0)

    def stages(self, frame: Frame, visit: Visitor) -> Iterator[Mapping[str, Any]]:
        """Like `run`, but yield after each stage, with the reference tensors still in use."""
        live = {graph: {**fixed, **frame.batch.feed} for graph, fixed in self._constants.items()}
        for (graph, state), value in (frame.earlier_states or {}).items():
            live[graph][state] = value
        known = self._reference.layouts_for(frame.signature)
        memo, peak, outputs = self._reference.memo, 0, dict[str, Any]()
        key = memo.key(frame)
        recalled = None if self._recallable is None else memo.get(key, self._recallable)
        if recalled is not None:
            live[REFERENCE].update(recalled.values)
            frame.layouts.update(recalled.layouts)
        for stage in self._stages:
            size = 0
            for graph, segment in stage.segments:
                if graph == REFERENCE and recalled is not None:
                    continue
                made = self._run_segment(graph, segment, live)
                live[graph].update(made)
                size += sum(getattr(value, "nbytes", 0) for value in made.values())
                if graph == REFERENCE:
                    frame.advance(segment.nodes, made, known)
                    outputs |= {name: made[name] for name in memo.names & made.keys()}
                del made
            peak = max(peak, size)
            for position, keys in stage.groups:
                self._hand_out(
                    position, [live[graph].get(name) for graph, name in keys], frame, visit
                )
            for graph, name in stage.drops:
                live[graph].pop(name, None)
            yield live[REFERENCE]
        memo.put(key, Remembered(outputs, frame.layouts))
        self._peak_bytes = max(self._peak_bytes or 0, peak)

    def _hand_out(self, position: int, values: Sequence[Any], frame: Frame, visit: Visitor) -> None:
        if position == _STATES:
            pairs = zip(self._states.items(), values, strict=True)
            frame.states.update(
                {(key[0], state): x for (key, state), x in pairs if not isinstance(x, Exception)}
            )
            return
        for together in each_iteration(values):
            visit(position, together, frame)

    def _run_segment(
        self, graph: str, segment: Segment | BodyRunner, live: Mapping[str, dict[str, Any]]
    ) -> dict[str, Any]:
        if graph == REFERENCE:
            return segment.run(live[graph])
        borrowed = self._graphs[graph].borrowed
        for name in borrowed.keys() & segment.inputs:
            live[graph][name] = live[REFERENCE][borrowed[name]]
        try:
            return segment.run(live[graph])
        except DataError as error:
            if self._graphs[graph].deployed is None:
                raise
            return dict.fromkeys(segment.outputs, error)

    def _place_groups(self, groups: Sequence[Sequence[Key]]) -> None:
        """A group is due once the reference has computed all that it reads or borrows."""
        due = {name: self._earliest_stages(graph) for name, graph in self._graphs.items()}
        due[REFERENCE] = self._reference.stage
        self._due = []
        for position, keys in enumerate(groups):
            needs = ((graph, name) for key in keys for graph, name in self._needs(key))
            self._due.append(max((due[graph].get(name, 0) for graph, name in needs), default=0))
            self._stages[self._due[-1]].groups.append((position, keys))
        while self._stages and not self._stages[-1].groups:
            self._stages.pop()
        if self._states:
            self._stages[-1].groups.append((_STATES, list(self._states)))

    def _inside(self, graph: str, groups: Sequence[Sequence[Key]]) -> list[tuple[str, ir.Node]]:
        """The requested tensors that lie in a subgraph, each with the node that contains it."""
        model = self._reference.model if graph == REFERENCE else self._graphs[graph].model
        holders = {name_of(v): node for node in model.graph for v in inner_values(node)}
        names = (name for keys in groups for owner, name in keys if owner == graph)
        return [(name, holders[name]) for name in names if name in holders] if holders else []

    def _needs(self, key: Key) -> list[Key]:
        """The tensors of the main graph that must exist for `key` to be handed out.

        For a tensor in a subgraph, those are all that the containing node reads.
        """
        if key not in self._holders:
            return [key]
        return [(key[0], name) for name in self._read_by[self._holders[key]]]

    def _place_bodies(self, stage: _Stage, graph: str, program: Program) -> None:
        wanted: dict[ir.Node, set[str]] = defaultdict(set)
        for key in (key for _, keys in stage.groups for key in keys if key[0] == graph):
            if key in self._holders:
                wanted[self._holders[key]].add(key[1])
        stage.segments += [
            (graph, BodyRunner(program.model, holder, names, program.types, program.runtime))
            for holder, names in wanted.items()
        ]

    def _earliest_stages(self, graph: PairedGraph) -> dict[str, int]:
        reference = self._reference.stage
        due = {name: reference.get(source, 0) for name, source in graph.borrowed.items()}
        for node in graph.model.graph if due else ():
            stage = max((due.get(name_of(value), 0) for value in reads(node)), default=0)
            due.update((name_of(value), stage) for value in writes(node))
        return due

    def _place_segments(self, name: str, graph: PairedGraph) -> None:
        by_stage = [
            [
                v
                for _, keys in stage.groups
                for key in keys
                for owner, v in self._needs(key)
                if owner == name
            ]
            for stage in self._stages
        ]
        wanted = dict.fromkeys(value for values in by_stage for value in values)
        if not wanted:
            return
        runtime, types = self._reference.runtime, self._reference.types
        if not graph.whole:
            program = Program(gather_first(graph.model, wanted), runtime, wanted)
            program.types |= {
                n: types[source] for n, source in graph.borrowed.items() if source in types
            }
            program.fold(wanted)
            self._constants[name] = program.constants
            for stage, values in zip(self._stages, by_stage, strict=True):
                stage.segments += [(name, segment) for segment in program.reach(values, wanted)]
                self._place_bodies(stage, name, program)
            return
        self._constants[name] = {}
        first = next(stage for stage, values in zip(self._stages, by_stage, strict=True) if values)
        if graph.deployed is None:
            whole = Segment.of_model(gather_first(graph.model, wanted), runtime, wanted)
            first.segments.append((name, whole))
        elif isinstance(session := graph.deployed.session, Segment):
            first.segments.append((name, session))
        else:
            self._constants[name] = dict.fromkeys(wanted, session)

    def _add_initializers(self, keys: Iterable[Key]) -> None:
        """Add the initializers that keys name, as when one is an output of the model."""
        for graph, name in keys:
            model = self._reference.model if graph == REFERENCE else self._graphs[graph].model
            value = model.graph.initializers.get(name)
            if value is not None and value.const_value is not None:
                self._constants[graph].setdefault(name, value.const_value.numpy())

    def _place_drops(self) -> None:
        last: dict[Key, _Stage] = {}
        for stage in self._stages:
            for graph, segment in stage.segments:
                last.update({(graph, name): stage for name in (*segment.inputs, *segment.outputs)})
                borrowed = {} if graph == REFERENCE else self._graphs[graph].borrowed
                sources = [borrowed[name] for name in segment.inputs if name in borrowed]
                last.update({(REFERENCE, name): stage for name in sources})
            last.update({key: stage for _, keys in stage.groups for key in keys})
        for key, stage in last.items():
            stage.drops.append(key)


def _state_outputs(reference: Reference, graph: PairedGraph) -> dict[str, str]:
    """For each state, the graph's output: that of the same name, or else of the same position."""
    names = [list(map(name_of, model.graph.outputs)) for model in (reference.model, graph.model)]
    paired = dict(zip(*names, strict=False)) | {name: name for name in names[1]}
    return {state: paired[output] for state, output in reference.states.items() if output in paired}
