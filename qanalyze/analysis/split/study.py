"""Measuring a model's cuts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.codecs.choice import read_specs, warm_up
from qanalyze.analysis.result import Skipped
from qanalyze.analysis.split import places
from qanalyze.analysis.split.chain import Chain, clock_for
from qanalyze.analysis.split.judge import Judge, Score
from qanalyze.analysis.split.result import CutRow
from qanalyze.analysis.split.trials import Course, Station
from qanalyze.analysis.split.wire import LOSSLESS, Wire
from qanalyze.analysis.subject import Subject
from qanalyze.codecs.wire.table import Spec
from qanalyze.data import Batch
from qanalyze.data.labels import Labels
from qanalyze.errors import ModelError, listing
from qanalyze.execute.collect import collect
from qanalyze.execute.frame import Frame
from qanalyze.execute.program import Reference
from qanalyze.execute.segment import Segment
from qanalyze.execute.walk import REFERENCE
from qanalyze.graph.cost import multiply_accumulates
from qanalyze.graph.masks import may_hold_sentinels
from qanalyze.graph.operators import Role, is_op, multiplies, role
from qanalyze.graph.traverse import all_nodes, name_of, subgraphs
from qanalyze.progress import track
from qanalyze.rewrite.cut import activations, find_cuts


class Study:
    """The cuts of one model, and their sums over its data."""

    def __init__(
        self,
        subject: Subject,
        outputs: Sequence[str],
        specs: Sequence[Spec],
        at: str | Sequence[str] | None,
        max_cuts: int,
    ) -> None:
        self._subject, self._specs = subject, specs
        reference, graph = subject.reference, subject.flat.graph
        self.outputs = [name for name in outputs if _is_numeric(reference, name)]
        if not self.outputs:
            raise ModelError(
                f"no output of {subject.loaded.name} is a tensor of numbers that the inputs "
                "affect, so no cut can be judged. Name an inner tensor with --output."
            )
        data = activations(graph, subject.mask)
        self._wire = Wire(data, may_hold_sentinels(graph), clock_for(subject.runtime))
        self._cuts = find_cuts(graph, data)
        self.first = next(self._frames(subject.data.subset([0])))
        """The first batch's frame."""
        wanted, self.skipped = places.choose_cuts(self._cuts, reference, self.outputs, at)
        most = len(wanted) if at else max_cuts
        self._steps = places.narrowest(self._cuts, wanted, self.first.layouts, most)
        self._thinned = sorted(set(wanted) - set(self._steps))
        self.skipped += [
            Skipped(name=self._cuts[step].name, reason=places.THINNED) for step in self._thinned
        ]
        cuts = [self._cuts[step] for step in self._steps]
        codecs = [spec.text for spec in specs]
        self.stations = [Station(index, cut, codecs) for index, cut in enumerate(cuts)]
        chain = Chain(subject.flat, subject.runtime, cuts, self.outputs)
        self._course = Course(chain, self.stations, self._wire, subject.runtime.workers)
        self.labels: Labels | None = None
        self.plain = Score()
        """The uncut model's."""
        self.macs: Counter[str] = Counter()
        self.model_ms = 0.0

    def measure(self, labels: Labels | None, classes: Sequence[str] | None) -> None:
        """Run all the data."""
        total = len(self._subject.data) * len(self.stations)
        for _ in track(self._visits(labels, classes), "Trying cuts", total):
            pass

    def _visits(self, labels: Labels | None, classes: Sequence[str] | None) -> Iterator[None]:
        subject, clock = self._subject, self._wire.clock
        whole = Segment.of_model(subject.flat, subject.runtime, optimized=True)
        self._warm_up(whole)
        for frame in self._frames(subject.data):
            feed = frame.batch.feed
            start = clock()
            whole.run(feed)
            self.model_ms += 1000 * (clock() - start) / subject.data.samples
            self._count(frame)
            plain = self._course.run_plain(feed)
            judge = Judge({name: plain[name] for name in self.outputs}, frame)
            if labels is not None:
                if self.labels is None:
                    known = judge.classes
                    self.labels = labels.as_classes(known, classes) if known else labels
                judge.take_labels(self.labels)
            judge.add(plain, self.plain)
            yield from self._course.run_cuts(feed, plain, judge)

    def _warm_up(self, whole: Segment) -> None:
        """A first run takes longer than all others, so it is not timed."""
        whole.run(self.first.batch.feed)
        self._course.run_plain(self.first.batch.feed)
        self._course.seconds[:] = 0
        types = set(self._subject.reference.types.values())
        for kind, dtype in (("float", "f4"), ("float16", "f2"), ("double", "f8")):
            if f"tensor({kind})" in types:
                warm_up(self._specs, dtype)
        warm_up(read_specs(LOSSLESS), "i4")

    def _frames(self, batches: Iterable[Batch]) -> Iterator[Frame]:
        """Each batch with the shapes and layouts of all its tensors."""
        reference = self._subject.reference
        last = [(REFERENCE, max(reference.stage, key=reference.stage.__getitem__))]
        return (frame for _, frame in collect(reference, last, batches, mask=self._subject.mask))

    def _count(self, frame: Frame) -> None:
        reference = self._subject.reference
        shapes = {
            name: np.shape(x) for name, x in reference.constants.items() if hasattr(x, "shape")
        }
        shapes |= {name: layout.shape for name, layout in frame.layouts.items()}
        for node in reference.nodes:
            with suppress(KeyError):  # an operand that no run hands out: `notes` tells
                self.macs[name_of(node)] += multiply_accumulates(node, shapes)

    def rows(self, min_qsnr: float) -> list[CutRow]:
        """The figures. The model's time is shared out as the links between the cuts took it."""
        samples, total = self._subject.data.samples, self.macs.total()
        macs = list(accumulate(sum(self.macs[name_of(n)] for n in c.added) for c in self._cuts))
        seconds = self._course.seconds
        shares = np.cumsum(seconds) / (seconds.sum() or 1.0)
        rows = []
        for step, station in zip(self._steps, self.stations, strict=True):
            node, raw = station.cut.node, station.raw.total()
            share = float(shares[station.index]) if node is not None else 0.0
            row = CutRow(
                step=step,
                name=station.cut.name,
                node=None if node is None else node.name,
                op=None if node is None else node.op_type,
                raw_bytes=raw / samples,
                device_macs=macs[step] / samples,
                server_macs=(total - macs[step]) / samples,
                device_ms=share * self.model_ms,
                server_ms=(1 - share) * self.model_ms,
                tensors=station.crossings(samples),
                codecs=[tally.trial(raw, samples, min_qsnr) for tally in station.tallies],
            )
            rows.append(row)
        return rows

    def notes(self) -> Iterator[str]:
        """What the figures leave out."""
        yield from self.labels.notes if self.labels else ()
        if self._thinned:
            total = len(self._steps) + len(self._thinned)
            yield (
                f"The model has {total} cuts. The narrowest in each of {len(self._steps)} "
                f"stretches was measured; --max-cuts {total} measures them all."
            )
        nodes = self._subject.reference.nodes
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
