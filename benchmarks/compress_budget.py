"""`compress-weights --max-size` on MiniLM and ResNet-18, beside other tools' files.

Calibrated on 64 samples. MiniLM is scored on 64 others, half of them another kind of text, and
ResNet-18 on crops of other photographs. Run as `python -m benchmarks.compress_budget`; add
`--debugger` to time onnxruntime's debugger too, which takes 12 GB.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import measure, models, peers
from benchmarks.compress import compress, load_ratio, output_qsnr

RUNS = (("11.5MB", "onnx"), ("14.4MB", "onnx"), ("11.5MB", "qnz"))
PEERS = {
    "onnxruntime dynamic int8": "dynamic",
    "onnxruntime static int8": "qdq",
    "onnxruntime int4 (MatMul only)": "4bit",
    "NNCF static int8": "nncf_int8",
    "NNCF weights int8": "nncf_weights_int8",
    "NNCF weights int4": "nncf_weights_int4",
}
CURVE_MB = (8, 10, 11.5, 13, 14.4, 16, 18.3, 20, 23)


def megabytes(path: Path) -> float:
    return path.stat().st_size / 1e6


def minilm_rows(work: Path, curves: dict[str, list[dict]]) -> Iterator[list[object]]:
    data = models.data("minilm", "calib", 64)
    for size, suffix in RUNS:
        out = runnable = work / f"{size}.{suffix}"
        result, cost = compress(models.minilm(), out, "--data", data, "--max-size", size)
        curves.setdefault(suffix, result["curve"])
        if suffix == "qnz":
            runnable = work / "restored.onnx"
            measure.qanalyze("decompress", out, "-o", runnable)
        yield [
            f"`--max-size {size}`, .{suffix}",
            megabytes(out),
            output_qsnr("minilm", runnable, "test", "prose"),
            result["output_qsnr"],
            round(cost.seconds),
            round(cost.peak_mb),
            f"{load_ratio(out):.1f}×" if suffix == "onnx" else "",
        ]


def peer_rows() -> Iterator[list[object]]:
    files = {"the published int8": models.minilm_int8()}
    files |= {label: peers.quantized("minilm", form) for label, form in PEERS.items()}
    for label, path in files.items():
        yield [label, megabytes(path), output_qsnr("minilm", path, "test", "prose")]


def curve_rows(curves: dict[str, list[dict]]) -> Iterator[list[object]]:
    for suffix, points in curves.items():
        sizes, figures = ([point[key] for point in points] for key in ("bytes", "qsnr"))
        yield [f".{suffix}", *(f"{np.interp(mb * 1e6, sizes, figures):.1f}" for mb in CURVE_MB)]


def resnet_rows(work: Path) -> Iterator[list[object]]:
    even, spent = work / "even.onnx", work / "spent.onnx"
    size = compress(models.resnet18(), even, "--bits", 4)[0]["bytes_after"]
    yield ["`--bits 4`", megabytes(even), output_qsnr("resnet18", even, "test"), ""]
    data = models.data("resnet18", "calib", 64)
    reported = compress(models.resnet18(), spent, "--data", data, "--max-size", size)[0]
    scored = output_qsnr("resnet18", spent, "test")
    yield [f"`--max-size {size}`", megabytes(spent), scored, reported["output_qsnr"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--debugger", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        curves: dict[str, list[dict]] = {}
        header = ["MiniLM", "MB", "output dB", "reported dB", "seconds", "peak MB", "load time"]
        measure.print_table(header, minilm_rows(Path(folder), curves))
        measure.print_table(["MiniLM", "MB", "output dB"], peer_rows())
        measure.print_table(["estimated dB at MB", *map(str, CURVE_MB)], curve_rows(curves))
        measure.print_table(["ResNet-18", *header[1:4]], resnet_rows(Path(folder)))
    if arguments.debugger:
        print(f"Three runs of onnxruntime's debugger: {3 * peers.debugger().seconds:.0f} s.")


if __name__ == "__main__":
    main()
