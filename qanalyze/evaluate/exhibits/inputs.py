"""A sample's input, as a picture, as text or as its first numbers."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from qanalyze.context.model import ModelContext
from qanalyze.data.decoder import token_input
from qanalyze.data.inputs import resolve_inputs
from qanalyze.data.tokens import Tokenizer
from qanalyze.errors import QAnalyzeError
from qanalyze.evaluate.exhibits.pictures import picture
from qanalyze.execute.frame import Frame
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array
from qanalyze.results.samples import Exhibit

MOST_VALUES, MOST_TOKENS = 6, 96
PROMPT_TOKENS = 64
"""A language model continues only the end of a longer text."""
_MOST_CHARACTERS = 200


class ShownInputs:
    """Shows the inputs of one model."""

    def __init__(self, context: ModelContext) -> None:
        self._context = context
        self._ids = token_input(resolve_inputs(context.inputs, {}))

    def exhibit(self, frame: Frame, row: int) -> Exhibit:
        """The text of a batch's sample, or else its largest input."""
        if (tokens := self.tokens(frame, row)) is not None:
            more = " …" if len(tokens) > MOST_TOKENS else ""
            return Exhibit(text=self.words(tokens[:MOST_TOKENS].tolist()) + more)
        arrays = [
            values
            for name, values in self._feed(frame, row).items()
            if isinstance(values, np.ndarray) and name not in self._context.states
        ]
        main = max(arrays, key=np.size, default=np.zeros(0))
        if main.ndim == 4 and (png := picture(main[0], is_bgr=self._context.options.bgr)):
            return Exhibit(png=png)
        text = ", ".join(map(spelt, main.ravel()[:MOST_VALUES].tolist()))
        return Exhibit(text=text[:_MOST_CHARACTERS] + (", …" if main.size > MOST_VALUES else ""))

    def prompt(self, tokens: Sequence[int]) -> Exhibit:
        """The end of a text that a language model continues."""
        before = "… " if len(tokens) > PROMPT_TOKENS else ""
        return Exhibit(text=before + self.words(tokens[-PROMPT_TOKENS:]))

    def tokens(self, frame: Frame, row: int) -> Array | None:
        """A sample's tokens without their padding. None if the model reads no text."""
        if self._ids is None:
            return None
        tokens = np.ravel(self._feed(frame, row)[self._ids.name])
        is_padded = frame.real is not None and frame.real.shape == (frame.batch.size, len(tokens))
        return tokens[frame.real[row]] if frame.real is not None and is_padded else tokens

    def words(self, tokens: Sequence[int]) -> str:
        """The text that tokens spell. Without a tokenizer, it is their numbers."""
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self._tokenizer.decode(list(tokens)))

    def _feed(self, frame: Frame, row: int) -> Feed:
        return self._context.data.part(frame.batch, slice(row, row + 1)).feed

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        with suppress(QAnalyzeError):
            return None if (file := self._context.opener.tokenizer) is None else Tokenizer(file)
        return None


def spelt(value: object) -> str:
    """One element of a tensor, in a few characters."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
