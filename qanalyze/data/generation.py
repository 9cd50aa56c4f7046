"""Generating tokens with a decoder, one step at a time, as Optimum's exports expect to be run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qanalyze.data.decoder import filled, role_of
from qanalyze.data.inputs import Input, required
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array

Choose = Callable[[Array, Array], Array]
"""Takes the last scores, [batch, vocabulary], and the tokens so far. Gives each row's next one."""


@dataclass(frozen=True)
class Decoder:
    """A graph that scores the next token."""

    inputs: Sequence[Input]
    tokens: str
    logits: str
    """The names of its two ends."""
    caches: Mapping[str, str]
    """For each input that carries a state from step to step, the output that feeds it."""
    run: Callable[[Feed], Mapping[str, Any]]

    def feed(self, tokens: Array, done: int, given: Feed) -> Feed:
        """For the tokens from `done` on. The earlier ones are in the caches, which are `given`."""
        feed, real = {}, np.ones_like(tokens)
        for spec in required(self.inputs):
            role = role_of(spec)
            if spec.name == self.tokens:
                feed[spec.name] = tokens[:, done:].astype(spec.dtype)
            elif spec.name in given:
                feed[spec.name] = given[spec.name]
            elif role == "the branch flag":
                feed[spec.name] = np.full_like(filled(spec, real), done > 0)
            elif role in ("the positions", "the token types"):
                feed[spec.name] = np.ascontiguousarray(filled(spec, real)[..., done:])
            else:
                feed[spec.name] = filled(spec, real)
        return feed


def generate(decoder: Decoder, prompt: Array, choose: Choose) -> Iterator[Array]:
    """Yield the tokens, [batch, length], each time that they have grown by one."""
    tokens, done, given = prompt, 0, Feed()
    while True:
        outputs = decoder.run(decoder.feed(tokens, done, given))
        given |= {name: outputs[output] for name, output in decoder.caches.items()}
        done = tokens.shape[1] if decoder.caches else 0
        chosen = choose(np.asarray(outputs[decoder.logits])[:, -1], tokens)
        tokens = np.column_stack([tokens, chosen])
        yield tokens
