"""The default model beside onnxruntime's quantizer and NNCF, and the schemes with fewer bits."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import qanalyze
from benchmarks import measure, peers, suite
from benchmarks.scores import FIGURES

NAMES = ("minilm", "resnet18", "mobilenet", "fastestdet", "dinov2", "whisper")


def _written(name: str, path: Path, *flags: object) -> measure.Cost:
    data = suite.data(name, "calib")
    return measure.qanalyze("quantize", suite.model(name), "--data", data, "-o", path, *flags)


def _cells(name: str, paths: list[Path], seconds: float = 4.0) -> list[str]:
    """The float model's figure, and then each other's figure, dB, speed and size."""
    figure, samples = FIGURES[name], suite.feeds(name, "unseen")
    expected = suite.outputs(name, suite.model(name))
    cells = [f"{figure.name} {figure.text(figure.of(expected))}"]
    first = next(iter(expected[0]))
    for path, speedup in zip(paths, suite.speedups(name, paths, seconds), strict=True):
        found = suite.outputs(name, path)
        qsnr = suite.qsnr(samples, (y[first] for y in expected), (y[first] for y in found))
        size = path.stat().st_size / 1e6
        cells.append(
            f"{figure.text(figure.of(found))}, {qsnr:.1f} dB, {speedup:.2f}×, {size:.1f} MB"
        )
    return cells


def against_peers(name: str, folder: Path) -> list[object]:
    ours, plain = folder / f"{name}.onnx", folder / "plain.onnx"
    seconds = _written(name, ours).seconds, _written(name, plain, "--plain", "--force").seconds
    paths = [ours, *(peers.advised(name, tool) for tool in ("onnxruntime", "nncf")), plain]
    return [name, *_cells(name, paths, 8), "{:.0f} / {:.0f}".format(*seconds)]


def other_schemes(folder: Path) -> Iterator[list[object]]:
    for name, scheme in (("resnet18", "w4a8"), ("minilm", "w8"), ("minilm", "w4")):
        ours, plain, again, recipe = (folder / f for f in ("1.onnx", "2.onnx", "3.onnx", "4.json"))
        _written(name, ours, "--scheme", scheme, "--save-recipe", recipe, "--force")
        _written(name, plain, "--scheme", scheme, "--plain", "--force")
        measure.qanalyze("quantize", suite.model(name), "--recipe", recipe, "-o", again)
        cells = _cells(name, [ours, plain])
        same = "yes" if ours.read_bytes() == again.read_bytes() else "no"
        yield [f"{name}, `{scheme}`", *cells, recipe.stat().st_size / 1e6, same]


def bench(name: str, folder: Path) -> list[object]:
    ours, feed = folder / f"{name}.onnx", suite.feeds(name, "test")[0]
    times = []
    for _ in range(3):  # in turn, as a shared machine's speed drifts
        (row,) = qanalyze.bench(ours, data=suite.data(name, "test")).models
        times.append((row.ms, 1e3 * suite.median_seconds(ours, feed)))
    return [
        name,
        *np.median(times, axis=0).tolist(),
        f"{row.integer_share:.0%}",
        len(row.float_nodes),
        suite.float_kernels(ours),
    ]


def main() -> None:
    names = sys.argv[1:] or NAMES
    makers = "qanalyze", "onnxruntime", "NNCF", "`--plain`"
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        measure.print_table(
            ["model", "float", *makers, "seconds, default / plain"],
            (against_peers(name, folder) for name in names),
        )
        measure.print_table(
            ["model", "float", "qanalyze", "`--plain`", "recipe MB", "same file from it"],
            other_schemes(folder),
        )
        measure.print_table(
            [
                "model",
                "`bench` ms",
                "plain loop ms",
                "integer",
                "float nodes",
                "in the runtime's graph",
            ],
            (bench(name, folder) for name in names),
        )


if __name__ == "__main__":
    main()
