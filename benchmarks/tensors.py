"""`validate` against scikit-learn, and what `validate`, `ranges`, `dump` and `diff` cost."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort
from sklearn import metrics

import qanalyze
from benchmarks import measure, models
from benchmarks.cache import ROOT

SAMPLES = ROOT / "sample_models"
FEW, MANY = 3, 30


def against_scikit_learn() -> Iterator[list[object]]:
    """Each sample model under w4a8, scored again from plain onnxruntime's outputs."""
    labels = np.load(SAMPLES / "digits_test_labels.npy")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name in ("digits_mlp", "digits_cnn", "digits_transformer"):
        model, data = SAMPLES / f"{name}.onnx", SAMPLES / f"{name}_test.npz"
        flags = {"scheme": "w4a8", "calib": SAMPLES / f"{name}_calib.npz"}
        result = qanalyze.validate(model, data, labels=labels, **flags)
        written = qanalyze.quantize(model, **flags).model.SerializeToString()
        gaps = []
        for side, source in (("reference", model), ("candidate", written)):
            logits = ort.InferenceSession(source, options).run(None, dict(np.load(data)))[0]
            wanted = {
                "top1": metrics.accuracy_score(labels, logits.argmax(1)),
                "topk": metrics.top_k_accuracy_score(labels, logits, k=5),
                "f1": metrics.f1_score(labels, logits.argmax(1), average="macro"),
            }
            gaps += [abs(getattr(result[key], side) - value) for key, value in wanted.items()]
        top1 = result["top1"]
        yield [name, f"{top1.reference:.2%}", f"{top1.candidate:.2%}", f"{max(gaps):.1g}"]


def costs(folder: Path) -> Iterator[list[object]]:
    """Whole processes on ResNet-18, at a few samples and at ten times as many."""
    run = (models.resnet18(), "--data", models.data("resnet18", "test", 32), "--samples")
    commands = {
        "validate": lambda count: (*run, count),
        "validate --plain": lambda count: (*run, count),
        "ranges": lambda count: (*run, count),
        "dump": lambda count: (*run, count, "-o", folder / f"{count}.npz"),
        "diff": lambda count: [folder / f"{count}.npz"] * 2,
    }
    for name, arguments in commands.items():
        few, many = (measure.qanalyze(*name.split(), *arguments(count)) for count in (FEW, MANY))
        yield [
            f"`{name}`",
            *(f"{cost.cpu_seconds:.1f} s" for cost in (few, many)),
            *(f"{cost.peak_mb:.0f} MB" for cost in (few, many)),
        ]


def main() -> None:
    """Print both tables."""
    header = ["model", "float top-1", "w4a8 top-1", "largest gap to scikit-learn"]
    measure.print_table(header, against_scikit_learn())
    sizes = [f"{what}, {count} samples" for what in ("CPU time", "peak") for count in (FEW, MANY)]
    with tempfile.TemporaryDirectory() as folder:
        measure.print_table(["command", *sizes], costs(Path(folder)))
        size = Path(folder, f"{MANY}.npz").stat().st_size
        print(f"The dump of {MANY} samples is {size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
