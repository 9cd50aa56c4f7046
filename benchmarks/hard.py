"""Mobile classifiers where no layer may stay in float or with 4 bits, and a narrow detector."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import decode, measure, scores, suite

NAMES = ("mobilenet", "efficientnet", "mobilenet_v2", "mobilenet_small")
FLAGS = ("--target full-int8", "--target qnn", "--scheme w4a8", "--scheme pow2-8")
CONFIDENT, SAME_BOX = 0.25, 0.5


def _quantize(name: str, path: Path, flags: str = "") -> measure.Cost:
    words = suite.model(name), "--data", suite.data(name, "calib"), "-o", path, "--force"
    return measure.qanalyze("quantize", *words, *flags.split())


def classifier(name: str, path: Path) -> list[object]:
    expected = suite.outputs(name, suite.model(name))
    cells = [name, f"{scores.TOP_1.of(expected):.1%}"]
    for flags in FLAGS:
        cost, found = _quantize(name, path, flags), suite.outputs(name, path)
        kept, top_1 = scores.answers_kept(expected, found), scores.TOP_1.of(found)
        cells.append(f"{kept:.1%} kept, top-1 {top_1:.1%}, {cost.cpu_seconds:.0f} s")
    return cells


def is_found(box: np.ndarray, others: np.ndarray) -> bool:
    others = others[others[:, 5] == box[5]]
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    both = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1)
    return bool((shared >= SAME_BOX * (both - shared)).any())


def detector(path: Path) -> Iterator[list[object]]:
    name = "fastestdet"
    expected = list(map(decode.fastestdet, suite.outputs(name, suite.model(name))))
    for label, flags in (("the default", ""), ("`--ops default`", "--ops default")):
        _quantize(name, path, flags)
        pairs = zip(expected, map(decode.fastestdet, suite.outputs(name, path)), strict=True)
        kept = [
            is_found(box, found) for boxes, found in pairs for box in boxes if box[4] >= CONFIDENT
        ]
        share = f"{sum(kept)} of {len(kept)} ({np.mean(kept):.1%})"
        yield [label, share, suite.speedups(name, [path])[0], round(path.stat().st_size / 1e3)]


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        path = Path(work, "model.onnx")
        header = ["model", "float top-1", *(f"`{flags}`" for flags in FLAGS)]
        measure.print_table(header, (classifier(name, path) for name in NAMES))
        measure.print_table(["FastestDet", "confident boxes kept", "speed", "kB"], detector(path))


if __name__ == "__main__":
    main()
