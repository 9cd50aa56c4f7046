"""Compression budgets of under two bits a weight on ResNet-18, and of three on MiniLM."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import inputs, measure, models, scores, suite
from benchmarks.compress import compress, output_qsnr
from benchmarks.datasets import CALIBRATION_SAMPLES

BUDGETS = {"1.5MB": "qnz", "2.3MB": "onnx"}
SETS = 3


def resnet(work: Path) -> Iterator[list[object]]:
    """The second and the third set are the first unseen images, so those do not count."""
    borrowed = (SETS - 1) * CALIBRATION_SAMPLES
    parts = (np.load(suite.data("resnet18", split))["input"] for split in ("calib", "unseen"))
    images = np.concatenate(list(parts))
    unseen = inputs.feeds(suite.data("resnet18", "unseen"))[borrowed:]

    def answers(path: Path) -> scores.Outputs:
        return [{"logits": y} for y in map(suite.in_onnxruntime(path), unseen)]

    expected, data, plain = answers(models.resnet18()), work / "set.npy", work / "plain.onnx"
    for size, suffix in BUDGETS.items():
        cells = []
        for start in range(0, SETS * CALIBRATION_SAMPLES, CALIBRATION_SAMPLES):
            np.save(data, images[start : start + CALIBRATION_SAMPLES])
            small = work / f"{start}.{suffix}"
            flags = "--data", data, "--max-size", size, "-o", small
            # A model that keeps under 80% of the answers is written, but with the exit status 1.
            cost = measure.qanalyze("compress-weights", models.resnet18(), *flags, accepted=(0, 1))
            measure.qanalyze("decompress", small, "-o", plain)
            kept = scores.answers_kept(expected, answers(plain))
            cells.append(f"{kept:.1%}, {cost.cpu_seconds:.0f} s")
        yield [f"`--max-size {size}`, .{suffix}", *cells]


def minilm(work: Path) -> Iterator[list[object]]:
    data, small = models.data("minilm", "calib", 64), work / "minilm.onnx"
    compress(models.minilm(), small, "--data", data, "--max-size", "9MB")
    for label, path in (
        ("`--max-size 9MB`, .onnx", small),
        ("the published int8", models.minilm_int8()),
    ):
        yield [label, path.stat().st_size / 1e6, output_qsnr("minilm", path, "test", "prose")]


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        header = ["ResNet-18: answers kept", *(f"set {at + 1}" for at in range(SETS))]
        measure.print_table(header, resnet(Path(work)))
        measure.print_table(["MiniLM", "MB", "output dB"], minilm(Path(work)))


if __name__ == "__main__":
    main()
