"""Each model's own figure, from its outputs on the unseen samples. Nothing here uses qanalyze."""

import contextlib
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from scipy import ndimage, special, stats

from benchmarks import datasets, decode, exports, inputs, models, suite
from benchmarks.inputs import Arrays

Outputs = list[Arrays]


@dataclass(frozen=True)
class Figure:
    """A measure of how well a model does its task."""

    name: str
    of: Callable[[Outputs], float]
    format: str
    clear_loss: float
    """A change of this size, in this direction, shows that a model is clearly degraded."""

    def text(self, value: float) -> str:
        return format(value, self.format)


def _first(outputs: Outputs) -> np.ndarray:
    return np.concatenate([next(iter(sample.values())) for sample in outputs])


def _accuracy(outputs: Outputs, labelled: list[tuple[object, int]]) -> float:
    labels = [label for _, label in labelled[: len(outputs)]]
    return float(np.mean(_first(outputs).argmax(1) == labels))


def answers_kept(expected: Outputs, found: Outputs) -> float:
    """The share of the samples for which two classifiers give the same top class."""
    return float(np.mean(_first(expected).argmax(1) == _first(found).argmax(1)))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _spearman(similarities: np.ndarray) -> float:
    labels = [score for *_, score in datasets.stsb("test")[: len(similarities)]]
    return float(stats.spearmanr(similarities, labels).statistic)


def _sentence_similarity(outputs: Outputs) -> float:
    """With the cosine of the mean over each sentence's tokens, as sentence-transformers has it."""
    mask = np.load(suite.data("minilm", "unseen"))["attention_mask"]
    vectors = _unit((_first(outputs) * mask[..., None]).sum(1))
    return _spearman((vectors[::2] * vectors[1::2]).sum(1))


def _mean_average_precision(outputs: Outputs) -> float:
    """Over IoU 0.5 to 0.95. An IoU is the same in shares of an image as in its pixels."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def record(image: int, row: np.ndarray) -> dict[str, object]:
        width, height = (row[2:4] - row[:2]).tolist()
        box = {"bbox": [*row[:2].tolist(), width, height], "area": width * height, "iscrowd": 0}
        return box | {"image_id": image, "category_id": int(row[-1])}

    objects = [record(at, row) for at, (_, rows) in enumerate(datasets.coco()) for row in rows]
    boxes = enumerate(map(decode.fastestdet, outputs))
    found = [record(at, row) | {"score": float(row[4])} for at, rows in boxes for row in rows]
    if not found:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "images": [{"id": at} for at in range(len(outputs))],
            "categories": [{"id": at} for at in range(80)],
            "annotations": [each | {"id": at} for at, each in enumerate(objects, 1)],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def _neighbours(outputs: Outputs) -> np.ndarray:
    """Each image's five nearest others, by the cosine of DINOv2's class token."""
    vectors = _unit(_first(outputs)[:, 0])
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, -np.inf)
    return np.argsort(-cosines, axis=1)[:, :5]


@cache
def _float_neighbours() -> np.ndarray:
    return _neighbours(suite.outputs("dinov2", suite.model("dinov2")))


def _neighbours_kept(outputs: Outputs) -> float:
    """The data has one image for each class, so its labels say nothing about neighbours."""
    return float((_neighbours(outputs)[:, :, None] == _float_neighbours()[:, None]).any(2).mean())


def error_rate(expected: Sequence[Sequence[str]], found: Sequence[Sequence[str]]) -> float:
    """Levenshtein's distance, as a share of the expected words or characters."""
    edits = 0
    for wanted, given in zip(expected, found, strict=True):
        row = list(range(len(given) + 1))
        for item in wanted:
            above, row = row, [row[0] + 1]
            for at, other in enumerate(given):
                row.append(min(row[at] + 1, above[at + 1] + 1, above[at] + (item != other)))
        edits += row[-1]
    return edits / sum(map(len, expected))


