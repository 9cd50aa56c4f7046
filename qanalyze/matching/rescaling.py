"""Finding tensors that sit in the same place in both models, but hold different quantities.

Cross-layer equalization, folded SmoothQuant, AWQ and rotations change a tensor and undo the change
in the next weight. The tensor and the weight then both look ruined, while their product is right.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from qanalyze.graph.weights import SENTINEL
from qanalyze.matching import stored
from qanalyze.matching.steps import Tensor
from qanalyze.matching.structure import Alignment, Pair
from qanalyze.matching.weights import pair_weight
from qanalyze.metrics.figures import Array, qsnr_of

_RECOVERY_DB = 8.0
_RUINED_DB = 15.0


def find_rescaled(
    alignment: Alignment,
    pairs: Sequence[Pair],
    ref: Mapping[Tensor, Array],
    other: Mapping[Tensor, Array],
) -> set[Tensor]:
    """The reference tensors whose counterparts were changed on purpose, from sampled values."""
    quality = {
        pair.ref: _qsnr(ref[pair.ref], other[pair.other])
        for pair in pairs
        if pair.ref in ref and pair.other in other and pair.ref.shape == pair.other.shape
    }
    found: set[Tensor] = set()
    for step in alignment.heads:
        if not step.multiplies or len(step.sources) != 1:
            continue
        result: Tensor | None = step.outputs[0]
        while result is not None and result not in quality:
            result = result.follower.outputs[0] if result.follower else None
        bar = -np.inf if result is None else min(quality[result] - _RECOVERY_DB, _RUINED_DB)
        if not quality.get(step.sources[0], np.inf) < bar:
            continue
        weight = pair_weight(alignment, step, stored.weight_indices(step)[0])
        if weight is None or _qsnr(weight.ref, weight.other) >= bar:
            continue
        pending = list(step.sources)
        while pending:
            tensor = pending.pop()
            is_inner = tensor.follower in alignment.absorbed
            if tensor not in found and (is_inner or quality.get(tensor, np.inf) < bar):
                found.add(tensor)
                pending += tensor.step.sources if tensor.step else []
    return found - {pair.ref for pair in pairs if pair.evidence == "file"}


def _qsnr(ref: Array, other: Array) -> float:
    counted = np.isfinite(ref) & (ref > SENTINEL)
    x, y = ref[counted].astype(np.float64), other[counted].astype(np.float64)
    with np.errstate(all="ignore"):
        return qsnr_of(float(x @ x), float((x - y) @ (x - y)))
