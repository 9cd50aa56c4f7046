"""Measuring a model's cuts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.wire.table import Spec
from qanalyze.context.model import ModelContext
from qanalyze.data.labels import Labels
from qanalyze.errors import DataError, ModelError, listing
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.execute.frame import Frame
from qanalyze.execute.paired import frames
from qanalyze.execute.program import Reference
from qanalyze.execute.resuming import ResumingExecutor, Values
from qanalyze.graph.cost import multiply_accumulates
from qanalyze.graph.inputs import Feed
from qanalyze.graph.masks import find_sentinels
from qanalyze.graph.operators import Role, is_op, multiplies, role
from qanalyze.graph.traverse import all_nodes, name_of, subgraphs
from qanalyze.parallel import in_parallel
from qanalyze.progress import track
from qanalyze.results.base import Skipped
from qanalyze.results.split import THINNED, CutRow
from qanalyze.rewrite.cut import activations, find_cuts
from qanalyze.search.codecs.choice import read_specs, warm_up
from qanalyze.search.cuts import places
from qanalyze.search.cuts.answers import TopAnswers, find_answers
from qanalyze.search.cuts.sums import Compare, CutSums
from qanalyze.search.cuts.transport import LOSSLESS, Transport


class CutSearch:
    """The cuts of one model, and their sums over its data."""

    def __init__(
        self,
        context: ModelContext,
        outputs: Sequence[str],
        specs: Sequence[Spec],
        at: str | Sequence[str] | None,
        max_cuts: int,
    ) -> None:
        self._context, self._specs = context, specs
        reference, graph = context.reference, context.flat.graph
        self.outputs = [name for name in outputs if _is_numeric(reference, name)]
        if not self.outputs:
            raise ModelError(
                f"no output of {context.loaded.name} is a tensor of numbers that the inputs "
                "affect, so no cut can be judged. Name an inner tensor with --output."
            )
        data = activations(graph, context.mask)
        self._transport = Transport(data, find_sentinels(graph), context.runtime.clock)
        self._cuts = find_cuts(graph, data)
        self.first = next(frames(reference, context.data.subset([0]), context.padding))
        """The first batch's frame."""
        wanted, self.skipped = places.choose_cuts(self._cuts, reference, self.outputs, at)
        most = len(wanted) if at else max_cuts
        self._steps = places.narrowest(self._cuts, wanted, self.first.layouts, most)
        self._thinned = sorted(set(wanted) - set(self._steps))
        self.skipped += [Skipped(name=self._cuts[at].name, reason=THINNED) for at in self._thinned]
        cuts = [self._cuts[step] for step in self._steps]
        codecs = [spec.text for spec in specs]
        self._evaluator = Evaluator(context, self.outputs)
        self.by_cut = [CutSums(at, cut, codecs, self._evaluator) for at, cut in enumerate(cuts)]
        ends = [*(cut.crossing for cut in cuts), list(map(name_of, graph.outputs))]
        self._executor = ResumingExecutor.with_cuts(
            context.flat, context.runtime, ends, self.outputs
        )
        self._seconds = np.zeros(len(ends))
        self._task: TopAnswers | None = None
        self.labels: Labels | None = None
        self.answers: Counter[str] = Counter()
        """The counts of the uncut model's answers."""
        self.macs: Counter[str] = Counter()
        self.model_ms = 0.0

    def measure(self, labels: Labels | None, classes: Sequence[str] | None) -> None:
        """Run all the data."""
        whole = ResumingExecutor.uncut(self._context.flat, self._context.runtime, optimized=True)
        plain = self._warm_up(whole)
        self._task = find_answers(
            self._evaluator.samples(self.first, plain, plain, ()), self.outputs
        )
        if labels is not None:
            if self._task is None:
                raise DataError(
                    f"{labels.origin} holds labels, but the model gives no answers. Labels need a "
                    "score for each class: name them with --output, or leave --labels out."
                )
            self._task = self._task.with_labels(labels, classes)
            self.labels = self._task.labels
        total = len(self._context.data) * len(self.by_cut)
        for _ in track(self._visits(whole), "Trying cuts", total):
            pass

    def _visits(self, whole: ResumingExecutor) -> Iterator[None]:
        context, clock = self._context, self._transport.clock
        for frame in frames(context.reference, context.data, context.padding):
            start = clock()
            whole.run(frame.batch.feed)
            self.model_ms += 1000 * (clock() - start) / context.data.samples
            self._count(frame)
            plain = self._run_timed(frame.batch.feed)
            compare = partial(self._compare, frame, plain)
            self.answers += compare(plain)[1]
            yield from self._visit_cuts(frame.batch.feed, plain, compare)

    def _compare(
        self, frame: Frame, plain: Outputs, found: Outputs
    ) -> tuple[Evaluation, Counter[str]]:
        evaluator, task = self._evaluator, self._task
        counts = task.count(evaluator.samples(frame, plain, found, task.tensors)) if task else None
        return evaluator.compare(frame, plain, found), counts or Counter()

    def _run_timed(self, feed: Feed) -> Values:
        values, clock = self._executor.start(feed), self._transport.clock
        for stage in range(len(self._seconds)):
            start = clock()
            values = self._executor.resume(values, stage, stage + 1)
            self._seconds[stage] += clock() - start
        return values

    def _visit_cuts(self, feed: Feed, plain: Values, compare: Compare) -> Iterator[None]:
        """Try the codecs at every cut on one batch.

        Only the cuts being worked on are held in memory.
        """
        executor = self._executor

        def reached() -> Iterator[tuple[CutSums, Values]]:
            values = executor.start(feed)
            for sums in self.by_cut:
                values = executor.resume(values, sums.index, sums.index + 1)
                yield sums, values

        def visit(cut: tuple[CutSums, Values], worker: int) -> None:
            cut[0].visit(cut[1], plain, executor, self._transport, compare)

        return in_parallel(visit, reached(), executor.workers, room=lambda: executor.workers)

    def _warm_up(self, whole: ResumingExecutor) -> Values:
        """Run once without timing, as a first run is slower than all others. Return its outputs."""
        whole.run(self.first.batch.feed)
        types = set(self._context.reference.types.values())
        for kind, dtype in (("float", "f4"), ("float16", "f2"), ("double", "f8")):
            if f"tensor({kind})" in types:
                warm_up(self._specs, dtype)
        warm_up(read_specs(LOSSLESS), "i4")
        return self._executor.run(self.first.batch.feed)

    def _count(self, frame: Frame) -> None:
        reference = self._context.reference
        shapes = {n: np.shape(x) for n, x in reference.constants.items() if hasattr(x, "shape")}
        shapes |= {name: layout.shape for name, layout in frame.layouts.items()}
        for node in reference.nodes:
            # No run returns the shape of some operands. `notes` lists such nodes.
            with suppress(KeyError):
                self.macs[name_of(node)] += multiply_accumulates(node, shapes)

    def rows(self, min_qsnr: float) -> list[CutRow]:
        """A row for each cut. The model's time is split in proportion to the stages' own times."""
        samples, total = self._context.data.samples, self.macs.total()
        macs = list(accumulate(sum(self.macs[name_of(n)] for n in c.added) for c in self._cuts))
        shares = np.cumsum(self._seconds) / (self._seconds.sum() or 1.0)
        rows = []
        for step, cut_sums in zip(self._steps, self.by_cut, strict=True):
            node, raw = cut_sums.cut.node, cut_sums.raw.total()
            share = float(shares[cut_sums.index]) if node is not None else 0.0
            row = CutRow(
                step=step,
                name=cut_sums.cut.name,
                node=None if node is None else node.name,
                op=None if node is None else node.op_type,
                raw_bytes=raw / samples,
                device_macs=macs[step] / samples,
                server_macs=(total - macs[step]) / samples,
                device_ms=share * self.model_ms,
                server_ms=(1 - share) * self.model_ms,
                tensors=cut_sums.crossings(samples),
                codecs=[sums.trial(raw, samples, min_qsnr) for sums in cut_sums.by_codec],
            )
            rows.append(row)
        return rows

    def notes(self) -> Iterator[str]:
        """What the figures leave out."""
        if self.labels:
            yield from self.labels.notes
        if self._thinned:
            total = len(self._steps) + len(self._thinned)
            yield (
                f"The model has {total} cuts. The narrowest in each of {len(self._steps)} "
                f"stretches was measured; --max-cuts {total} measures them all."
            )
        nodes = self._context.reference.nodes
        if hidden := {n.op_type for n in nodes if _hides_products(n) or n.name not in self.macs}:
            yield (
                f"Multiply-accumulates inside {listing(sorted(hidden))} are not counted. "
                "The times include them."
            )


def _is_numeric(reference: Reference, name: str) -> bool:
    kind = reference.types.get(name, "")
    computed = name in reference.stage and name not in reference.constants
    return computed and kind.startswith("tensor(") and kind != "tensor(string)"


def _hides_products(node: ir.Node) -> bool:
    if role(node) is Role.QUANTIZED:
        return not node.op_type.endswith(("uantizeLinear", "Add", "QLinearMul"))
    foreign = role(node) is Role.OTHER and node.domain not in ("", "ai.onnx")
    inner = any(multiplies(held) or role(held) is Role.RECURRENT for held in all_nodes([node]))
    return foreign or is_op(node, "Einsum", "Attention") or (inner and bool(subgraphs(node)))
