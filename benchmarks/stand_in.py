"""Without data: what a model calibrated on stand-ins keeps, and which nodes `stats` names."""

import argparse
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

import qanalyze
from benchmarks import inputs, measure, scores, suite

CLASSIFIERS = ("mobilenet", "resnet18", "efficientnet", "mobilenet_v2")
_SIGNED = {"mean": 0.5, "std": 0.5}
_IMAGENET = {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
PREPROCESSING = {
    **{name: {} for name in (*CLASSIFIERS, "mobilenet_small", "yolov8_face")},
    "fastestdet": {"bgr": True},
    "dinov2": _IMAGENET,
    "ultraface": _SIGNED,
    "classifier": _SIGNED | {"shape": "x:1x3x48x192"},
    "text_recogniser": _SIGNED,
    "text_detector": _SIGNED | {"bgr": True},
}
"""What the publisher's folder would say. These exports lie in the cache without one."""
TOKENIZERS = {
    "minilm": inputs.MINILM_REPOSITORY,
    "sentiment": inputs.MINILM_REPOSITORY,  # BERT's uncased vocabulary
    "reranker": inputs.MINILM_REPOSITORY,
    "distilgpt2": "distilbert/distilgpt2",
}
NAMED = 5


def _named(result) -> set[str]:
    """The first rows of the table that `stats` prints."""
    rows = [row for row in result.nodes if row.local_qsnr is not None]
    return {row.name for row in sorted(rows, key=lambda row: row.local_qsnr)[:NAMED]}


def _quality(name: str, result, path: Path) -> str:
    result.save(path, force=True)
    decibels = f"{suite.unseen_qsnr(name, path):.1f} dB"
    if name in (*CLASSIFIERS, "minilm"):
        decibels += f", {suite.speedups(name, [path], seconds=1)[0]:.1f}×"
    if name not in CLASSIFIERS:
        return decibels
    expected, found = suite.outputs(name, suite.model(name)), suite.outputs(name, path)
    return f"{scores.answers_kept(expected, found):.1%} kept, {decibels}"


def row(name: str, path: Path) -> list[object]:
    options = PREPROCESSING.get(name)
    if options is None:
        options = {"tokenizer": hf_hub_download(TOKENIZERS[name], "tokenizer.json")}
    without = qanalyze.stats(suite.model(name), stand_in=True, quick=True, **options)
    real = qanalyze.stats(suite.model(name), suite.data(name, "calib"), quick=True)
    shared = len(_named(without) & _named(real))
    return [name, _quality(name, real, path), _quality(name, without, path), f"{shared} of {NAMED}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*PREPROCESSING, *TOKENIZERS])
    with tempfile.TemporaryDirectory() as work:
        header = ["model", "calibrated on real data", "on stand-ins", "nodes named by both"]
        rows = (row(name, Path(work, "model.onnx")) for name in parser.parse_args().names)
        measure.print_table(header, rows)


if __name__ == "__main__":
    main()
