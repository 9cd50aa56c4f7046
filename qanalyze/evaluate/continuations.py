"""Whether a language model still writes the same text under greedy decoding."""

from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.data.decoder import role_of
from qanalyze.data.generation import TokenDecoder, generate
from qanalyze.data.inputs import resolve_inputs
from qanalyze.data.split import evenly_spaced
from qanalyze.errors import QAnalyzeError
from qanalyze.execute.plain import PlainSession
from qanalyze.metrics.figures import Array
from qanalyze.progress import waiting
from qanalyze.results.verdict import CONTINUED_TOKENS, Verdict, VerdictMetric

_PROMPTS = 8  # the number of samples that are continued
_PROMPT_TOKENS = 16  # the most tokens of each that make its prompt


def with_continuations(context: ModelContext, verdict: Verdict, model: ir.Model) -> Verdict:
    """Add to a language model's verdict how many greedy continuations stay the same.

    A model that cannot write step by step, such as one of a fixed length, gets no such figure.
    """
    if verdict.task != "language" or (ends := context.language) is None:
        return verdict
    expecting = float_decoder(context, ends.tokens, ends.logits)
    prompts = _prompts(context, ends.tokens)
    try:
        with waiting("Comparing greedy continuations"):
            write = partial(greedy_continuations, expecting, prompts)
            expected = context.cache.get("continuations", (context.prepared, context.data), write)
            other = replace(expecting, run=PlainSession(model, context.runtime).run)
            kept = sum(_writes(other, text, prompts.shape[1]) for text in expected)
    except (QAnalyzeError, KeyError):
        return verdict
    counts = {"continuations_kept": kept, "continuations_changed": len(expected) - kept}
    figures = [VerdictMetric(name=n, tensor=ends.logits, value=float(c)) for n, c in counts.items()]
    return replace(verdict, metrics=[*verdict.metrics, *figures])


def float_decoder(context: ModelContext, tokens: str, logits: str) -> TokenDecoder:
    """The float model as a decoder, given the names of its two ends."""
    specs = resolve_inputs(context.inputs, {})
    return TokenDecoder(specs, tokens, logits, context.states, context.opener.run)


def _prompts(context: ModelContext, tokens: str) -> Array:
    """The first tokens of a few samples from all over the data, cut to one length."""
    data = context.data
    starts = data.stream_starts
    masks = [spec.name for spec in data.inputs if role_of(spec) == "the mask"]
    rows = []
    for batch in data.subset([starts[at] for at in evenly_spaced(len(starts), _PROMPTS)]):
        row = batch.feed[tokens][0]
        rows.append(row[batch.feed[masks[0]][0, -len(row) :] != 0] if masks else row)
    length = min(int(np.median(list(map(len, rows)))), _PROMPT_TOKENS)
    return np.array([row[:length] for row in rows if len(row) >= length])


def _likeliest(scores: Array, tokens: Array) -> Array:
    return np.asarray(scores.argmax(1))


def greedy_continuations(decoder: TokenDecoder, prompts: Array) -> Array:
    """Each of the prompts, [texts, tokens], followed by what the decoder writes."""
    written = []
    for batch in [prompts] if decoder.takes_batches else prompts[:, None]:
        *_, whole = islice(generate([decoder], batch, _likeliest), CONTINUED_TOKENS)
        written.append(whole)
    return np.concatenate(written)


def _writes(decoder: TokenDecoder, text: Array, prompt: int) -> bool:
    """Whether `decoder` continues the first `prompt` tokens as `text` does.

    It stops early if not.
    """
    steps = islice(generate([decoder], text[None, :prompt], _likeliest), len(text) - prompt)
    return all(tokens[0, -1] == text[tokens.shape[1] - 1] for tokens in steps)
