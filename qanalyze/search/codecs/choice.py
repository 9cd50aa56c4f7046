"""Which codecs to try, which of them are the best trade-offs, and which one to recommend."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from qanalyze.codecs import decode, encode
from qanalyze.codecs.wire.table import Spec, parse_spec
from qanalyze.results.codecs import CodecTrial

SWEEP = (
    "none",
    *(f"codebook:bits={bits}" for bits in (2, 4, 6, 8)),
    *(f"uniform:bits={bits}" for bits in (4, 8, 12)),
    "topk:ratio=0.1",
    "topk:ratio=0.01",
    "randomk:ratio=0.1",
    "rowsparse:ratio=0.5",
    "gaussiank:ratio=0.01",
    "sidco:ratio=0.01",
    "svd:rank=4",
    "svd:rank=32",
    "power:rank=4",
    "delta:precision=3",
    "jpeg:quality=75",
    "jpeg:quality=95",
    "png",
)
_LEVELS = {"codebook": 8, "uniform": 16}
"""The codecs that take `bits` or `min_qsnr`, and their widest."""
_BITS_AN_ENTRY = 44
"""What a kept float32 value and its position take, with a little to spare."""


def read_specs(codecs: str | Iterable[str]) -> list[Spec]:
    """Check codecs, and drop repeats."""
    texts = [codecs] if isinstance(codecs, str) or not isinstance(codecs, Iterable) else codecs
    specs = [parse_spec(text) for text in texts]
    return list({spec.text: spec for spec in specs}.values())


def warm_up(specs: Iterable[Spec], dtype: DTypeLike) -> None:
    """Load each codec's compiled code and libraries, so that no measured time holds that."""
    sample = (np.arange(64 * 64).reshape(64, 64) ** 2 % 101).astype(dtype)
    for spec in specs:
        decode(encode(sample, spec.text))


def sweep(min_qsnr: float | None, bits_an_element: float | None) -> list[str]:
    """The usual codecs, and those that aim straight at a target."""
    aimed = []
    if min_qsnr is not None and math.isfinite(min_qsnr):
        aimed += [f"{codec}:min_qsnr={min_qsnr!r}".removesuffix(".0") for codec in _LEVELS]
    if bits_an_element:
        whole = int(bits_an_element)
        for codec, most in _LEVELS.items():  # the header may push the widest over the limit
            aimed += [f"{codec}:bits={bits}" for bits in (whole - 1, whole) if 1 <= bits <= most]
        if bits_an_element < 8:
            aimed.append(f"topk:ratio={bits_an_element / _BITS_AN_ENTRY:.2g}")
    return [*SWEEP, *aimed]


def mark_best(trials: Sequence[CodecTrial]) -> list[CodecTrial]:
    """Mark the trials that no other beats in size or quality without losing in the other."""
    points = {(t.bytes, t.quality) for t in trials if t.bytes is not None and t.quality is not None}
    front = {p for p in points if not any(s <= p[0] and q >= p[1] for s, q in points - {p})}
    return [replace(trial, best=(trial.bytes, trial.quality) in front) for trial in trials]


def recommend(
    trials: Sequence[CodecTrial], min_qsnr: float | None, max_bytes: int | None
) -> str | None:
    """The smallest codec that reaches `min_qsnr`; with only `max_bytes`, the best that fits."""
    if min_qsnr is None and max_bytes is None:
        return None
    ranked = [
        ((-trial.quality, trial.bytes) if min_qsnr is None else (trial.bytes, -trial.quality), at)
        for at, trial in enumerate(trials)
        if trial.bytes is not None and trial.quality is not None and trial.qsnr_worst is not None
        if min_qsnr is None or trial.qsnr_worst >= min_qsnr
        if max_bytes is None or trial.bytes <= max_bytes
    ]
    return trials[min(ranked)[1]].codec if ranked else None
