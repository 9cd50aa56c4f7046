"""Real models for quantizers to compete on, each with its task and its data.

`python -m benchmarks.suite` fills the cache. Exporting needs torch, transformers and timm in the
interpreter that `benchmarks.cache.peer_python` names.
"""

import argparse
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks import datasets, decode, exports, inputs, measure, models
from benchmarks.cache import cached, peer_python
from benchmarks.inputs import Arrays

TEST_SAMPLES = 32
Runner = Callable[[Arrays], np.ndarray]
Runtime = Callable[[Path], Runner]


@dataclass(frozen=True)
class Workload:
    """A float model, what it is for, and its data."""

    model: Callable[[], Path]
    task: str
    """As `--task` names it."""
    inputs: Callable[[str, int], Arrays]
    """From a split and a number of samples."""
    unseen: int
    """The number of samples that the task's figure is measured on."""
    transformer: bool = False
    """The peers advise other settings for transformers."""
    decode: Callable[[Arrays], np.ndarray] | None = None
    calibration: int = datasets.CALIBRATION_SAMPLES


def _exported(name: str) -> Callable[[], Path]:
    return lambda: exports.exported(name)[0]


def _spectrograms(split: str, samples: int) -> Arrays:
    with tempfile.TemporaryDirectory() as work:
        path = Path(work) / "waves.npz"
        np.savez(path, *datasets.speech(split)[:samples])
        measure.run(peer_python(), "-m", "benchmarks.suite", path)
        return dict(np.load(path))


_pixel_values = partial(inputs.photographs, name="pixel_values")
WORKLOADS = {
    "minilm": Workload(models.minilm, "embedding", inputs.sentences, 800, transformer=True),
    "resnet18": Workload(models.resnet18, "classification", inputs.photographs, 436),
    "mobilenet": Workload(_exported("mobilenet"), "classification", _pixel_values, 436),
    **{
        name: Workload(_exported(name), "classification", _pixel_values, 436)
        for name in ("efficientnet", "mobilenet_v2", "mobilenet_small")
    },
    "fastestdet": Workload(
        models.fastestdet, "detection", inputs.scenes, 128, decode=decode.fastestdet
    ),
    "dinov2": Workload(_exported("dinov2"), "embedding", _pixel_values, 128, transformer=True),
    "whisper": Workload(
        _exported("whisper"), "signal", _spectrograms, 8, transformer=True, calibration=12
    ),
    "classifier": Workload(models.classifier, "classification", inputs.text_lines, 32),
    "sentiment": Workload(
        _exported("sentiment"), "classification", inputs.reviews, 256, transformer=True
    ),
    "ultraface": Workload(
        models.ultraface,
        "detection",
        partial(inputs.portraits, name="input", size=(320, 240), centred=True),
        188,
        calibration=32,
    ),
    "yolov8_face": Workload(
        models.yolov8_face,
        "detection",
        partial(inputs.portraits, name="images", size=(640, 640), centred=False),
        128,
        decode=decode.yolov8_face,
        calibration=16,
    ),
    "reranker": Workload(
        _exported("reranker"), "ranking", inputs.sentence_pairs, 400, transformer=True
    ),
    "distilgpt2": Workload(
        _exported("distilgpt2_uncached"), "language", inputs.openings, 200, transformer=True
    ),
    "text_recogniser": Workload(
        models.text_recogniser, "transcription", inputs.printed_phrases, 200
    ),
    "text_detector": Workload(
        models.text_detector, "segmentation", inputs.captioned_photographs, 200
    ),
    "gtcrn": Workload(
        models.gtcrn, "signal", lambda *part: inputs.noisy_speech(models.gtcrn(), *part), 320
    ),
}


def model(name: str) -> Path:
    """The float model."""
    return WORKLOADS[name].model()


def data(name: str, split: str) -> Path:
    """A stacked .npz of real inputs.

    `split` is "calib", or "unseen", which shares no source material with it, or "test", which is
    the first TEST_SAMPLES of "unseen".
    """
    workload = WORKLOADS[name]
    source, samples = {
        "calib": ("calib", workload.calibration),
        "test": ("test", min(workload.unseen, TEST_SAMPLES)),
        "unseen": ("test", workload.unseen),
    }[split]

    def make(path: Path) -> None:
        arrays = workload.inputs(source, samples)
        if (found := len(next(iter(arrays.values())))) < samples:
            raise SystemExit(
                f"{name} needs {samples} samples for {split!r}, and the data sets give {found}. "
                "docs/benchmarks.md says what they hold."
            )
        np.savez(path, **arrays)

    return cached(f"{name}_{split}.npz", make)


