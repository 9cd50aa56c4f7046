"""Checking that a model means the same after its opset was raised."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.subject import Subject
from qanalyze.errors import DataError, ModelError
from qanalyze.execute.segment import Segment
from qanalyze.metrics.sums import compare_arrays
from qanalyze.rewrite.opset import opset_of

_CONVERTED_QSNR = 50.0
"""A conversion that changes an output by more than this has changed the model's meaning."""


def check_conversion(subject: Subject, model: ir.Model, converted: ir.Model) -> str:
    """Compare the two models on a sample, and return the note that tells of the conversion."""
    note = f"The model was converted from opset {opset_of(model)} to {opset_of(converted)}"
    checked = _verify(subject, model, converted)
    return f"{note}." if checked else f"{note}, with no data to check the conversion on."


def _verify(subject: Subject, model: ir.Model, converted: ir.Model) -> bool:
    """Refuse a conversion that changes the outputs. False if there is no sample to try."""
    runtime = subject.runtime
    try:
        feed = subject.probe()
        before = Segment.of_model(model, runtime, once=True).run(feed)
    except DataError:
        if subject.has_data:
            raise
        return False
    needs, fix = f"this needs opset {opset_of(converted)}", "Export it with that opset or later."
    try:
        after = Segment.of_model(converted, runtime, once=True).run(feed)
    except (DataError, ModelError) as error:
        raise ModelError(f"{needs}, but once it is converted, {error} {fix}") from error
    for name, x in before.items():
        if isinstance(x, np.ndarray) and x.dtype.kind == "f":
            qsnr = compare_arrays(x, after[name]).qsnr
            if x.shape != after[name].shape or (qsnr is not None and qsnr < _CONVERTED_QSNR):
                raise ModelError(
                    f"{needs}, but converting the model from opset {opset_of(model)} changes its "
                    f"output {name!r}. {fix}"
                )
    return True
