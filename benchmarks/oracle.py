"""Figures from plain onnxruntime and float64 numpy, to check ours against."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

Feed = Mapping[str, np.ndarray]


def session(path: Path, taps: Sequence[str], optimized: bool) -> ort.InferenceSession:
    proto = onnx.load(path)
    known = {value.name for value in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in taps if name not in known)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(proto.SerializeToString(), options)


def qsnr(
    model: Path,
    other: Path,
    feeds: Iterable[Feed],
    names: Sequence[str],
    optimized: bool = False,
    masked: bool = False,
) -> dict[str, float]:
    """Each tensor's QSNR. With `masked`, padding leaves those of [batch, tokens, channels]."""
    sessions = session(model, names, False), session(other, names, optimized)
    sums = np.zeros((len(names), 2))
    for feed in feeds:
        mask = feed.get("attention_mask") if masked else None
        for total, x, y in zip(sums, *(s.run(names, feed) for s in sessions), strict=True):
            keep = x > -9000
            if mask is not None and x.ndim == 3 and x.shape[:2] == mask.shape:
                keep &= mask[:, :, None] != 0
            x, y = x[keep].astype(np.float64), y[keep].astype(np.float64)
            total += x @ x, (x - y) @ (x - y)
    with np.errstate(divide="ignore", invalid="ignore"):
        decibels = np.where(sums[:, 1] == 0, np.inf, 10 * np.log10(sums[:, 0] / sums[:, 1]))
    return dict(zip(names, decibels.tolist(), strict=True))


def gap(ours: Mapping[str, float], theirs: Mapping[str, float]) -> float:
    """The largest difference in dB. Past 100 dB only float32 rounding is left."""
    return max(abs(min(ours[name], 100) - min(theirs[name], 100)) for name in theirs)
