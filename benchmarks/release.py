"""Default `quantize` beside that of an earlier release, in CPU time and in dB on unseen data."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import measure, suite
from benchmarks.cache import ROOT, cached

RELEASE = "c02c003"
NAMES = ("minilm", "resnet18", "mobilenet", "dinov2", "whisper")
LARGEST_RATIO, LARGEST_LOSS_DB = 0.5, 0.3
"""The goal for each model."""


def source() -> Path:
    """A folder that holds the release's package."""

    def extract(folder: Path) -> None:
        folder.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE, "qanalyze"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)

    return cached(f"release_{RELEASE}", extract)


def quantize(root: Path, name: str, out: Path) -> float:
    """Run the package in `root` from the command line, and return its CPU seconds."""
    words = "quantize", suite.model(name), "--data", suite.data(name, "calib"), "-o", out
    command = sys.executable, "-m", "qanalyze", *words

    def run() -> measure.Cost:
        return measure.run(*command, env={"PYTHONPATH": str(root)}, cwd=root)

    return measure.warmed(run, root).cpu_seconds


def row(name: str, out: Path) -> list[object]:
    seconds, decibels = [], []
    for root in (source(), ROOT):
        seconds.append(quantize(root, name, out))
        decibels.append(suite.unseen_qsnr(name, out, split="unseen"))
    ratio, change = seconds[1] / seconds[0], decibels[1] - decibels[0]
    met = "yes" if ratio <= LARGEST_RATIO and change >= -LARGEST_LOSS_DB else "**no**"
    return [name, *(f"{x:.1f}" for x in seconds), ratio, *decibels, f"{change:+.2f}", met]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks release", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=suite.WORKLOADS, default=NAMES)
    names = parser.parse_args().models
    with tempfile.TemporaryDirectory() as work:
        out = Path(work, "out.onnx")
        for root in (source(), ROOT):
            quantize(root, "classifier", out)  # fills the caches of numba and of Python's bytecode
        header = ["model", f"{RELEASE}, CPU s", "now, CPU s", "ratio", f"{RELEASE}, dB", "now, dB"]
        measure.print_table([*header, "change", "goal met"], (row(name, out) for name in names))


if __name__ == "__main__":
    main()
