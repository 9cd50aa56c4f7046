"""`compress-weights --min-qsnr 30` on the real models, against kmeans1d and scikit-learn.

Needs the `kmeans1d` package. Run as `python -m benchmarks.compress`.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import kmeans1d
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from sklearn.cluster import KMeans

import qanalyze
from benchmarks import measure, models

TARGET = 30
_LOAD = """
import sys, time, onnxruntime
start = time.perf_counter()
onnxruntime.InferenceSession(sys.argv[1])
print(time.perf_counter() - start)
"""
_RUN = """
import sys, time, numpy, onnxruntime
if sys.argv[1:]:
    session, data, times = onnxruntime.InferenceSession(sys.argv[1]), numpy.load(sys.argv[2]), []
    for at in range(32):
        feed, start = {name: data[name][at : at + 1] for name in data}, time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    print(numpy.median(times))
"""


def qsnr(x: np.ndarray, y: np.ndarray) -> float:
    x, y = x.astype(np.float64), y.astype(np.float64)
    return float(10 * np.log10((x**2).sum() / ((x - y) ** 2).sum()))


def output_qsnr(name: str, other: Path, *splits: str) -> float:
    """Of the first output, over real tokens, in plain onnxruntime, on 32 samples of each split."""
    sessions = [onnxruntime.InferenceSession(path) for path in (models.MODELS[name](), other)]
    found: list[list[np.ndarray]] = [[], []]
    for feed in (feed for split in splits for feed in models.feeds(name, split, 32)):
        real = feed["attention_mask"] > 0 if "attention_mask" in feed else ...
        for values, session in zip(found, sessions, strict=True):
            values.append(session.run(None, feed)[0][real].reshape(-1))
    return qsnr(*map(np.concatenate, found))


def load_ratio(path: Path) -> float:
    """onnxruntime's time to load a MiniLM over the float model's, each in a fresh process."""
    runs = [
        [float(measure.run(sys.executable, "-c", _LOAD, p).stdout) for p in (path, models.minilm())]
        for _ in range(7)
    ]
    ours, theirs = np.min(runs, axis=0)
    return float(ours / theirs)


def running_rows(path: Path) -> Iterator[list[object]]:
    """A process that loads a MiniLM and runs 32 samples, beside one that only imports."""
    data, empty = models.data("minilm", "test", 32), measure.run(sys.executable, "-c", _RUN).peak_mb
    runs = [
        [measure.run(sys.executable, "-c", _RUN, p, data) for p in (models.minilm(), path)]
        for _ in range(5)
    ]
    peaks = np.median([[cost.peak_mb for cost in pair] for pair in runs], axis=0)
    times = np.min([[float(cost.stdout) for cost in pair] for pair in runs], axis=0)
    for name, peak, seconds in zip(("float", "compressed"), peaks, times, strict=True):
        shares = f"{peak / peaks[0]:.0%}", f"{(peak - empty) / (peaks[0] - empty):.0%}"
        yield [name, round(peak), *shares, float(seconds * 1e3)]


def compress(model: Path, out: Path, *flags: object, repeats: int = 1) -> tuple[dict, measure.Cost]:
    """The result of the command, and what it cost."""
    words = ("compress-weights", model, *flags, "-o", out, "--json", "-")
    cost = measure.qanalyze(*words, repeats=repeats)
    return json.loads(cost.stdout), cost


def weights_of(proto: onnx.ModelProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def scikit_search(values: np.ndarray) -> tuple[float, float]:
    """The seconds that KMeans takes to try each width until one reaches the target, and its dB."""
    start = time.perf_counter()
    column = values.reshape(-1, 1)
    for bits in range(1, 9):
        fitted = KMeans(2**bits, random_state=0).fit(column)
        reached = qsnr(column, fitted.cluster_centers_[fitted.labels_])
        if reached >= TARGET:
            break
    return time.perf_counter() - start, reached


def model_rows(work: Path, seconds: dict[str, float]) -> Iterator[list[object]]:
    for name, fetch in models.MODELS.items():
        out = work / f"{name}.onnx"
        result, cost = compress(fetch(), out, "--min-qsnr", TARGET, repeats=3)
        seconds[name] = cost.seconds
        sizes = result["bytes_before"] / 1e6, out.stat().st_size / 1e6
        yield [name, *sizes, output_qsnr(name, out, "test"), cost.seconds, round(cost.peak_mb)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work, seconds = Path(folder), {}
        header = ["model", "MB before", "MB after", "output dB", "seconds", "peak MB"]
        measure.print_table(header, model_rows(work, seconds))
        before = weights_of(onnx.load(models.minilm()))
        restored = qanalyze.decompress(work / "minilm.onnx")
        after = weights_of(restored.model)
        load = load_ratio(work / "minilm.onnx")
        header = ["running MiniLM", "peak MB", "of float", "without the imports", "ms for a run"]
        measure.print_table(header, running_rows(work / "minilm.onnx"))
    names = sorted((row.name for row in restored.tensors), key=lambda name: before[name].size)
    rows, spent, timed = [], 0.0, 0
    plain = [name for name in names if np.unique(after[name]).size <= 256]  # without scales
    for name in (plain[1], plain[len(plain) // 2], plain[-5], plain[-2]):
        values = before[name].reshape(-1)
        levels = np.unique(after[name]).size
        labels, centroids = kmeans1d.cluster(values.astype(np.float64), levels)
        ours, best = qsnr(before[name], after[name]), qsnr(values, np.array(centroids)[labels])
        took, reached = scikit_search(values)
        spent, timed = spent + took, timed + values.size
        rows.append([name, f"{values.size:,}", levels, ours, f"{best - ours:.4f}", reached, took])
    header = ["MiniLM tensor", "values", "levels", "dB", "below kmeans1d", "KMeans dB", "KMeans s"]
    measure.print_table(header, rows)
    scaled = spent / timed * sum(before[name].size for name in names)
    worst = min(qsnr(before[name], after[name]) for name in names)
    measure.print_table(
        ["worst tensor dB", "KMeans s, scaled to all", "qanalyze is faster by", "load time"],
        [[worst, round(scaled), f"{scaled / seconds['minilm']:.0f}×", f"{load:.1f}×"]],
    )


if __name__ == "__main__":
    main()
