"""How an encoder-decoder starts, continues and ends a text, as generation_config.json says.

Decoding is greedy. Settings for beams, sampling and penalties are not followed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qanalyze.errors import FormatError
from qanalyze.folder.configuration import Configuration

_MOST_TOKENS = 224
"""The longest text, which is Whisper's limit. It bounds the time of a model that never stops."""


@dataclass(frozen=True, kw_only=True)
class GenerationRules:
    """The rules for choosing each next token. Positions count from the start token, at 0."""

    start: int
    ends: Sequence[int]
    forced: Mapping[int, Sequence[int]]
    """The tokens that are allowed at some positions, such as one task or any language."""
    suppressed: Sequence[int]
    suppressed_first: Sequence[int]
    """The tokens that may not begin the text."""
    longest: int
    """The greatest length in tokens, including the start token."""

    @classmethod
    def of(cls, configuration: Configuration) -> Self:
        """Read the rules from generation_config.json, or from config.json for older exports."""
        model = configuration.record("config.json")
        decoder = model.get("decoder")
        settings: dict[str, Any] = {}
        for record in (
            decoder if isinstance(decoder, Mapping) else {},
            model,
            configuration.record("generation_config.json"),
        ):
            settings |= {key: value for key, value in record.items() if value is not None}
        start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
        if start is None:
            raise FormatError(
                "no generation_config.json or config.json beside the models gives "
                "decoder_start_token_id. Copy those files from the model's repository."
            )
        try:
            return cls._of_settings(int(start), settings)
        except (TypeError, ValueError, AttributeError) as error:
            raise FormatError(
                f"the settings for generating beside the models are faulty ({error}). Copy "
                "generation_config.json from the model's repository again."
            ) from error

    @classmethod
    def _of_settings(cls, start: int, settings: Mapping[str, Any]) -> Self:
        banned = [words[0] for words in settings.get("bad_words_ids", ()) if len(words) == 1]
        keys = ("max_target_positions", "max_position_embeddings")
        positions = [int(settings[key]) for key in keys if key in settings]
        return cls(
            start=start,
            ends=np.ravel(settings.get("eos_token_id", [])).astype(int).tolist(),
            forced=_forced(settings),
            suppressed=list(map(int, [*settings.get("suppress_tokens", ()), *banned])),
            suppressed_first=list(map(int, settings.get("begin_suppress_tokens", ()))),
            longest=min([_MOST_TOKENS, *positions]),
        )

    @property
    def text_start(self) -> int:
        """The position of the first token that the model is free to choose."""
        return max(self.forced, default=0) + 1

    def choose(self, scores: NDArray[Any], tokens: NDArray[Any]) -> NDArray[Any]:
        """The best token that may follow `tokens`, for each row of `scores`."""
        position = tokens.shape[1]
        if position in self.forced:
            allowed = np.array(self.forced[position])
            if allowed.max() >= scores.shape[1]:
                raise FormatError(
                    f"the settings for generating force the token {allowed.max()}, but the decoder "
                    f"has only {scores.shape[1]:,}. Use the model's own generation_config.json."
                )
            return np.asarray(allowed[scores[:, allowed].argmax(1)])
        banned = [*self.suppressed, *(self.suppressed_first if position == self.text_start else ())]
        if banned:
            scores = scores.copy()
            scores[:, [token for token in banned if token < scores.shape[1]]] = -np.inf
        return np.asarray(scores.argmax(1))


def _forced(settings: Mapping[str, Any]) -> dict[int, list[int]]:
    """The tokens allowed by position. Whisper's default is to transcribe without timestamps."""
    pairs = settings.get("forced_decoder_ids", ())
    forced = {int(position): [int(token)] for position, token in pairs if token is not None}
    if "forced_bos_token_id" in settings:
        forced[1] = [int(settings["forced_bos_token_id"])]
    if "lang_to_id" in settings and "task_to_id" in settings:
        languages, tasks = settings["lang_to_id"], settings["task_to_id"]
        chosen = languages.get(f"<|{settings.get('language')}|>")
        forced[1] = list(map(int, languages.values())) if chosen is None else [int(chosen)]
        forced[2] = [int(tasks[settings.get("task", "transcribe")])]
    plain = settings.get("no_timestamps_token_id")
    if plain is not None and [plain] not in forced.values():
        forced[max(forced, default=0) + 1] = [int(plain)]
    return forced
