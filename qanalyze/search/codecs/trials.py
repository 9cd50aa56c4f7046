"""Running each codec over each tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from qanalyze.codecs.wire.table import Spec
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array
from qanalyze.progress import track
from qanalyze.results.base import Skipped
from qanalyze.results.codecs import CodecTensorRow
from qanalyze.search.codecs import choice
from qanalyze.search.codecs.sums import CodecSums
from qanalyze.search.codecs.tensors import TensorSet


def try_codecs(
    found: TensorSet, specs: Sequence[Spec], feedback: bool
) -> tuple[list[CodecTensorRow], list[CodecSums]]:
    """A row for each tensor, and each codec's sums over all. Tensors with NaN become skipped."""
    steps = None if found.steps is None else len(found.steps)
    totals = [CodecSums(spec, steps, feedback) for spec in specs]
    for dtype in {layer.dtype for layer in found.layers}:
        choice.warm_up(specs, dtype)
    rows = []
    for layer in track(found.layers, "Encoding tensors"):
        read = layer.reader()
        if problem := _nonfinite(read(), found.steps):
            found.skipped.append(Skipped(name=layer.name, reason=problem))
            continue
        trials = []
        for total in totals:
            sums = CodecSums(total.spec, steps, feedback)
            sums.measure(read())
            total.merge(sums)
            trials.append(sums.trial(layer.name))
        row = CodecTensorRow(
            name=layer.name,
            shape=layer.shape,
            dtype=str(layer.dtype),
            bytes=layer.nbytes,
            recommended=None,
            codecs=choice.mark_best(trials),
        )
        rows.append(row)
    if not rows:
        require_tensors(replace(found, layers=[]))
    return rows, totals


def _nonfinite(arrays: Iterable[tuple[int, Array]], steps: Sequence[str] | None) -> str | None:
    for index, array in arrays:
        if not np.isfinite(array).all():
            kind = "NaN" if np.isnan(array).any() else "infinity"
            place = f" in step {steps[index]}" if steps else ""
            return f"it holds {kind}{place}, which no lossy codec takes"
    return None


def require_tensors(found: TensorSet) -> None:
    """Refuse a source in which nothing can be encoded."""
    if not found.layers:
        reasons = "".join(f" {item.name!r}: {item.reason}." for item in found.skipped[:3])
        raise DataError(
            f"there is no tensor to encode in {found.label}.{reasons} Pass finite numbers, or "
            "name tensors with --tensor."
        )
