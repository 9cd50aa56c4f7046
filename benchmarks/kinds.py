"""`stats` and `compress-weights` on many kinds of model, checked against plain onnxruntime."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import qanalyze
from benchmarks import exports, measure, models, oracle
from qanalyze.context.model import ModelContext

SAMPLES = 4


def sources(name: str) -> tuple[Path, list[dict[str, np.ndarray]]]:
    if name in models.MODELS:
        return models.MODELS[name](), list(models.feeds(name, "test", 32))[:SAMPLES]
    model, folder = exports.exported(name)
    return model, [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]


def rows(names: list[str]) -> Iterator[list[object]]:
    for name in names:
        model, feeds = sources(name)
        top = {value for node in onnx.load(model).graph.node for value in node.output}
        with tempfile.TemporaryDirectory() as work:
            written = Path(work) / "model.onnx"
            result = qanalyze.stats(model, feeds, mask="none", plain=True, quick=True)
            result.save(written, force=True)
            outputs = {row.name: row.qsnr for row in result.outputs if row.qsnr is not None}
            nodes = {
                r.tensor: r.qsnr for r in result.nodes if r.tensor in top and r.qsnr is not None
            }
            gaps = [
                oracle.gap(said, oracle.qsnr(model, written, feeds, list(said)))
                for said in (outputs, nodes)
            ]
            packed = qanalyze.compress_weights(model, feeds, mask="none")
            packed.save(written)
            said = {row.name: row.qsnr for row in packed.outputs if row.qsnr is not None}
            if packed.search_samples:  # the guard chose on half of them, and judged on the rest
                context = ModelContext(model, feeds)
                held_out = context.holdout.split(context.data, len(feeds) // 2).held_out
                feeds = [batch.feed for batch in held_out]
            gaps.append(oracle.gap(said, oracle.qsnr(model, written, feeds, list(said))))
        sizes = [
            size / 1e6 for size in (result.bytes_before, result.bytes_after, packed.bytes_after)
        ]
        yield [
            name,
            len(result.nodes),
            sizes[0],
            sizes[1],
            result.output_qsnr,
            sizes[2],
            min(said.values()),
            f"{max(gaps):.4f}",
        ]


if __name__ == "__main__":
    measure.print_table(
        ["model", "rows", "MB", "int8 MB", "int8 dB", "codebook MB", "codebook dB", "off by dB"],
        rows(sys.argv[1:] or [*models.MODELS, *exports.EXPORTS]),
    )
