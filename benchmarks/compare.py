"""`compare` on other tools' files: its coverage, its figures against a direct run, and its cost.

`python -m benchmarks.compare` prints both tables.
"""

import argparse
import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

import qanalyze
from benchmarks import measure, models, peers

CHECKED_SAMPLES = 4
TIMED_SAMPLES = 32
SENTINEL = -9000


class ByName:
    """Finds a float tensor in a peer's file through the names that the peer gives.

    This shares nothing with qanalyze's matching, which is why it can check it.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._constants = {item.name: item for item in model.graph.initializer}
        self._outputs = {value.name for value in model.graph.output}
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._readers = defaultdict(list)
        for node in model.graph.node:
            for name in node.input if node.op_type != "Shape" else ():
                self._readers[name].append(node)

    def find(self, *names: str) -> tuple[str, float, float]:
        """The value to tap for the first of `names` that is there, its scale and zero point."""
        known = (n + end for n in names for end in ("", "_quantized"))
        name = next(name for name in known if name in self._producers)
        readers = self._readers[name]
        is_shared = {node.op_type for node in readers} == {"QuantizeLinear"}
        if is_shared and name not in self._outputs and self._is_quantized(name):
            after = self._readers[readers[0].output[0]][0]
            if after.op_type == "DequantizeLinear":
                return after.output[0], 1.0, 0.0
            return readers[0].output[0], *self._grid(readers[0].input[1:3])
        if not name.endswith("_quantized"):
            return name, 1.0, 0.0
        node = self._producers[name]
        while not node.op_type.startswith(("Q", "Gather")):  # Flatten has no scale of its own
            node = self._producers[node.input[0]]
        stem = node.input[0] if node.op_type == "Gather" else node.output[0]
        stem = stem.removesuffix("_quantized")
        is_own = node.op_type == "QuantizeLinear"
        return name, *self._grid(
            node.input[1:3] if is_own else [f"{stem}_scale", f"{stem}_zero_point"]
        )

    def _is_quantized(self, name: str) -> bool:
        """Whether the nodes that make a value read anything that was dequantized."""
        node = self._producers[name]
        sources = [self._producers[name] for name in node.input if name in self._producers]
        if any(source.op_type == "DequantizeLinear" for source in sources):
            return True
        is_fused = node.op_type in ("BatchNormalization", "Relu", "Clip") and sources
        is_fused = is_fused and sources[0].op_type in ("Conv", "Gemm", "Add", "BatchNormalization")
        return bool(is_fused) and self._is_quantized(node.input[0])

    def _grid(self, names: Sequence[str]) -> list[float]:
        return [numpy_helper.to_array(self._constants[name]).item() for name in names]


def tapped(model: onnx.ModelProto, names: Sequence[str], feeds: Sequence[dict]) -> Iterator[list]:
    """The named values for each feed, from one plain, unoptimised session."""
    model = copy.deepcopy(model)
    new = set(names) - {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(new))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model.SerializeToString(), options)
    unique = list(dict.fromkeys(names))
    for feed in feeds:
        values = dict(zip(unique, session.run(unique, feed), strict=True))
        yield [values[name] for name in names]


def direct_qsnr(
    model: onnx.ModelProto, other: onnx.ModelProto, tensors: Sequence[str], feeds: Sequence[dict]
) -> np.ndarray:
    """The QSNR of each of the float model's `tensors`, in float64 from two plain sessions."""
    ahead = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type in ("Relu", "Clip")}
    finder = ByName(other)
    taps = [finder.find(name, ahead.get(name, name)) for name in tensors]
    sums = np.zeros((len(tensors), 2))
    runs = tapped(model, tensors, feeds), tapped(other, [tap[0] for tap in taps], feeds)
    for expected, found in zip(*runs, strict=True):
        for total, x, y, (_, scale, zero) in zip(sums, expected, found, taps, strict=True):
            y = (y.astype(np.float32) - np.float32(zero)) * np.float32(scale)
            x, y = (side[x > SENTINEL].astype(np.float64) for side in (x, y))
            total += x @ x, (x - y) @ (x - y)
    with np.errstate(all="ignore"):
        return np.where(sums[:, 1] == 0, np.inf, 10 * np.log10(sums[:, 0] / sums[:, 1]))


def largest_gap(found: Sequence[float], wanted: Sequence[float]) -> float:
    """The largest difference in dB. Equal infinities differ by nothing."""
    return max(0.0 if a == b else abs(a - b) for a, b in zip(found, wanted, strict=True))


def _files(model: str) -> dict[str, Path]:
    published = {"published": models.minilm_int8()} if model == "minilm" else {}
    return published | {form: peers.quantized(model, form) for form in peers.FORMS[model]}


def _agreement(names: Sequence[str]) -> Iterator[list[object]]:
    for name in names:
        source, feeds = models.MODELS[name](), models.feeds(name, "test", 32)[:CHECKED_SAMPLES]
        for form, path in _files(name).items():
            result = qanalyze.compare(source, path, feeds, mask="none", quick=True)
            tensors = [row.tensor for row in result.nodes]
            wanted = direct_qsnr(onnx.load(source), onnx.load(path), tensors, feeds)
            gap = largest_gap([row.qsnr for row in result.nodes], wanted)
            coverage, output = result.coverage, result.outputs[0]
            covered = f"{coverage.products_matched} of {coverage.products}"
            figures = output.qsnr, output.qsnr_optimized, f"{gap:.4f}"
            yield [name, form, coverage.form, covered, len(tensors), *figures]


def _costs() -> Iterator[list[object]]:
    source = models.minilm()
    flags = "--data", models.data("minilm", "test", TIMED_SAMPLES), "--quick"
    base = measure.qanalyze("stats", source, *flags, "--plain", repeats=2)
    yield ["stats --plain", base.seconds, base.cpu_seconds, round(base.peak_mb), 1.0, 1.0, 1.0]
    for form, path in _files("minilm").items():
        cost = measure.qanalyze("compare", source, path, *flags, repeats=2)
        ratios = [
            getattr(cost, k) / getattr(base, k) for k in ("seconds", "cpu_seconds", "peak_mb")
        ]
        yield [f"compare, {form}", cost.seconds, cost.cpu_seconds, round(cost.peak_mb), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*peers.FORMS, "cost"], help="one model, or the costs")
    only = parser.parse_args().only
    if only != "cost":
        header = ["model", "file", "form found", "Conv, Gemm, MatMul", "rows", "output dB"]
        header += ["optimised dB", "largest gap to a direct run, dB"]
        measure.print_table(header, _agreement([only] if only else list(peers.FORMS)))
    if only in (None, "cost"):
        header = ["MiniLM", "seconds", "CPU seconds", "MB", "time ×", "CPU ×", "memory ×"]
        measure.print_table(header, _costs())


if __name__ == "__main__":
    main()
