"""`tune` on three real models, checked on unseen data in plain onnxruntime."""

import sys
import tempfile
from pathlib import Path

import qanalyze
from benchmarks import measure, suite

JOBS = {"minilm": (25, None), "whisper": (20, 90), "mobilenet": (20, 120)}
"""The target in dB, and the time limit."""


def _row(name: str, folder: Path) -> list[object]:
    out, saved = folder / f"{name}.onnx", folder / "result.json"
    target, limit = JOBS[name]
    words = ["tune", suite.model(name), "--data", suite.data(name, "calib"), "-o", out]
    words += ["--min-output-qsnr", target, "--json", saved]
    if limit:
        words += ["--time-limit", limit]
    cost = measure.qanalyze(*words)
    held_out = qanalyze.load_result(saved).output_qsnr
    figures = held_out, suite.unseen_qsnr(name, out), out.stat().st_size / 1e6
    cells = [f"{figure:.1f}" for figure in figures]
    speed = f"{suite.speedups(name, [out])[0]:.2f}×"
    return [name, target, *cells, speed, round(cost.seconds), round(cost.peak_mb)]


def main() -> None:
    header = ["model", "target dB", "held out", "unseen", "MB", "speed", "seconds", "peak MB"]
    with tempfile.TemporaryDirectory() as folder:
        measure.print_table(header, (_row(name, Path(folder)) for name in sys.argv[1:] or JOBS))


if __name__ == "__main__":
    main()
