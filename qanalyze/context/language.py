"""Telling a language model, which predicts each next token, from an encoder."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.data import DataOptions, open_data
from qanalyze.data.decoder import token_input
from qanalyze.data.inputs import resolve_inputs
from qanalyze.data.synthetic import STATE_NAME, is_cache
from qanalyze.errors import DataError
from qanalyze.execute.resuming import Values
from qanalyze.graph.inputs import Feed, InputSpec
from qanalyze.graph.traverse import name_of

_TENSES = ("", "past", "present", "in", "out", "new", "next")


@dataclass(frozen=True)
class LanguageModel:
    """The names of its token input and of its logits output."""

    tokens: str
    logits: str


def find_language_model(
    model: ir.Model, inputs: Sequence[InputSpec], run: Callable[[Feed], Values]
) -> LanguageModel | None:
    """Recognise a language model, or return None.

    It must give a score for each token of its vocabulary, and no score may depend on a later token.
    """
    specs = resolve_inputs(inputs, {})
    if (ids := token_input(specs)) is None:
        return None

    def scores_tokens(output: ir.Value) -> bool:
        width = output.shape[2] if output.shape is not None and len(output.shape) == 3 else None
        if isinstance(width, int) and ids.index_limit:
            return width == ids.index_limit
        return "logit" in name_of(output).lower()

    logits = next(map(name_of, filter(scores_tokens, model.graph.outputs)), None)
    if logits is None:
        return None
    if not any(map(is_cache, specs)):
        try:
            feed = next(iter(open_data(None, inputs, DataOptions(samples=1)))).feed
            changed = np.array(feed[ids.name])
            changed[:, 1:] = changed[:, 1:] == 0
            one, other = run(feed)[logits], run({**feed, ids.name: changed})[logits]
        except DataError:
            return None
        is_causal = (
            one.ndim == 3 and one.shape[1] > 1 and np.allclose(one[:, 0], other[:, 0], 1e-4, 1e-5)
        )
        if not is_causal or one.shape[2] < (ids.index_limit or 0):
            return None
    return LanguageModel(ids.name, logits)


def find_caches(
    inputs: Sequence[InputSpec], outputs: Sequence[str], *, of_encoder: bool = False
) -> dict[str, str]:
    """Map each cache input, such as past_key_values.0.key, to its output, such as present.0.key.

    States pair alike: past_conv.0 with present_conv.0, or past.0.conv with present.0.conv.
    `of_encoder` adds the caches of the attention to an encoder, which only a first step fills.
    """

    def stem(name: str) -> str:
        short = re.sub(STATE_NAME, r"\1", name.lower().replace("key_values", ""))
        words = re.split(r"[\W_]+", short)
        return " ".join(word for word in words if word not in _TENSES)

    by_stem = {stem(name): name for name in outputs}
    specs = resolve_inputs(inputs, {})
    caches = (s.name for s in specs if is_cache(s) or (of_encoder and s.name.startswith("past")))
    return {name: by_stem[stem(name)] for name in caches if stem(name) in by_stem}