def feeds(name: str, split: str) -> list[Arrays]:
    """The samples of `data`, one at a time."""
    return inputs.feeds(data(name, split))


def session(path: Path | bytes) -> ort.InferenceSession:
    """Plain onnxruntime with its default options, on one thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options)


def in_onnxruntime(path: Path | bytes) -> Runner:
    """A function from a feed to the first output."""
    running = session(path)
    return lambda feed: running.run(None, feed)[0]


def outputs(name: str, path: Path) -> list[Arrays]:
    """A model's outputs by name, for each unseen sample."""
    running = session(path)
    names = [output.name for output in running.get_outputs()]
    results = (running.run(None, feed) for feed in feeds(name, "unseen"))
    return [dict(zip(names, result, strict=True)) for result in results]


def qsnr(
    samples: list[Arrays], expected: Iterable[np.ndarray], found: Iterable[np.ndarray]
) -> float:
    """Of one output over the samples, without padding."""
    signal = noise = 0.0
    for feed, x, y in zip(samples, expected, found, strict=True):
        has_tokens = "attention_mask" in feed and x.ndim == 3  # else it has one row for a text
        kept = feed["attention_mask"] != 0 if has_tokens else ...
        signal += np.sum(x[kept].astype(np.float64) ** 2)
        noise += np.sum((x[kept].astype(np.float64) - y[kept]) ** 2)
    return float(10 * np.log10(signal / noise))


def unseen_qsnr(
    name: str, other: Path | bytes, runtime: Runtime = in_onnxruntime, split: str = "test"
) -> float:
    """The QSNR of the first output on the split "test" or "unseen", without padding."""
    samples = feeds(name, split)
    return qsnr(samples, map(in_onnxruntime(model(name)), samples), map(runtime(other), samples))


def speedups(
    name: str, others: list[Path], seconds: float = 4.0, runtime: Runtime = in_onnxruntime
) -> list[float]:
    """The float model's time over each other's: the least of many interleaved runs of one feed."""
    runners, feed = list(map(runtime, (model(name), *others))), feeds(name, "test")[0]
    least, end, rounds = np.full(len(runners), np.inf), time.perf_counter() + seconds, 0
    while rounds < 10 or time.perf_counter() < end:
        for at, run in enumerate(runners):
            run(feed)  # brings its weights back into the cache
            start = time.perf_counter()
            run(feed)
            least[at] = min(least[at], time.perf_counter() - start)
        rounds += 1
    return (least[0] / least[1:]).tolist()


def median_seconds(path: Path, feed: Arrays) -> float:
    """Of a plain timing loop."""
    running = session(path)
    return float(np.median(timeit.repeat(lambda: running.run(None, feed), number=1, repeat=30)[5:]))


def float_kernels(path: Path) -> int:
    """The float products and convolutions in the graph that onnxruntime runs by default."""
    options = ort.SessionOptions()
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath, options.log_severity_level = f"{folder}/fused.onnx", 3
        ort.InferenceSession(path, options)
        nodes = onnx.load(f"{folder}/fused.onnx").graph.node
    nodes = [node for node in nodes if not node.name.endswith("_mul_nchwc")]  # a Mul run as a Conv
    return sum(node.op_type.removeprefix("Fused") in ("Conv", "Gemm", "MatMul") for node in nodes)


def _to_spectrograms(path: Path) -> None:
    from transformers import AutoFeatureExtractor

    extract = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    waves = list(np.load(path).values())
    np.savez(path, input_features=np.stack(extract(waves, sampling_rate=16000).input_features))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("waves", nargs="?", type=Path, help="turn these into Whisper's input")
    if waves := parser.parse_args().waves:
        _to_spectrograms(waves)
        return
    for name in WORKLOADS:
        print(model(name), data(name, "calib"), data(name, "unseen"), flush=True)


if __name__ == "__main__":
    main()
