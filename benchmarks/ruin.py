"""Which models are refused without data, beside what they keep on real samples."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import qanalyze
from benchmarks import measure, suite
from qanalyze.errors import RefusalError

MODELS = (
    *("mobilenet", "resnet18", "minilm", "fastestdet", "yolov8_face", "ultraface"),
    *("text_detector", "text_recogniser", "gtcrn"),
)
WAYS: dict[str, Callable[[Path], Any]] = {
    "`w8`": partial(qanalyze.quantize, scheme="w8", quick=True),
    "`dynamic`": partial(qanalyze.quantize, scheme="dynamic", quick=True),
    "`w4`": partial(qanalyze.quantize, scheme="w4", quick=True),
    "`compress-weights`": qanalyze.compress_weights,
    "with `--bits 4`": partial(qanalyze.compress_weights, bits=4),
}


def _cell(name: str, make: Callable[[Path], Any]) -> str:
    result, form = make(suite.model(name)), "{:.1f}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "small.onnx"
        try:
            result.save(path)
        except RefusalError:
            result.save(path, force=True)
            form = "**{:.1f}**"
        return form.format(suite.unseen_qsnr(name, path))


def main() -> None:
    rows = ([name, *(_cell(name, make) for make in WAYS.values())] for name in MODELS)
    measure.print_table(["model", *WAYS], rows)


if __name__ == "__main__":
    main()
