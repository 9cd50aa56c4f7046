"""`tune` on 64 samples of three real models, checked on unseen data in plain onnxruntime."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import qanalyze
from benchmarks import measure, models, peers

SAMPLES, UNSEEN = 64, 32
MINILM_TARGET, ABOVE_INT8 = 25.0, 5.0


def unseen_qsnr(name: str, model: Path | bytes) -> float:
    """With onnxruntime's default options, and without padding."""

    def outputs(source: Path | bytes) -> np.ndarray:
        session, parts = ort.InferenceSession(source), []
        for feed in models.feeds(name, "test", UNSEEN):
            output = session.run(None, feed)[0]
            parts.append(
                output[feed["attention_mask"] != 0] if "attention_mask" in feed else output
            )
        return np.concatenate(parts).astype(np.float64)

    x, y = outputs(models.MODELS[name]()), outputs(model)
    return float(10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2)))


def int8_share(path: Path) -> float:
    """Of the MatMuls that have a weight, by the weight's size, as each sees every token once."""
    graph = onnx.load(path).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    decoders = {n.output[0]: n for n in graph.node if n.op_type == "DequantizeLinear"}
    eight_bit = {onnx.TensorProto.INT8, onnx.TensorProto.UINT8}
    narrow = total = 0
    for node in (node for node in graph.node if node.op_type == "MatMul"):
        sides = [decoders.get(name) for name in node.input]
        if weight := stored.get(sides[1].input[0] if sides[1] else node.input[1]):
            total += np.prod(weight.dims)
            if all(side and stored[side.input[2]].data_type in eight_bit for side in sides):
                narrow += np.prod(weight.dims)
    return narrow / total


def _row(name: str, folder: Path) -> list[object]:
    model, data = models.MODELS[name](), models.data(name, "calib", SAMPLES)
    plain = qanalyze.quantize(model, data)
    target = MINILM_TARGET if name == "minilm" else round(plain.output_qsnr + ABOVE_INT8, 2)
    out, saved = folder / f"{name}.onnx", folder / f"{name}.json"
    cost = measure.qanalyze(
        "tune", model, "--data", data, "--min-output-qsnr", target, "-o", out, "--json", saved
    )
    result = qanalyze.load_result(saved)
    share = sum(row.share for row in result.mix if row.formats == "int8 x int8")
    return [
        name,
        f"{plain.output_qsnr:.1f} / {unseen_qsnr(name, plain.model.SerializeToString()):.1f}",
        f"{target:.1f}",
        f"{result.search.output_qsnr:.1f} / {result.held_out.output_qsnr:.1f}",
        unseen_qsnr(name, out),
        out.stat().st_size / 1e6,
        f"{int8_share(out) if name == 'minilm' else share:.0%}",
        result.cost / result.cost_start,
        f"{cost.seconds:.0f}",
        f"{cost.peak_mb:.0f}",
    ]


def main() -> None:
    names = ["minilm", "resnet18", "classifier"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--no-peer", action="store_true", help="skip the debugger and its 12 GB")
    arguments = parser.parse_args()
    header = ["model", "int8 dB, data / unseen", "target dB", "searched / held out", "unseen dB"]
    header += ["MB", "int8 × int8", "cost over int8", "seconds", "peak MB"]
    with tempfile.TemporaryDirectory() as folder:
        measure.print_table(header, (_row(name, Path(folder)) for name in arguments.models))
    if not arguments.no_peer:
        seconds = peers.debugger(32).seconds
        print(f"Three runs of onnxruntime's debugger on 32 samples of MiniLM: {3 * seconds:.0f} s.")


if __name__ == "__main__":
    main()
