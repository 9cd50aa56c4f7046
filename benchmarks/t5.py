"""t5-small's merged decoder, and the feeds that it gets while it translates.

The decoder is one If. Its first step for a sentence takes the branch without a key-value cache,
and every later step takes the other.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks import datasets, exports, inputs
from benchmarks.inputs import Arrays

SOURCE = "google-t5/t5-small"
START_TOKEN, END_TOKEN = 0, 1
KEPT_STEPS = (0, 1, 3, 6)
"""The steps of each translation that become samples."""


def decoder() -> Path:
    """The merged decoder, as Optimum exports it. The encoder is in the same folder."""
    folder = exports.by_optimum("t5", SOURCE, "text2text-generation-with-past")
    return folder / "decoder_model_merged.onnx"


def feeds(split: str, samples: int) -> list[Arrays]:
    """Steps of the float models' greedy translations of the STS benchmark into German."""
    encoding = ort.InferenceSession(decoder().with_name("encoder_model.onnx"))
    decoding = ort.InferenceSession(decoder())
    tokenizer = inputs.tokenizer(SOURCE)
    kept: list[Arrays] = []
    for sentence, _, _ in datasets.stsb(split):
        (encoded,) = tokenizer.encode_batch([f"translate English to German: {sentence}"])
        steps = islice(_translate(encoding, decoding, list(encoded.ids)), max(KEPT_STEPS) + 1)
        kept += [feed for step, feed in enumerate(steps) if step in KEPT_STEPS]
        if len(kept) >= samples:
            break
    return kept[:samples]


def _translate(
    encoding: ort.InferenceSession, decoding: ort.InferenceSession, prompt: list[int]
) -> Iterator[Arrays]:
    """Yield the decoder's feed at each step of a greedy translation."""
    mask = np.ones((1, len(prompt)), np.int64)
    (states,) = encoding.run(None, {"input_ids": np.array([prompt]), "attention_mask": mask})
    feed = {"encoder_attention_mask": mask, "encoder_hidden_states": states}
    for value in decoding.get_inputs():
        if value.name.startswith("past_key_values"):  # the first step reads none of these
            feed[value.name] = np.zeros((1, value.shape[1], 1, value.shape[3]), np.float32)
    caches = [x.name.replace("present", "past_key_values") for x in decoding.get_outputs()[1:]]
    token, first = START_TOKEN, True
    while token != END_TOKEN:
        feed = feed | {"input_ids": np.array([[token]]), "use_cache_branch": np.array([not first])}
        yield feed
        logits, *present = decoding.run(None, feed)
        # Only the first step computes the keys and values of the encoder's states.
        following = zip(caches, present, strict=True)
        feed = feed | {name: x for name, x in following if first or "decoder" in name}
        token, first = int(logits[0, -1].argmax()), False
