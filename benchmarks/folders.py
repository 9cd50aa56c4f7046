"""Four jobs from a published folder and raw files, beside a loop over the publisher's processor."""

import csv
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks import exports, inputs, measure, scores, suite
from benchmarks.cache import peer_python, supplied
from benchmarks.inputs import Arrays
from qanalyze.data.split import evenly_spaced

JOBS = {
    "sst2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text-classification",
        "text/sst2_dev.tsv",
        872,
    ),
    "cross": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "text-classification",
        "text/stsb_dev.csv",
        400,
    ),
    "vit": ("google/vit-base-patch16-224", "image-classification", "imagenet/images", 64),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "automatic-speech-recognition", "speech", 8),
}
"""The source, Optimum's task, the data, and the number of samples."""
SENTENCE = "The quantized folder loads as its source did."
IN_OPTIMUM = """
import json, sys
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer
model, tokenizer = (x.from_pretrained(sys.argv[1]) for x in (ORTModelForFeatureExtraction, AutoTokenizer))
print(json.dumps(model(**tokenizer(sys.argv[2], return_tensors="pt"))[0].mean(1)[0].tolist()))
"""  # noqa: E501
IN_NODE = """
import { env, pipeline } from "@huggingface/transformers";
env.allowRemoteModels = false;
const embed = await pipeline("feature-extraction", process.argv[1], { dtype: "fp32" });
console.log(JSON.stringify((await embed(process.argv[2], { pooling: "mean" })).tolist()[0]));
"""


def _data(name: str) -> Path:
    return supplied("QANALYZE_BENCHMARK_DATA", name)


def processed(name: str, folder: Path) -> Iterator[tuple[Arrays, int | None]]:
    """Each sample that `--samples` draws, as the publisher's processor makes it, and its label."""
    import soundfile
    import transformers
    from PIL import Image
    from scipy.signal import resample_poly

    data, count = _data(JOBS[name][2]), JOBS[name][3]

    def drawn(items: list) -> list:
        return [items[at] for at in evenly_spaced(len(items), count)]

    if name == "vit":
        process = transformers.ViTImageProcessorPil.from_pretrained(folder)
        labels = dict(csv.reader((data.parent / "labels.csv").read_text().splitlines()))
        for file in drawn(sorted(data.iterdir())):
            image = Image.open(file).convert("RGB")
            yield dict(process(image, return_tensors="np")), int(labels[file.name])
    elif name == "wav2vec2":
        extract = transformers.AutoFeatureExtractor.from_pretrained(folder)
        for wave, rate in map(soundfile.read, drawn(sorted(data.glob("*.flac")))):
            wave = resample_poly(wave, 16000, rate)
            yield dict(extract(wave, sampling_rate=16000, return_tensors="np")), None
    else:
        tokenize = transformers.AutoTokenizer.from_pretrained(folder)
        lines = data.read_text("utf-8").splitlines()
        rows = [line.split("\t") for line in lines] if name == "sst2" else list(csv.reader(lines))
        for *texts, label in drawn(rows):
            feed = dict(tokenize(*texts, truncation=True, return_tensors="np"))
            yield feed, int(label) if name == "sst2" else None


def _by_loop(name: str, folder: Path, written: Path) -> str:
    feeds, labels = zip(*processed(name, folder), strict=True)
    sides = []
    for session in (suite.session(x / "model.onnx") for x in (folder, written)):
        names = [x.name for x in session.get_inputs()]
        sides.append([session.run(None, {n: feed[n] for n in names})[0][0] for feed in feeds])
    if name == "cross":
        return f"{suite.qsnr([{}] * len(feeds), *sides):.1f} dB"
    if name == "wav2vec2":
        texts = ([[c for c, _ in groupby(y.argmax(1)) if c] for y in side] for side in sides)
        return f"{scores.error_rate(*texts):.2%} of the characters change"
    before, after = (np.mean(np.argmax(side, 1) == labels) for side in sides)
    return f"top-1 {before:.2%} to {after:.2%}"


def job(name: str, work: Path) -> list[object]:
    source, task, data, count = JOBS[name]
    folder, written = exports.by_optimum(f"{name}_folder", source, task), work / name
    words = ["--data", _data(data), "--samples", count]
    words += ["--labels", _data("imagenet/labels.csv")] if name == "vit" else []
    cost = measure.qanalyze("quantize", folder, *words, "-o", written, "--json", "-")
    result = json.loads(cost.stdout)
    if name == "cross":
        told = f"{result['outputs'][0]['qsnr_optimized']:.1f} dB"
    elif name == "wav2vec2":
        checked = measure.qanalyze("validate", folder, written, *words, "--quick", "--json", "-")
        rate = next(m for m in json.loads(checked.stdout)["metrics"] if m["name"] == "cer")
        told = f"{rate['candidate']:.2%} of the characters change"
    else:
        loss = result["verdict"]["loss"]
        told = f"top-1 {loss['reference']:.2%} to {loss['candidate']:.2%}"
    return [name, count, told, _by_loop(name, folder, written), f"{cost.seconds:.0f} s"]


def loaders(work: Path) -> Iterator[list[object]]:
    """The cosine of a sentence's vector from the written folder with that from the float one."""
    source, folders = f"hf:{inputs.MINILM_REPOSITORY}", (work / "float", work / "int8")
    text = "--data", _data("text/sst2_dev.tsv"), "--samples", 64, "--quick"
    measure.qanalyze("quantize", source, *text, "--scheme", "float", "-o", folders[0])
    measure.qanalyze("quantize", source, *text, "-o", folders[1])
    python = os.environ.get("QANALYZE_OPTIMUM_PYTHON", peer_python())
    programs = {"Optimum's ORTModel": ((python, "-c", IN_OPTIMUM), work)}
    if packages := os.environ.get("QANALYZE_NODE_PACKAGES"):
        programs["transformers.js"] = ("node", "--input-type=module", "-e", IN_NODE), Path(packages)
    for title, (command, place) in programs.items():
        runs = (measure.run(*command, folder, SENTENCE, cwd=place) for folder in folders)
        x, y = (np.array(json.loads(run.stdout.splitlines()[-1])) for run in runs)
        yield [title, f"{x @ y / np.linalg.norm(x) / np.linalg.norm(y):.4f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        header = ["job", "samples", "qanalyze says", "the loop finds", "the command takes"]
        measure.print_table(header, (job(name, Path(work)) for name in sys.argv[1:] or JOBS))
        measure.print_table(["MiniLM loads in", "cosine with float"], loaders(Path(work)))


if __name__ == "__main__":
    main()
