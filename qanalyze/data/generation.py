"""Generating tokens with a decoder, one step at a time, as Optimum's exports expect to be run."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qanalyze.data.decoder import empty_cache, filled, role_of
from qanalyze.data.inputs import Input, required
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array

_OF_ENCODER = re.compile("encoder|cross")
Choose = Callable[[Array, Array], Array]
"""Takes the last scores as [batch, vocabulary] and the tokens so far, and gives the next tokens."""


@dataclass(frozen=True)
class TokenDecoder:
    """A graph that scores the next token."""

    inputs: Sequence[Input]
    tokens: str
    logits: str
    """The name of the logits output. `tokens` is the name of the token input."""
    caches: Mapping[str, str]
    """For each input that carries a state from step to step, the output that feeds it."""
    run: Callable[[Feed], Mapping[str, Any]]

    @property
    def takes_batches(self) -> bool:
        """Whether it can write several texts at once."""
        spec = next(spec for spec in self.inputs if spec.name == self.tokens)
        return spec.batch_axis == 0 and spec.batch is None

    def feed(self, tokens: Array, done: int, given: Feed) -> Feed:
        """Make the feed for the tokens from index `done` on.

        `given` has the earlier ones' caches.
        """
        feed, real = {}, np.ones_like(tokens)
        for spec in required(self.inputs):
            if spec.name == self.tokens:
                feed[spec.name] = tokens[:, done:].astype(spec.dtype)
            elif spec.name in given:
                feed[spec.name] = given[spec.name].astype(spec.dtype, copy=False)
            elif spec.name in self.caches:
                feed[spec.name] = empty_cache(spec, len(tokens))
            elif (role := role_of(spec)) == "the branch flag":
                feed[spec.name] = np.full_like(filled(spec, real), done > 0)
            elif role in ("the positions", "the token types"):
                feed[spec.name] = np.ascontiguousarray(filled(spec, real)[..., done:])
            else:
                feed[spec.name] = filled(spec, real)
        return feed


def generate(
    decoders: Sequence[TokenDecoder], prompt: Array, choose: Choose, given: Feed | None = None
) -> Iterator[Array]:
    """Yield the tokens, [batch, length], each time that they have grown by one.

    The first of the `decoders` reads the prompt, and the last takes all later steps. `given` has
    the inputs that stay the same, such as an encoder's output.
    """
    decoder, later = decoders[0], decoders[-1]
    tokens, done, given, caches = prompt, 0, dict(given or {}), later.caches
    # The attention to an encoder is cached once. Later steps give only placeholders for it.
    growing = {name: output for name, output in caches.items() if not _OF_ENCODER.search(name)}
    while True:
        outputs = decoder.run(decoder.feed(tokens, done, given))
        given |= {name: outputs[output] for name, output in caches.items()}
        done, decoder, caches = tokens.shape[1] if growing else 0, later, growing
        tokens = np.column_stack(
            [tokens, choose(np.asarray(outputs[decoder.logits])[:, -1], tokens)]
        )
        yield tokens
