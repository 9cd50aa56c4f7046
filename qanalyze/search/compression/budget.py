"""Compressing a model to a size, to an output QSNR, or to a drop in a metric.

1. Split the samples, keeping near-duplicates together. 1/8 are held out for the reported figures,
   3/16 (32 batches at most) judge the options, and the rest give each weight's Hessian.
2. List each tensor's options, as bytes and output noise (`encodings.py`, `rate_distortion.py`).
3. Pick one option of each tensor (`allocate.py`), and code the tensors.
4. The picks rest on estimates, so correct the budget by the real file's size or measured noise,
   and pick again until the result is close.
5. If the errors are large enough to compound, code the tensors once more, each fitted to what the
   earlier ones give it (`layer_fit.py`). Keep that if it is better.
6. Measure on the held-out samples. If a QSNR target is missed there, aim higher and repeat.

`attempts.py` holds what every search needs, and `to_size.py` and `to_quality.py` are the searches.
"""

from collections.abc import Sequence

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.evaluate.tasks.task import Metric, Task
from qanalyze.search.compression.attempts import Attempts
from qanalyze.search.compression.model import CompressionPlan
from qanalyze.search.compression.request import CompressionRequest
from qanalyze.search.compression.to_quality import to_drop, to_quality
from qanalyze.search.compression.to_size import to_size
from qanalyze.search.compression.weights import Weight
from qanalyze.units import parse_size


def plan_budget(
    context: ModelContext,
    source: ir.Model,
    weights: Sequence[Weight],
    request: CompressionRequest,
    output: Sequence[str],
    scored: tuple[Task, str | Metric | None] | None = None,
) -> CompressionPlan:
    """Meet the request's budget, or come as near as possible. `scored` is for `max_drop`."""
    budget = None if request.max_size is None else parse_size(request.max_size, context.loaded.size)
    attempts = Attempts(context, source, weights, request, output)
    if budget is not None:
        return to_size(attempts, budget)
    if scored is not None and request.max_drop is not None:
        return to_drop(attempts, request.max_drop, *scored)
    assert request.min_output_qsnr is not None
    return to_quality(attempts, request.min_output_qsnr)
