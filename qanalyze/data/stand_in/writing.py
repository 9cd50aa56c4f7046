"""A language model's own writing: it continues a few opening words, by sampling."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from qanalyze.data.generation import TokenDecoder, generate
from qanalyze.metrics.figures import Array
from qanalyze.progress import track

_LIKELIEST = 50
"""Each token is drawn from this many of the likeliest, as a small model's tail is nonsense."""


def own_writing(
    decoder: TokenDecoder, openings: Sequence[Sequence[int]], length: int, seed: int
) -> Array:
    """Continue each opening by top-k sampling, and return the tokens as [openings, length]."""
    generator = np.random.default_rng(seed)

    def draw(scores: Array, tokens: Array) -> Array:
        scores = np.nan_to_num(scores.astype(np.float32), nan=-np.inf)
        count = min(_LIKELIEST, scores.shape[1])
        likeliest = np.sort(np.argpartition(scores, -count)[:, -count:])
        # The largest of the scores plus Gumbel noise is a draw from their softmax.
        noisy = np.take_along_axis(scores, likeliest, 1) + generator.gumbel(size=likeliest.shape)
        return np.asarray(likeliest[np.arange(len(scores)), noisy.argmax(1)])

    shortest = min(*map(len, openings), length - 1)
    prompts = np.array([opening[:shortest] for opening in openings])
    written, steps = [], length - shortest
    for batch in [prompts] if decoder.takes_batches else prompts[:, None]:
        growing = islice(generate([decoder], batch, draw), steps)
        *_, whole = track(growing, "Writing stand-in text", steps)
        written.append(whole)
    return np.concatenate(written)
