"""`compress-weights --max-size` on MiniLM and ResNet-18, beside other tools' files.

Calibrated on 64 samples. MiniLM is scored on 64 others, half of them another kind of text, and
ResNet-18 on 32 other images. Run as `python -m benchmarks.compress_budget`; add
`--debugger` to time onnxruntime's debugger too, which takes 12 GB.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import measure, models, nnc, peers
from benchmarks.cache import ROOT
from benchmarks.compress import compress, load_ratio, output_qsnr

RUNS = [(size, "onnx") for size in ("9MB", "11.5MB", "14.4MB")]
RUNS += [(size, "qnz") for size in ("7.6MB", "9MB", "11.5MB")]
NNC_QPS = (-24, -28, -32)
PLOT = ROOT / "docs" / "size_and_quality.svg"
PEERS = {
    "onnxruntime dynamic int8": "dynamic",
    "onnxruntime static int8": "qdq",
    "onnxruntime int4 (MatMul only)": "4bit",
    "NNCF static int8": "nncf_int8",
    "NNCF weights int8": "nncf_weights_int8",
    "NNCF weights int4": "nncf_weights_int4",
}


def megabytes(path: Path) -> float:
    return path.stat().st_size / 1e6


def minilm_rows(work: Path) -> Iterator[list[object]]:
    data = models.data("minilm", "calib", 64)
    for size, suffix in RUNS:
        out = runnable = work / f"{size}.{suffix}"
        result, cost = compress(models.minilm(), out, "--data", data, "--max-size", size)
        if suffix == "qnz":
            runnable = work / f"restored_{size}.onnx"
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
    for qp in NNC_QPS:
        path, size = nnc.minilm(qp)
        yield [f"NNCodec, qp {qp}", size / 1e6, output_qsnr("minilm", path, "test", "prose")]


def plot(ours: list[list], others: list[list]) -> None:
    """Size against quality, from the rows of both tables."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "file size, MB", "ylabel": "output QSNR, dB"})
    lines = {"qanalyze, ONNX": ".onnx", "qanalyze, archive": ".qnz", "NNCodec": "NNCodec"}
    for label, mark in lines.items():
        points = [row[1:3] for row in ours + others if mark in row[0]]
        axes.plot(*zip(*points, strict=True), "o-", label=label)
    for label, size, qsnr in others:
        if label.startswith(("NNCF", "the published")):
            axes.plot(size, qsnr, "s", color="0.35")
            axes.annotate(label, (size, qsnr), (-7, -3), textcoords="offset points", ha="right")
    axes.set_title("MiniLM (90 MB in float) on unseen text")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
    print(f"![Output quality against file size]({PLOT.name})\n")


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
        header = ["MiniLM", "MB", "output dB", "reported dB", "seconds", "peak MB", "load time"]
        ours, others = list(minilm_rows(Path(folder))), list(peer_rows())
        plot(ours, others)
        measure.print_table(header, ours)
        measure.print_table(["MiniLM", "MB", "output dB"], others)
        measure.print_table(["ResNet-18", *header[1:4]], resnet_rows(Path(folder)))
    if arguments.debugger:
        print(f"Three runs of onnxruntime's debugger: {3 * peers.debugger().seconds:.0f} s.")


if __name__ == "__main__":
    main()
