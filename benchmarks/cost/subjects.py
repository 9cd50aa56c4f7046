"""The models whose cost is measured, each with a few real samples.

`python -m benchmarks.cost.subjects` fills the cache.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import exports, inputs, models, suite, t5, voice
from benchmarks.cache import ROOT, cached, cached_feeds
from benchmarks.inputs import Arrays

SAMPLES = 16
START_UP = "start-up"
"""The name of a model so small that a command's cost on it is that of starting the command."""


@dataclass(frozen=True)
class Subject:
    """A float model and its data."""

    description: str
    model: Callable[[], Path]
    feeds: Callable[[], list[Arrays]]
    options: Mapping[str, str] = field(default_factory=dict)
    """The keywords that every command needs for this model."""


def _of_suite(name: str, description: str, samples: int = SAMPLES) -> Subject:
    return Subject(
        description, partial(suite.model, name), lambda: suite.feeds(name, "calib")[:samples]
    )


def _float16_model() -> Path:
    return cached("mobilenet_fp16.onnx", partial(exports.to_float16, suite.model("mobilenet")))


def _float16_feeds() -> list[Arrays]:
    feeds = suite.feeds("mobilenet", "calib")[:SAMPLES]
    return [{name: x.astype(np.float16) for name, x in feed.items()} for feed in feeds]


SUBJECTS = {
    START_UP: Subject(
        "the sample CNN for 8×8 digits",
        lambda: ROOT / "sample_models" / "digits_cnn.onnx",
        lambda: inputs.feeds(ROOT / "sample_models" / "digits_cnn_calib.npz")[:SAMPLES],
    ),
    "classifier": _of_suite("classifier", "a small CNN whose weights are Constant nodes"),
    "gtcrn": _of_suite("gtcrn", "speech enhancement with GRUs, on single frames"),
    "fastestdet": _of_suite("fastestdet", "an object detector"),
    "ultraface": _of_suite("ultraface", "a face detector at opset 9"),
    "silero": Subject(
        "Silero VAD, streaming with `--state`, on 4 recordings of up to 4 s",
        models.silero,
        partial(inputs.recordings, "calib", 4),
        {"state": "state=stateN"},
    ),
    "text_detector": _of_suite("text_detector", "segmentation"),
    "text_recogniser": _of_suite("text_recogniser", "a CNN with attention and CTC"),
    "float16": Subject("MobileNetV3, converted to float16", _float16_model, _float16_feeds),
    "mobilenet": _of_suite("mobilenet", "a CNN with depthwise convolutions"),
    "whisper": _of_suite("whisper", "a speech encoder over 1,500 positions, on 8 clips", 8),
    "resnet18": _of_suite("resnet18", "a CNN with BatchNormalization nodes"),
    "piper": Subject(
        "the text-to-speech voice en_US-ljspeech-medium, on phrases of up to 6 words",
        voice.model,
        partial(voice.feeds, "calib", SAMPLES),
    ),
    "minilm": _of_suite("minilm", "a text encoder with padding"),
    "t5": Subject(
        "t5-small's merged decoder, on 4 first steps and 12 later steps of translations",
        t5.decoder,
        partial(t5.feeds, "calib", SAMPLES),
    ),
    "wav2vec2": Subject(
        "wav2vec2-base-960h, on clips of 1 to 2 s that all differ in length",
        lambda: exports.exported("wav2vec2")[0],
        partial(inputs.waveforms, "calib", SAMPLES),
    ),
}
"""By name, from the smallest file to the largest."""


def data(name: str) -> Path:
    """The folder of a model's samples."""
    return cached_feeds(f"cost/{name}", SUBJECTS[name].feeds)


def float_seconds(name: str) -> float:
    """The CPU time of the float model over its data, in an open session on one thread.

    It is the least of three passes, so that the first run's allocations do not count.
    """
    session = suite.session(SUBJECTS[name].model())
    feeds = [dict(np.load(file)) for file in sorted(data(name).glob("*.npz"))]
    run = _run_stream if name == "silero" else lambda session, feed: session.run(None, feed)
    passes = []
    for _ in range(3):
        start = time.thread_time()
        for feed in feeds:
            run(session, feed)
        passes.append(time.thread_time() - start)
    return min(passes)


def _run_stream(session, stream: Arrays) -> None:
    state = np.zeros((2, 1, 128), np.float32)
    for frame in stream["input"]:
        _, state = session.run(None, {"input": frame[None], "state": state, "sr": stream["sr"]})


if __name__ == "__main__":
    for name, subject in SUBJECTS.items():
        print(subject.model(), data(name), f"{float_seconds(name):.3f} s", flush=True)
