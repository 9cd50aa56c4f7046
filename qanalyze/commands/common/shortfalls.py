"""What to say of a model that falls short, or of data that cannot show whether it does."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.commands.common.command_words import arguments
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import at_most
from qanalyze.errors import INPUT_ERRORS
from qanalyze.evaluate.kernels import integer_kernels
from qanalyze.results.findings import Suggestion
from qanalyze.results.verdict import Verdict

_SLOW = 0.9
"""A model under this share of the float speed is slower by more than a timing's noise."""
_LEAST_WORK, _LEAST_BYTES = 4e6, 1e6
"""With fewer multiply-accumulates and fewer bytes, a model's time is mostly that of calling it."""
_FEW_SAMPLES, _ENOUGH_SAMPLES = 16, 64
_COMPARED_SAMPLES = 32
_LEAST_VARIATION = 0.02
"""The share of an input's variance that should lie between its samples. Different photographs have
about 0.9, and neighbouring frames of a video under 0.01."""


def is_slower_than_float(context: ModelContext, verdict: Verdict, model: ir.Model) -> bool:
    """Whether the model is clearly slower, and is large enough for that to matter."""
    if verdict.speedup is None or verdict.speedup >= _SLOW:
        return False
    if context.loaded.size >= _LEAST_BYTES:
        return True
    with suppress(*INPUT_ERRORS):
        return integer_kernels(model, context.runtime, context.data.subset([0])).work >= _LEAST_WORK
    return False


def falls_short(verdict: Verdict) -> bool:
    """Whether a model is not good, or may not be. Stand-ins can only show that it looks bad."""
    return verdict.is_measured and (not verdict.looks_good or verdict.samples_needed is not None)


def after_quantize(
    context: ModelContext, options: Mapping[str, Any], verdict: Verdict, model: ir.Model
) -> list[Suggestion]:
    """`quantize` tries nothing more itself, so it names the `stats` command that does."""
    suggestions = list(about_the_data(context, verdict))
    if falls_short(verdict):
        goal = "more accurate"
    elif is_slower_than_float(context, verdict, model):
        goal = "faster"
    else:
        return suggestions
    return [*suggestions, pointing_to_stats(context.sources, options, goal)]


def pointing_to_stats(
    sources: tuple[Any, Any], options: Mapping[str, Any], goal: str | None
) -> Suggestion:
    """The `stats` command for the same model. Without a `goal`, it will try no other model."""
    args = arguments("stats", sources, options)
    how = "This" if args else "`qanalyze.stats`, with the same arguments,"
    more = f", and tries other ways to a {goal} model" if goal else ""
    return Suggestion(text=f"{how} finds the cause{more}", args=args)


def about_the_data(context: ModelContext, verdict: Verdict) -> Iterator[Suggestion]:
    """A warning if the user's samples are too few or too alike to calibrate and judge on."""
    if not context.has_data or not verdict.samples:
        return
    data, count = context.data, context.data.samples
    if (why := _likeness(data, verdict)) is not None:
        yield Suggestion(
            text=f"The samples are too alike: {why}. The model may do worse on others, so pass "
            "samples of every kind that it will meet"
        )
    elif verdict.samples_needed is not None:
        yield Suggestion(
            text=f"{count:,} samples are too few to grade this model. Pass about "
            f"{verdict.samples_needed:,}"
        )
    elif count < _FEW_SAMPLES and context.language is None:  # a window holds many tokens
        yield Suggestion(
            text=f"So few samples ({count}) may miss values that the model will meet. Pass "
            f"{_ENOUGH_SAMPLES} or more"
        )


def _likeness(data: Dataset, verdict: Verdict) -> str | None:
    if data.steps is not None:  # the steps of a stream resemble each other by nature
        return None
    batches = list(at_most(data, _COMPARED_SAMPLES))
    feeds = [[x for x in batch.feed.values() if isinstance(x, np.ndarray)] for batch in batches]
    if len(feeds) < 2 or not all(feeds):
        return None
    different = len({hash(tuple(x.tobytes() for x in feed)) for feed in feeds})
    if 2 * different <= len(feeds):
        return "most of them are copies of others"
    if all(_barely_varies(values) for values in zip(*feeds, strict=False)):
        return "they barely differ from each other"
    if verdict.one_answer:
        return "the float model gives the same answer to all that were judged"
    return None


def _barely_varies(values: tuple[np.ndarray, ...]) -> bool:
    """For pictures and the like. A table's columns may rightly differ more than its rows do."""
    first = values[0]
    if (
        first.ndim < 3
        or first.dtype.kind not in "fu"
        or any(x.shape != first.shape for x in values)
    ):
        return False
    stacked = np.stack(values).astype(np.float32)
    # The variance along the longest axis is free of the offsets between channels.
    within = stacked.var(axis=1 + int(np.argmax(first.shape))).mean()
    return bool(stacked.var(axis=0).mean() < _LEAST_VARIATION * within)
