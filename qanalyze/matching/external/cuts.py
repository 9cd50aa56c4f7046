"""Recognising a range that was cut on purpose, where the tensor's readers see no more change."""

from dataclasses import replace

import numpy as np

from qanalyze.execute.program import Reference
from qanalyze.matching.candidate import Candidate, TensorQuantizer, row_limits
from qanalyze.quant.readers import read_range
from qanalyze.recipes.recipe import ReadRange

_NEAR_STEPS = 3
"""A range that ends within this many steps of such a limit is taken to have been cut there."""


def with_read_ranges(reference: Reference, candidate: Candidate) -> Candidate:
    """The same candidate, whose figures count no error beyond such a cut."""
    quantizers = [replace(q, read=_cut(reference, q)) for q in candidate.quantizers]
    cuts = {quantizer.tensor: row_limits(quantizer.read) for quantizer in quantizers}
    rows = [replace(row, read=cuts.get(row.tensor) or row.read) for row in candidate.rows]
    return replace(candidate, quantizers=quantizers, rows=rows)


def _cut(reference: Reference, quantizer: TensorQuantizer) -> ReadRange | None:
    qparams = quantizer.qparams
    if not qparams.format.is_static_int or qparams.scale.size != 1 or quantizer.divisor is not None:
        return None
    (least, most), step = qparams.bounds, float(qparams.scale.max())
    if not 0 < (span := most - least) < np.inf:
        return None
    limits = read_range(
        reference, quantizer.tensor, (least - span / 4, most + span / 4), qparams.format
    )
    low, high = (
        limit if limit and abs(limit - end) <= _NEAR_STEPS * step else None
        for limit, end in zip(limits, (least, most), strict=True)
    )
    return None if low is None and high is None else (low, high)
