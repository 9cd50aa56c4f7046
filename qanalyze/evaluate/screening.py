"""Estimating each node's harm to the output, in a time that grows only linearly with the depth.

1. Run each variant for only a few stages, to a place where few tensors are live, and take its
   relative noise there. By then it has joined any residual path.
2. Measure a few long stretches of the graph at the output, each with all its variants together.
   That tells how much of such noise gets through, and so scales the figures of its members.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from qanalyze.evaluate.evaluation import RUINED
from qanalyze.evaluate.references import ReferenceBatch, ReferenceOutputs
from qanalyze.evaluate.variants import Variant, VariantRunner
from qanalyze.execute.resuming import NodeSession, Values
from qanalyze.metrics.sentinels import Sentinels
from qanalyze.metrics.sums import ErrorSums
from qanalyze.parallel import in_parallel
from qanalyze.progress import track

K = TypeVar("K")
_NEAREST = 8
"""The fewest stages that a variant runs for, before its noise is taken."""
_FURTHEST = 12
"""The most stages that a variant runs for."""
_STRETCHES = 16


def estimate_noises(
    runner: VariantRunner, variants: Mapping[K, Variant], references: ReferenceOutputs
) -> dict[K, float]:
    """The output noise of each variant, which is float but for a few nodes."""
    spans = {key: runner.span(variant) for key, variant in variants.items() if variant}
    near = _near_noises(runner, variants, spans, references)
    ordered = sorted(spans, key=spans.__getitem__)
    count = min(_STRETCHES, len(ordered))
    stretches = [
        ordered[at * len(ordered) // count : (at + 1) * len(ordered) // count]
        for at in range(count)
    ]
    groups = [group for stretch in stretches for group in _disjoint(stretch, variants)]
    together = [variant for _, variant in groups]
    found = dict.fromkeys(variants, 0.0)
    evaluations = runner.measure({}, together, references, "Screening")
    for (keys, _), evaluation in zip(groups, evaluations, strict=True):
        total = sum(near[key] for key in keys)
        found |= {k: evaluation.noise * (near[k] / total if total else 1 / len(keys)) for k in keys}
    return found


def _disjoint(
    keys: Sequence[K], variants: Mapping[K, Variant]
) -> list[tuple[list[K], dict[str, NodeSession]]]:
    """Split variants into groups that can run as one. Two that replace the same stage cannot."""
    parts: list[tuple[list[K], dict[str, NodeSession]]] = []
    for key in keys:
        free = next((part for part in parts if part[1].keys().isdisjoint(variants[key])), None)
        if free is None:
            parts.append(free := ([], {}))
        free[0].append(key)
        free[1].update(variants[key])
    return parts


def _near_noises(
    runner: VariantRunner,
    variants: Mapping[K, Variant],
    spans: Mapping[K, tuple[int, int]],
    references: ReferenceOutputs,
) -> dict[K, float]:
    executor = runner.executor

    def run(batch: ReferenceBatch, worker: int) -> dict[K, float]:
        states, found = {0: executor.start(references.feed(batch))}, {}
        for key in sorted(spans, key=spans.__getitem__):
            runner.check()
            start, last = spans[key][0], len(executor.stages)
            for stage in range(max(states), min(start + _FURTHEST, last)):
                states[stage + 1] = executor.resume(states[stage], stage, stage + 1)
                if stage < start:
                    del states[stage]
            states = {stage: values for stage, values in states.items() if stage >= start}
            ends = [stage for stage in states if stage >= min(start + _NEAREST, last)]
            end = min(ends, key=lambda stage: _live_floats(states[stage]))
            changed = executor.resume(states[start], start, end, runner.stages(variants[key]))
            found[key] = _relative_noise(states[end], changed)
        return found

    totals = dict.fromkeys(spans, 0.0)
    for found in track(
        in_parallel(run, references, executor.workers), "Screening", len(references)
    ):
        totals = {key: total + found[key] for key, total in totals.items()}
    return totals


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


def _live_floats(values: Values) -> int:
    return sum(value.size for value in values.values() if _is_float(value))


def _relative_noise(expected: Values, found: Values) -> float:
    """Noise over signal, averaged over the tensors that differ."""
    shares = []
    for name, x in expected.items():
        if (y := found.get(name)) is not None and y is not x and _is_float(x):
            sums = ErrorSums(per_channel=False)
            sums.add(x, y, None, Sentinels())
            ruined = sums.problem or not sums.noise <= RUINED * sums.signal
            if ruined:
                shares.append(RUINED)
            elif sums.noise:
                shares.append(sums.noise / sums.signal)
    return float(np.mean(shares)) if shares else 0.0
