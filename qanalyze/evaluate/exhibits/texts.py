"""What a language model writes after the prompt of each shown sample, in float and quantized."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.errors import INPUT_ERRORS
from qanalyze.evaluate.continuations import float_decoder, greedy_continuations
from qanalyze.evaluate.exhibits.inputs import PROMPT_TOKENS, ShownInputs
from qanalyze.evaluate.exhibits.worst import WorstSamples
from qanalyze.execute.plain import PlainSession
from qanalyze.progress import waiting
from qanalyze.results.samples import Exhibit, WorstSample


def continued(context: ModelContext, samples: WorstSamples, model: ir.Model) -> WorstSamples:
    """The samples with each model's greedy continuation in place of its one next token.

    A model that cannot write step by step, such as one of a fixed length, keeps that one token.
    """
    prompted = {s.index: s for s in samples.lowest + samples.changed if s._prompt}
    if not prompted or (ends := context.language) is None:
        return samples
    inputs, done = ShownInputs(context), {}
    with suppress(*INPUT_ERRORS, KeyError), waiting("Continuing the worst samples"):
        expecting = float_decoder(context, ends.tokens, ends.logits)
        other = replace(expecting, run=PlainSession(model, context.runtime).run)
        for index, sample in prompted.items():
            tokens = [*_earlier_tokens(context, sample, ends.tokens), *sample._prompt]
            prompt = np.array([tokens[-PROMPT_TOKENS:]])
            reference, quantized = (
                Exhibit(text=inputs.words(written[0, prompt.size :].tolist()), is_prose=True)
                for written in (greedy_continuations(each, prompt) for each in (expecting, other))
            )
            done[index] = replace(
                sample, input=inputs.prompt(tokens), reference=reference, quantized=quantized
            )
    return WorstSamples(
        [done.get(sample.index, sample) for sample in samples.lowest],
        [done.get(sample.index, sample) for sample in samples.changed],
    )


def _earlier_tokens(context: ModelContext, sample: WorstSample, name: str) -> list[int]:
    """A model with a cache reads a text in steps, and each step is a sample."""
    if (steps := context.data.steps) is None:
        return []
    earlier = context.data.whole.subset(
        range(sample.index - steps[sample.index].index, sample.index)
    )
    return [token for batch in earlier for token in np.ravel(batch.feed[name]).tolist()]
