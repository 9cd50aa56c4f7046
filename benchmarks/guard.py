"""`compress-weights --min-qsnr 30` on mobile models and MiniLM, with and without its guard."""

import tempfile
from pathlib import Path

from benchmarks import measure, suite


def _cell(name: str, *flags: object) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "small.onnx"
        cost = measure.qanalyze("compress-weights", suite.model(name), "-o", path, *flags)
        size, qsnr = path.stat().st_size / 1e6, suite.unseen_qsnr(name, path)
    return f"{qsnr:.1f} dB, {size:.2f} MB, {cost.cpu_seconds:.0f} s"


def main() -> None:
    rows = (
        [n, _cell(n, "--no-guard"), _cell(n), _cell(n, "--data", suite.data(n, "calib"))]
        for n in ("mobilenet", "classifier", "minilm")
    )
    measure.print_table(["model", "`--no-guard`", "without data", "with data"], rows)


if __name__ == "__main__":
    main()
