"""Samples of public data sets with their labels, from the folder $QANALYZE_BENCHMARK_DATA.

docs/benchmarks.md says where to get each set. A split is "calib" or "test", and the two share no
image, sentence or recording.
"""

import csv
import re
from pathlib import Path

import numpy as np

from benchmarks.cache import supplied

CALIBRATION_SAMPLES = 64
SPEECH_RATE = 16_000
_TRANSCRIBED_CLIPS = 8


def imagenet(split: str) -> list[tuple[Path, int]]:
    """Images with their classes, in a seeded order."""
    table = _path("imagenet/labels.csv")
    images = [(table.parent / "images" / file, int(label)) for file, label in _rows(table)[1:]]
    return _part(images, split)


def coco() -> list[tuple[Path, np.ndarray]]:
    """Images with a row for each object: x1, y1, x2, y2 as shares of the image, and the class."""
    found = []
    for image in sorted(_path("coco/images").glob("*.jpg")):
        file = _path("coco/labels") / f"{image.stem}.txt"
        words = file.read_text().split() if file.exists() else []  # YOLO's mark of no objects
        classes, centres, sizes = np.split(np.array(words, float).reshape(-1, 5), [1, 3], axis=1)
        found.append((image, np.hstack([centres - sizes / 2, centres + sizes / 2, classes])))
    return found


def sst2(split: str) -> list[tuple[str, int]]:
    """Sentences from film reviews with their sentiment, which is 1 if positive."""
    file = _path(f"text/sst2_{'train' if split == 'calib' else 'dev'}.tsv")
    return _part([(text, int(label)) for text, label in _rows(file, "\t")], split)


def stsb(split: str) -> list[tuple[str, str, float]]:
    """Pairs of sentences with their similarity from 0 to 5, in a seeded order."""
    pairs = [(a, b, float(score)) for a, b, score in _rows(_path("text/stsb_dev.csv"))]
    calibration = _part(pairs, "calib")
    if split == "calib":
        return calibration
    seen = {sentence for pair in calibration for sentence in pair[:2]}
    return [pair for pair in _part(pairs, "test") if seen.isdisjoint(pair[:2])]


def wikitext(split: str) -> list[str]:
    """Paragraphs of 40 words or more, without WikiText's marks and its spaces at punctuation."""
    text = _path("text/wikitext_valid.txt").read_text("utf-8").replace(" <unk>", "")
    text = re.sub(r" ([,.;:)]|'s)", r"\1", re.sub(r" @(.)@ ", r"\1", text)).replace("( ", "(")
    return _part([line.strip() for line in text.splitlines() if len(line.split()) >= 40], split)


def speech(split: str) -> list[np.ndarray]:
    """Recordings at 16 kHz in [-1, 1]. Those of "test" are the ones that `transcripts` has."""
    import soundfile
    from scipy.signal import resample_poly

    files = sorted(_path("speech").glob("LJ*"))
    chosen = files[:_TRANSCRIBED_CLIPS] if split == "test" else files[_TRANSCRIBED_CLIPS:]
    clips = map(soundfile.read, chosen)
    return [resample_poly(wave, SPEECH_RATE, rate).astype(np.float32) for wave, rate in clips]


def transcripts() -> list[str]:
    """What is said in the recordings of "test", with numbers in digits."""
    lines = _path("speech/metadata.csv").read_text("utf-8").splitlines()
    return [line.split("|")[1] for line in lines[:_TRANSCRIBED_CLIPS]]


def _path(name: str) -> Path:
    return supplied("QANALYZE_BENCHMARK_DATA", name)


def _rows(file: Path, delimiter: str = ",") -> list[list[str]]:
    return list(csv.reader(file.read_text("utf-8").splitlines(), delimiter=delimiter))


def _part(items: list, split: str) -> list:
    shuffled = [items[at] for at in np.random.default_rng(0).permutation(len(items))]
    return {"calib": shuffled[:CALIBRATION_SAMPLES], "test": shuffled[CALIBRATION_SAMPLES:]}[split]
