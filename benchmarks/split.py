"""`split` on ResNet-18 and MiniLM: its cost, its advice, and its halves under plain onnxruntime.

Run as `python -m benchmarks.split`.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort

import qanalyze
from benchmarks import measure, models

SAMPLES = 4
LINK = ("--bandwidth", "10Mbps", "--device-slowdown", 5)
CUTS = {
    "resnet18": ("layer1.0.act1_output", "layer2.1.act2_output", "layer4.0.downsample.1_output"),
    "minilm": (
        "/encoder/layer.0/attention/self/Softmax_output_0",
        "/encoder/layer.2/output/LayerNorm/Add_1_output_0",
        "/encoder/layer.5/intermediate/dense/Add_output_0",
    ),
}


def sweep_rows() -> Iterator[list[object]]:
    """The whole command, with its default cuts and codecs."""
    for name in CUTS:
        data = ("--data", models.data(name, "test", 32), "--samples", SAMPLES)
        cost = measure.qanalyze("split", models.MODELS[name](), *data, *LINK, "--json", "-")
        result = json.loads(cost.stdout)
        best = result["recommended"]
        yield [
            name,
            len(result["cuts"]),
            f"{cost.cpu_seconds:.0f} s",
            f"{cost.peak_mb:.0f} MB",
            f"`{best['name']}`, `{best['codec']}`",
            f"{best['latency_ms']:.0f} ms",
            f"{result['device_only_ms']:.0f} ms",
        ]


def run(paths: list[Path], feeds: list[dict[str, np.ndarray]], optimized: bool) -> np.ndarray:
    """The first output of models that feed each other."""
    options = ort.SessionOptions()
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for path in paths:
        session = ort.InferenceSession(path, options)
        names = [value.name for value in session.get_outputs()]
        feeds = [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
    return np.concatenate([feed[names[0]] for feed in feeds])


def halves_rows() -> Iterator[list[object]]:
    """The written halves against the whole file, on samples that `split` did not see."""
    for name, cuts in CUTS.items():
        path, feeds = models.MODELS[name](), models.feeds(name, "test", 32)
        seen, unseen = feeds[:1], feeds[1 : 1 + SAMPLES]
        wholes = {optimized: run([path], unseen, optimized) for optimized in (False, True)}
        for cut in cuts:
            result = qanalyze.split(path, seen, at=cut, codec="none")
            with tempfile.TemporaryDirectory() as folder:
                result.save(folder)
                halves = [Path(folder, "head.onnx"), Path(folder, "tail.onnx")]
                errors = [np.abs(run(halves, unseen, on) - y).max() for on, y in wholes.items()]
            yield [name, f"`{cut}`", len(result.halves.tensors), *(f"{e:.2g}" for e in errors)]


def main() -> None:
    print(f"`split` on {SAMPLES} samples, with {' '.join(map(str, LINK))}.\n")
    header = ["model", "cuts", "CPU time", "peak", "recommended", "its latency", "device alone"]
    measure.print_table(header, sweep_rows())
    print("The largest difference between the written halves and the whole model.\n")
    header = ["model", "cut", "tensors crossing", "optimisations off", "on"]
    measure.print_table(header, halves_rows())


if __name__ == "__main__":
    main()