def _word_error_rate(outputs: Outputs) -> float:
    """Of Whisper's float decoder, which decodes the encoder's output greedily."""
    decoder = suite.in_onnxruntime(exports.exported("whisper_decoder")[0])
    tokenizer = inputs.tokenizer("openai/whisper-tiny")
    marks = "startoftranscript", "en", "transcribe", "notimestamps", "endoftext"
    *prompt, end = (tokenizer.token_to_id(f"<|{mark}|>") for mark in marks)

    def transcript(encoded: np.ndarray) -> str:
        ids = list(prompt)
        while ids[-1] != end and len(ids) < 48:  # the longest recording has 27 words
            scores = decoder({"input_ids": np.array([ids]), "encoded": encoded[None]})
            ids.append(int(scores[0, : end + 1].argmax()))
        return tokenizer.decode([each for each in ids if each < end])

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.lower())

    found = [words(transcript(encoded)) for encoded in _first(outputs)]
    return error_rate(list(map(words, datasets.transcripts())), found)


def _character_error_rate(outputs: Outputs) -> float:
    """After greedy CTC decoding. Class 0 is the blank, and the last class is a space."""
    (listed,) = onnx.load(models.text_recogniser()).metadata_props
    characters = ["", *listed.value.splitlines(), " "]
    found = [
        "".join(characters[each] for each in best[np.diff(best, prepend=0) != 0]).strip()
        for best in _first(outputs).argmax(2)
    ]
    return error_rate(inputs.phrases("test", len(outputs)), found)


def _captions_found(outputs: Outputs) -> float:
    """F1 of the regions over PaddleOCR's threshold. One is right if its centre is in a caption."""
    right, found = [], []
    labelled = inputs.captioned("test", len(outputs))
    for mask, (_, boxes) in zip(_first(outputs)[:, 0] > 0.3, labelled, strict=True):
        regions, _ = ndimage.label(mask)
        areas = np.bincount(regions[mask])
        large = np.flatnonzero(areas >= 40)  # PaddleOCR also drops specks
        centres = [np.argwhere(regions == region).mean(0) for region in large]
        points = np.reshape(centres, (-1, 1, 2))[..., ::-1]
        inside = ((boxes[:, :2] <= points) & (points < boxes[:, 2:])).all(2)
        right.extend(inside.any(1))
        found.extend(inside.any(0))
    return float(stats.hmean([np.mean(right), np.mean(found)])) if right else 0.0


def _perplexity(outputs: Outputs) -> float:
    losses = []
    for sample, feed in zip(outputs, suite.feeds("distilgpt2", "unseen"), strict=True):
        logits, following = sample["logits"][0, :-1], feed["input_ids"][0, 1:]
        losses.append(special.logsumexp(logits, 1) - logits[np.arange(len(logits)), following])
    return float(np.exp(np.mean(losses, dtype=np.float64)))


def _speech_to_noise(outputs: Outputs) -> float:
    clean = inputs.spectra("test", len(outputs))[0][:, -1].astype(np.float64)
    return float(10 * np.log10(np.sum(clean**2) / np.sum((clean - _first(outputs)) ** 2)))


TOP_1 = Figure("top-1", lambda y: _accuracy(y, datasets.imagenet("test")), ".1%", -0.03)
FIGURES = {
    "minilm": Figure("Spearman", _sentence_similarity, ".3f", -0.03),
    "resnet18": TOP_1,
    "mobilenet": TOP_1,
    "fastestdet": Figure("mAP", _mean_average_precision, ".1%", -0.03),
    "dinov2": Figure("neighbours kept", _neighbours_kept, ".1%", -0.2),
    "whisper": Figure("word errors", _word_error_rate, ".1%", 0.05),
    "sentiment": Figure("accuracy", lambda y: _accuracy(y, datasets.sst2("test")), ".1%", -0.03),
    "reranker": Figure("Spearman", lambda y: _spearman(_first(y)[:, 0]), ".3f", -0.03),
    "distilgpt2": Figure("perplexity", _perplexity, ".1f", 30),
    "text_recogniser": Figure("character errors", _character_error_rate, ".1%", 0.03),
    "text_detector": Figure("F1 of captions", _captions_found, ".3f", -0.03),
    "gtcrn": Figure("SNR in dB", _speech_to_noise, ".1f", -1),
}
"""By workload. The face detectors have none, as COCO marks no faces."""
