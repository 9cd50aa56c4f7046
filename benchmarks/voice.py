"""A Piper text-to-speech voice, and the phonemes of short phrases for it.

The voice draws random numbers, and the length of its output depends on them. The phonemes come
from `piper-tts`, in the interpreter that `benchmarks.cache.peer_python` names.
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks import datasets, measure
from benchmarks.cache import folder, peer_python
from benchmarks.inputs import Arrays

FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WORDS = 6


def model() -> Path:
    """en_US-ljspeech-medium, with its settings beside it as Piper expects."""
    from huggingface_hub import hf_hub_download

    for file in (FILE, f"{FILE}.json"):
        if not (folder() / "piper" / file).exists():
            hf_hub_download("rhasspy/piper-voices", file, local_dir=folder() / "piper")
    return folder() / "piper" / FILE


def feeds(split: str, samples: int) -> list[Arrays]:
    """The first words of sentences of the STS benchmark, with the voice's own noise settings."""
    phrases = [" ".join(pair[0].split()[:WORDS]) for pair in datasets.stsb(split)[:samples]]
    printed = measure.run(peer_python(), "-m", "benchmarks.voice", model(), *phrases).stdout
    settings = json.loads(Path(f"{model()}.json").read_text("utf-8"))["inference"]
    scales = np.float32([settings[key] for key in ("noise_scale", "length_scale", "noise_w")])
    return [
        {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
        for ids in json.loads(printed)
    ]


def _print_phoneme_ids(path: str, *phrases: str) -> None:
    from piper import PiperVoice

    voice = PiperVoice.load(path)
    print(json.dumps([voice.phonemes_to_ids(voice.phonemize(text)[0]) for text in phrases]))


if __name__ == "__main__":
    _print_phoneme_ids(*sys.argv[1:])
