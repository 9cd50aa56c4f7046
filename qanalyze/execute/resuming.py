"""The resuming executor: a graph in stages, so that a run can start at any cut.

A caller keeps the values at a cut, and goes on from there as often as it likes: with other values,
or with other sessions in some of the stages.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import onnx_ir as ir
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass

from qanalyze.execute.program import Program, Reference
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.segment import Segment
from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.traverse import ancestors, name_of, reads
from qanalyze.graph.types import type_name
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array

Values = dict[str, Any]


@dataclass(frozen=True, eq=False)
class NodeSession:
    """The session of a few nodes, with the decoded weights that it is fed."""

    _segment: Segment
    _weights: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        model: ir.Model,
        outputs: Iterable[str],
        reference: Reference,
        share: Callable[[Any], Any],
    ) -> Self:
        """The session of a model that reads tensors of `reference`.

        Its weights are decoded once, and `share` may swap each for an equal array. Those in its
        subgraphs move to the main graph of `model`, as the session would hold a copy of each.
        """
        LiftSubgraphInitializersToMainGraphPass()(model)
        runtime = reference.runtime
        fixed = {} if runtime.low_memory else constant_nodes(model.graph)
        nodes = [node for node in model.graph if node not in fixed]
        fed = [name_of(v) for node in nodes for v in reads(node) if v.producer() in fixed]
        decoder = Segment.of_nodes(model, list(fixed), fed, {}, runtime) if fed else None
        weights = {name: share(a) for name, a in decoder.run({}).items()} if decoder else {}
        types = reference.types | (decoder.types if decoder else {})
        segment = Segment.of_nodes(model, nodes, outputs, types, runtime, prepack=False)
        return cls(segment, weights)

    @classmethod
    def of_nodes(
        cls,
        model: ir.Model,
        nodes: Sequence[ir.Node],
        outputs: Iterable[str],
        types: Mapping[str, str],
        runtime: Runtime,
    ) -> Self:
        """The session of some unchanged nodes. `types` has the types of the tensors they read."""
        return cls(Segment.of_nodes(model, nodes, outputs, types, runtime, prepack=False))

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """A copy that shares the session, and feeds it these arrays in every run."""
        return type(self)(self._segment, {**self._weights, **weights})

    @property
    def inputs(self) -> list[str]:
        """The tensors that it reads."""
        return [name for name in self._segment.inputs if name not in self._weights]

    def run(self, values: Mapping[str, Any]) -> Values:
        """Run it on the inputs found in `values`."""
        return self._segment.run(ChainMap(*cast(Any, (self._weights, values))))


Stages = Sequence[NodeSession | None]
"""For each stage, the session that runs in it, if it has any nodes."""


class ResumingExecutor:
    """Runs a graph in stages. Stage i computes the tensors of cut i from those before it."""

    def __init__(
        self,
        segments: Sequence[Segment | None],
        runtime: Runtime,
        constants: Mapping[str, Any],
        drops: Sequence[Collection[str]],
    ) -> None:
        self.stages = [None if segment is None else NodeSession(segment) for segment in segments]
        self.workers = runtime.workers
        self._constants, self._drops = constants, drops

    @classmethod
    def with_cuts(
        cls,
        model: ir.Model,
        runtime: Runtime,
        cuts: Sequence[Sequence[str]],
        outputs: Sequence[str],
    ) -> Self:
        """Make a stage for each cut, which lists the tensors that must exist after that stage.

        The `outputs` are kept to the end of a run.
        """
        program = Program(model, runtime)
        program.fold(outputs)
        segments = [program.extend(names, outputs) for names in cuts]
        last: dict[str, int] = {}
        for stage, (names, segment) in enumerate(zip(cuts, segments, strict=True)):
            used = () if segment is None else (*segment.inputs, *segment.outputs)
            last |= dict.fromkeys(used, stage) | dict.fromkeys(names, stage + 1)
        drops: list[list[str]] = [[] for _ in range(len(cuts) + 1)]
        for name in last.keys() - set(outputs):
            drops[last[name]].append(name)
        stored = {name: constant(program.values[name]) for name in outputs}
        constants = program.constants | {n: a for n, a in stored.items() if a is not None}
        return cls(segments, runtime, constants, drops)

    @classmethod
    def uncut(
        cls,
        model: ir.Model,
        runtime: Runtime,
        outputs: Iterable[str] = (),
        *,
        optimized: bool = False,
        once: bool = False,
    ) -> Self:
        """The whole model as one stage, as its user runs it. It also gives the inner `outputs`."""
        whole = Segment.of_model(model, runtime, outputs, optimized=optimized, once=once)
        return cls([whole], runtime, {}, [()])

    def start(self, feed: Mapping[str, Any]) -> Values:
        """The values that exist before the first stage: the constants and the feed."""
        return {**self._constants, **feed}

    def resume(
        self, values: Values, start: int, stop: int | None = None, stages: Stages | None = None
    ) -> Values:
        """The values after the stages from `start` up to `stop`. `values` stays as it is."""
        values, stages = dict(values), stages or self.stages
        for stage in range(start, len(stages) if stop is None else stop):
            if (session := stages[stage]) is not None:
                values.update(session.run(values))
            for name in self._drops[stage]:
                values.pop(name, None)
        return values

    def run(self, feed: Mapping[str, Any], stages: Stages | None = None) -> Values:
        """The values at the end of a whole run."""
        return self.resume(self.start(feed), 0, stages=stages)


def compute(
    model: ir.Model, value: ir.Value, runtime: Runtime, given: Mapping[str, Array] | None = None
) -> Any:
    """Compute one tensor from constants and the tensors `given`. None if numpy cannot hold it."""
    known, name = given or {}, name_of(value)
    types = {n: type_name(ir.TensorType(ir.DataType.from_numpy(a.dtype))) for n, a in known.items()}
    nodes = ancestors([value], lambda source: source.name in known)
    return Segment.of_nodes(model, nodes, [name], types, runtime).run(known).get(name)
