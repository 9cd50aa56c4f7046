"""From the choices for each tensor to the file, and how its outputs compare."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.compress.result import OutputRow
from qanalyze.analysis.subject import Subject
from qanalyze.codecs.coded import Coded
from qanalyze.data import Batch
from qanalyze.execute.collect import collect
from qanalyze.execute.walk import REFERENCE, Path
from qanalyze.graph.save import saved_size
from qanalyze.metrics.sums import ErrorSums
from qanalyze.progress import track
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.opset import opset_of, raise_opset
from qanalyze.rewrite.packed.archive import Archive
from qanalyze.rewrite.packed.decoder import opset_needed
from qanalyze.rewrite.packed.model import pack_weights
from qanalyze.rewrite.prepare import lift_constants, prepare

_COMPRESSED = "compressed"


@dataclass(frozen=True)
class Build:
    """A model with some of its weights coded. Each form is made when it is first asked for."""

    source: ir.Model
    coded: Mapping[str, Coded]
    as_archive: bool

    @cached_property
    def opset(self) -> int:
        """The source's own, unless a decoder needs a later one."""
        return max([opset_of(self.source), *map(opset_needed, self.coded.values())])

    @cached_property
    def converted(self) -> ir.Model:
        """The source at that opset, its weights still floats."""
        if self.opset == opset_of(self.source):
            return self.source
        lifted = self.source.clone()
        lift_constants(lifted)
        return raise_opset(lifted, self.opset)

    @cached_property
    def _packed(self) -> tuple[ir.Model, dict[str, int]]:
        return pack_weights(self.converted, self.coded)

    @property
    def model(self) -> ir.Model:
        """Standard ONNX that decodes its own weights."""
        return self._packed[0]

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.source, self.coded)

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each coded tensor in the file."""
        return self.archive.sizes if self.as_archive else self._packed[1]

    @cached_property
    def size(self) -> int:
        """The bytes of the file."""
        return sum(map(len, self.archive.parts)) if self.as_archive else saved_size(self.model)


def measure_outputs(
    subject: Subject, model: ir.Model, outputs: Sequence[str], batches: Iterable[Batch]
) -> list[OutputRow]:
    """Run `model` beside the original, and compare the float tensors among `outputs`."""
    candidate = prepare(model)
    if not set(outputs) <= set(subject.outputs()):
        candidate = inline_branches(candidate, subject.branches)
    keys = [(path, name) for name in outputs for path in (REFERENCE, _COMPRESSED)]
    paths = {_COMPRESSED: Path(candidate)}
    sums = {name: ErrorSums(per_channel=False) for name in outputs}
    tracked = track(batches, "Comparing outputs")
    for values, frame in collect(subject.reference, keys, tracked, paths, subject.mask):
        for name in outputs:
            x, y = values[REFERENCE, name], values[_COMPRESSED, name]
            if isinstance(x, np.ndarray) and x.dtype.kind == "f":
                sums[name].add(x, y, frame.region(name, x.shape))
            else:
                sums[name].problem = "not a float tensor"
    return [OutputRow(name=name, **vars(total.figures())) for name, total in sums.items()]


def worst_qsnr(subject: Subject, rows: Sequence[OutputRow]) -> float | None:
    """The worst float output's QSNR; None if there is none, or one cannot be compared."""
    figures = [
        row.qsnr for row in rows if row.qsnr is not None or subject.reference.is_float(row.name)
    ]
    known = [figure for figure in figures if figure is not None]
    return min(known) if known and len(known) == len(figures) else None
