"""Checking that a model computes the same after its opset is raised, or after it is lowered."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.errors import DataError, ModelError
from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sums import compare_arrays
from qanalyze.rewrite.masking import MASKED
from qanalyze.rewrite.opset import opset_of

_CONVERTED_QSNR = 50.0
"""If an output's QSNR after a conversion is under this many dB, the model's meaning has changed."""
_CHANGED_ANSWERS = 0.01
"""The same holds if more than this share of an integer output changes."""


def check_conversion(context: ModelContext, model: ir.Model, converted: ir.Model) -> str:
    """Refuse a conversion that changes the outputs on a sample. Return the note about it."""
    note = f"The model was converted from opset {opset_of(model)} to {opset_of(converted)}"
    runtime = context.runtime
    try:
        feed = context.sample_feed
        before = ResumingExecutor.uncut(model, runtime, once=True).run(feed)
    except DataError:
        if context.has_data:
            raise
        return f"{note}, with no data to check the conversion on."
    needs, fix = f"this needs opset {opset_of(converted)}", "Export it with that opset or later."
    try:
        after = ResumingExecutor.uncut(converted, runtime, once=True).run(feed)
    except (DataError, ModelError) as error:
        raise ModelError(f"{needs}, but once it is converted, {error} {fix}") from error
    if (name := _changed(model, before, after)) is not None:
        raise ModelError(
            f"{needs}, but converting the model from opset {opset_of(model)} changes its "
            f"output {name!r}. {fix}"
        )
    return f"{note}."


def check_lowering(context: ModelContext) -> None:
    """Refuse a model whose outputs change in the form that its target needs."""
    if context.nested is context.prepared or not context.has_data:
        return
    before, after = (
        ResumingExecutor.uncut(model, context.runtime, once=True).run(context.sample_feed)
        for model in (context.prepared, context.nested)
    )
    if (name := _changed(context.prepared, before, after)) is not None:
        raise ModelError(
            f"{context.target.name} needs masks of {MASKED:g} and fused activations, but that "
            f"changes the output {name!r}. Choose a target that may compute in float."
        )


def _changed(model: ir.Model, before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    names = (n for n in map(name_of, model.graph.outputs) if isinstance(before.get(n), np.ndarray))
    return next((name for name in names if _differ(before[name], after[name])), None)


def _differ(x: Array, y: Array) -> bool:
    if x.shape != y.shape:
        return True
    if x.dtype.kind != "f":
        return bool(np.count_nonzero(x != y) > _CHANGED_ANSWERS * x.size)
    qsnr = compare_arrays(x, y).qsnr
    return qsnr is not None and qsnr < _CONVERTED_QSNR
