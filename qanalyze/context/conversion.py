"""Checking that a model means the same after its opset was raised."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.errors import DataError, ModelError
from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.sums import compare_arrays
from qanalyze.rewrite.opset import opset_of

_CONVERTED_QSNR = 50.0
"""A conversion that changes an output by more than this has changed the model's meaning."""


def check_conversion(context: ModelContext, model: ir.Model, converted: ir.Model) -> str:
    """Compare the two models on a sample, and return the note that tells of the conversion."""
    note = f"The model was converted from opset {opset_of(model)} to {opset_of(converted)}"
    checked = _verify(context, model, converted)
    return f"{note}." if checked else f"{note}, with no data to check the conversion on."


def _verify(context: ModelContext, model: ir.Model, converted: ir.Model) -> bool:
    """Refuse a conversion that changes the outputs. False if there is no sample to try."""
    runtime = context.runtime
    try:
        feed = context.sample_feed
        before = ResumingExecutor.uncut(model, runtime, once=True).run(feed)
    except DataError:
        if context.has_data:
            raise
        return False
    needs, fix = f"this needs opset {opset_of(converted)}", "Export it with that opset or later."
    try:
        after = ResumingExecutor.uncut(converted, runtime, once=True).run(feed)
    except (DataError, ModelError) as error:
        raise ModelError(f"{needs}, but once it is converted, {error} {fix}") from error
    for name in map(name_of, model.graph.outputs):
        x = before.get(name)
        if isinstance(x, np.ndarray) and x.dtype.kind == "f":
            qsnr = compare_arrays(x, after[name]).qsnr
            if x.shape != after[name].shape or (qsnr is not None and qsnr < _CONVERTED_QSNR):
                raise ModelError(
                    f"{needs}, but converting the model from opset {opset_of(model)} changes its "
                    f"output {name!r}. {fix}"
                )
    return True
