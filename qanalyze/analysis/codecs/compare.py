"""Trying codecs on tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from qanalyze.analysis.codecs import choice
from qanalyze.analysis.codecs.result import CodecsResult, TensorRow
from qanalyze.analysis.codecs.tally import Tally
from qanalyze.analysis.codecs.tensors import Tensors, TensorSource, open_tensors
from qanalyze.analysis.result import Skipped
from qanalyze.analysis.sizes import parse_size
from qanalyze.codecs.wire.table import Spec
from qanalyze.errors import DataError, OptionError
from qanalyze.graph.names import as_list
from qanalyze.metrics.figures import Array
from qanalyze.progress import track


def compare_codecs(
    source: TensorSource,
    *,
    codec: str | Sequence[str] | None = None,
    tensor: str | Sequence[str] | None = None,
    min_qsnr: float | None = None,
    max_size: int | str | None = None,
    error_feedback: bool = False,
) -> CodecsResult:
    """Encode each tensor with each codec, and report real bytes, error and time.

    `source` is a .npy, a .npz, a model, an array or a dict of arrays. A folder of .npz files, or
    a list of dicts, is a sequence of training steps. Steps run both with and without error
    feedback; `error_feedback` picks the run that the main figures come from.

    `codec` defaults to a sweep, and `tensor` picks tensors by name or glob. With `min_qsnr` (for
    every tensor) or `max_size` (for all together, or for a mean step), one codec is recommended.
    """
    min_qsnr = choice.check_decibels(min_qsnr)
    specs = choice.read_specs(codec) if codec else []
    found = open_tensors(source, tensor)
    if error_feedback and found.steps is None:
        raise OptionError(
            f"--error-feedback carries error from step to step, but {found.label} is not a "
            "sequence. Pass a folder with one .npz file for each step."
        )
    _require_tensors(found)
    steps = len(found.steps or [found.label])

    def limit(raw: int) -> int | None:
        return None if max_size is None else parse_size(max_size, raw // steps) * steps

    if not specs:
        room = limit(sum(layer.nbytes for layer in found.layers))
        elements = sum(layer.size for layer in found.layers)
        specs = choice.read_specs(choice.sweep(min_qsnr, room and 8 * room / elements))
    limit(0)  # a bad size is refused before the work
    rows, tallies = _measure(found, specs, bool(error_feedback))
    rows = [replace(row, recommended=choice.recommend(row.codecs, min_qsnr, None)) for row in rows]
    totals = choice.mark_best([tally.trial(None) for tally in tallies])
    raw = sum(row.bytes for row in rows)
    max_bytes = limit(raw)
    recommended = choice.recommend(totals, min_qsnr, max_bytes)
    return CodecsResult(
        settings={
            "source": found.label,
            "codec": [spec.text for spec in specs],
            "tensor": as_list(tensor),
            "min_qsnr": min_qsnr,
            "max_size": None if max_bytes is None else max_bytes // steps,
            "error_feedback": bool(error_feedback),
        },
        notes=list(found.notes),
        bytes=raw,
        steps=found.steps,
        tensors=rows,
        totals=totals,
        recommended=recommended,
        target_met=None if min_qsnr is None and max_size is None else recommended is not None,
        skipped=found.skipped,
        _inputs=found.files,
    )


def _measure(
    found: Tensors, specs: Sequence[Spec], feedback: bool
) -> tuple[list[TensorRow], list[Tally]]:
    """A row for each tensor, and each codec's sums over all. Tensors with NaN become skipped."""
    steps = None if found.steps is None else len(found.steps)
    totals = [Tally(spec, steps, feedback) for spec in specs]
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
            tally = Tally(total.spec, steps, feedback)
            tally.measure(read())
            total.merge(tally)
            trials.append(tally.trial(layer.name))
        row = TensorRow(
            name=layer.name,
            shape=layer.shape,
            dtype=str(layer.dtype),
            bytes=layer.nbytes,
            recommended=None,
            codecs=choice.mark_best(trials),
        )
        rows.append(row)
    if not rows:
        _require_tensors(replace(found, layers=[]))
    return rows, totals


def _nonfinite(arrays: Iterable[tuple[int, Array]], steps: Sequence[str] | None) -> str | None:
    for index, array in arrays:
        if not np.isfinite(array).all():
            kind = "NaN" if np.isnan(array).any() else "infinity"
            place = f" in step {steps[index]}" if steps else ""
            return f"it holds {kind}{place}, which no lossy codec takes"
    return None


def _require_tensors(found: Tensors) -> None:
    if not found.layers:
        reasons = "".join(f" {item.name!r}: {item.reason}." for item in found.skipped[:3])
        raise DataError(
            f"there is no tensor to encode in {found.label}.{reasons} Pass finite numbers, or "
            "name tensors with --tensor."
        )
