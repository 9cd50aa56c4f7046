"""A model's weights through NNCodec, the reference software of ISO/IEC 15938-17, without data."""

import os
import sys
from pathlib import Path

import onnx
from onnx import numpy_helper

from benchmarks import measure, models
from benchmarks.cache import cached, peer_python


def minilm(qp: int) -> tuple[Path, int]:
    """MiniLM with its weights coded and decoded, and the bytes of their stream and of the graph."""

    def make(folder: Path) -> None:
        folder.mkdir()
        python = os.environ.get("QANALYZE_NNCODEC_PYTHON", peer_python())
        words = python, "-m", "benchmarks.nnc", models.minilm(), qp, folder
        measure.run(*words, env={"WANDB_MODE": "disabled"})

    folder = cached(f"minilm_nnc_{-qp}", make)
    return folder / "model.onnx", sum((folder / f).stat().st_size for f in ("weights.nnc", "graph"))


def _round_trip(source: str, qp: str, folder: str) -> None:
    from nncodec import nnc

    model, stream = onnx.load(source), f"{folder}/weights.nnc"
    floats = [t for t in model.graph.initializer if t.data_type == t.FLOAT and t.dims]
    names = [f"{n}.{'weight' if len(t.dims) > 1 else 'bias'}" for n, t in enumerate(floats)]
    arrays = {n: numpy_helper.to_array(t).copy() for n, t in zip(names, floats, strict=True)}
    nnc.compress(arrays, stream, qp=int(qp))
    decoded = nnc.decompress(stream)
    for tensor in floats:
        tensor.ClearField("raw_data")
    Path(folder, "graph").write_bytes(model.SerializeToString())
    for name, tensor in zip(names, floats, strict=True):
        tensor.raw_data = decoded[name].astype("<f4").tobytes()
    onnx.save(model, f"{folder}/model.onnx")


if __name__ == "__main__":
    _round_trip(*sys.argv[1:])
