"""Carrying the float and the quantized activations through the graph together, layer by layer.

Once a layer is refined, it runs on the quantized activations, so that the next layer sees the error
that really reaches it.

The early tensors of a CNN are large, and give a layer many vectors from few samples. So only as
many batches take part as fit in memory. The others catch up from the model's input once the tensors
have shrunk enough.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qanalyze.calibration.hessians import InputRequest, InputVectors
from qanalyze.data import Batch, Dataset
from qanalyze.execute.frame import Frame, Padding
from qanalyze.execute.paired import frames
from qanalyze.execute.program import Reference
from qanalyze.execute.resuming import ResumingExecutor, Stages, Values
from qanalyze.graph.operators import is_known, is_op
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array
from qanalyze.parallel import in_parallel

_HELD_BYTES = 3 << 27
"""The memory for the activations of both models that are held between two layers."""
_LEAST_BATCHES = 8
"""This many batches always take part, even if they need more than `_HELD_BYTES`."""
_MOST_VALUES = 1 << 25
"""The most values to sample for one layer, from the training or from the validation samples."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_ADDING_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


class PairedVectors(NamedTuple):
    """Vectors from the same positions in both models, each array as [groups, rows, channels]."""

    exact: Array
    """What a layer's weight multiplies in the float model."""
    quantized: Array
    """The same in the model as it is quantized so far, before the layer's own quantizer."""
    residual: Array | None
    """If the layer's output is added to a tensor that is already computed, this is the error of
    that tensor (float − quantized)."""


@dataclass(eq=False)
class _BatchRun:
    """One batch on its way through both models."""

    frame: Frame
    part: int
    stage: int = 0
    values: list[Values] = field(default_factory=list)
    """The live tensors of the float model, and those of the quantized one."""


class Lockstep:
    """Advances the float and the quantized model stage by stage, on both parts of the data."""

    def __init__(
        self,
        reference: Reference,
        padding: Padding | None,
        executor: ResumingExecutor,
        exact: Stages,
        parts: Sequence[Dataset],
    ) -> None:
        """`exact` has the float model's sessions, up to the last stage that is needed."""
        self._executor, self._exact = executor, exact
        self._runs = _runs(reference, padding, parts)
        self._stages = list(exact)
        self._stage = 0
        values, sizes = executor.start(self._runs[0].frame.batch.feed), []
        given = set(values)
        for stage in range(len(exact)):
            values = executor.resume(values, stage, stage + 1, exact)
            sizes.append(sum(getattr(x, "nbytes", 0) for n, x in values.items() if n not in given))
        still_to_come = np.maximum.accumulate([1, *sizes[::-1]])[::-1]
        self._room = np.maximum(_HELD_BYTES // (2 * still_to_come + 1), _LEAST_BATCHES)
        """For each stage, the number of batches that can take part from there on."""

    def advance(self, stop: int, quantized: Callable[[int, int], Stages]) -> None:
        """Run up to the input of stage `stop`.

        `quantized(start, stop)` gives the quantized sessions.
        """
        start, executor = self._stage, self._executor
        self._stages[start:stop] = quantized(start, stop)[start:stop]

        def work(run: _BatchRun, worker: int) -> None:
            before = run.values or [executor.start(run.frame.batch.feed)] * 2
            both = zip(before, (self._exact, self._stages), strict=True)
            run.values = [executor.resume(x, run.stage, stop, stages) for x, stages in both]
            run.stage = stop

        runs = self._runs[: self._room[max(stop - 1, 0)]]
        for _ in in_parallel(work, runs, executor.workers):
            pass
        if len(runs) == len(self._runs):  # no batch needs the earlier sessions or their weights
            self._stages[:stop] = [None] * stop
        self._stage = stop

    def vectors(
        self, request: InputRequest, added: str | None, rows: Sequence[int]
    ) -> list[PairedVectors] | None:
        """Sample the next layer's input: about `rows[i]` vectors from part i of the samples.

        `added` is the residual tensor that `added_to` found. The result is None if the tensor's
        shape differs between the two models, or if a part gives no vectors.
        """
        found, most = [], _MOST_VALUES // np.prod(request.view.sizes[:2])
        for part, wanted in enumerate(rows):
            runs = [run for run in self._runs if run.values and run.part == part]
            each = -(-min(wanted, most) // max(len(runs), 1))

            def work(run: _BatchRun, worker: int, each: int = each) -> PairedVectors | None:
                return _sample(run, request, added, each)

            samples = [x for x in in_parallel(work, runs, self._executor.workers) if x is not None]
            if not sum(sample.exact.shape[1] for sample in samples):
                return None
            joined = (
                None if any(x is None for x in arrays) else np.concatenate(arrays, axis=1)
                for arrays in zip(*samples, strict=True)
            )
            found.append(PairedVectors(*joined))  # type: ignore[arg-type]
        return found


def _runs(
    reference: Reference, padding: Padding | None, parts: Sequence[Dataset]
) -> list[_BatchRun]:
    """Order the batches so that any prefix is spread evenly over both parts, and within each."""
    ranked: list[tuple[float, _BatchRun]] = []
    for part, data in enumerate(parts):
        made = list(_frames(reference, padding, list(data)))
        order = np.argsort(np.arange(len(made)) * _GOLDEN_RATIO % 1)
        ranked += [(rank / len(made), _BatchRun(made[at], part)) for rank, at in enumerate(order)]
    return [run for _, run in sorted(ranked, key=lambda pair: pair[0])]


def _frames(reference: Reference, padding: Padding | None, batches: list[Batch]) -> Iterator[Frame]:
    """Yield each batch's frame. One batch of each padded shape is run, to locate the padding."""
    layouts: dict[Hashable, Mapping[str, Any]] = {}
    for batch in batches:
        frame = Frame(batch, padding)
        if frame.real is not None and not frame.real.all():
            if frame.signature not in layouts:
                layouts[frame.signature] = next(frames(reference, [batch], frame.padding)).layouts
            frame.layouts.update(layouts[frame.signature])
        yield frame


def added_to(output: ir.Value, weights: Collection[str] = ()) -> str | None:
    """The residual tensor that a layer's output is added to, if the output is used nowhere else.

    A bias may be added in between.

    `weights` names the constants that the model takes as inputs.
    """
    readers = [use for use in output.uses() if not is_op(use.node, "Shape")]
    if len(readers) != 1 or output.is_graph_output() or is_op(output.producer(), "Relu", "Clip"):
        return None
    node, index = readers[0]
    if not (is_op(node, "Add") or is_known(node, *_ADDING_NORMS)) or index > 1:
        return None
    other = node.inputs[1 - index]
    is_bias = constant(other) is not None or name_of(other) in weights
    return added_to(node.outputs[0], weights) if is_bias else name_of(other)


def _sample(
    run: _BatchRun, request: InputRequest, added: str | None, most: int
) -> PairedVectors | None:
    use = request.uses[0]
    exact, quantized = (values[use.tensor] for values in run.values)
    if exact.shape != quantized.shape or not exact.size:
        return None
    vectors = [InputVectors(use.node, use.position, request.view, x) for x in (exact, quantized)]
    places = request.places(vectors[0], use, run.frame, most)
    rows, residual = [each.at(places) for each in vectors], None
    if added in run.values[0]:
        wanted, found = (vectors[0].outputs_at(values[added], places) for values in run.values)
        # A Gemm multiplies its result by α before the residual branch is added.
        if (
            wanted is not None
            and found is not None
            and (alpha := use.node.attributes.get_float("alpha", 1.0))
        ):
            residual = (wanted - found) / np.float32(alpha)
    return PairedVectors(rows[0], rows[1], residual)
