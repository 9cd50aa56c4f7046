"""What a language model writes after the prompt of each shown sample, in float and quantized."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.errors import QAnalyzeError
from qanalyze.evaluate.continuations import float_decoder, greedy_continuations
from qanalyze.evaluate.exhibits.inputs import ShownInputs
from qanalyze.evaluate.exhibits.worst import WorstSamples
from qanalyze.execute.plain import PlainSession
from qanalyze.progress import waiting
from qanalyze.results.samples import Exhibit, WorstSample


def continued(context: ModelContext, samples: WorstSamples, model: ir.Model) -> WorstSamples:
    """The samples with each model's greedy continuation in place of its one next token.

    A model that cannot write step by step, such as one of a fixed length, keeps that one token.
    """
    prompts = {sample._prompt for sample in samples.lowest + samples.changed if sample._prompt}
    if not prompts or (ends := context.language) is None:
        return samples
    inputs, texts = ShownInputs(context), {}
    with suppress(QAnalyzeError, KeyError), waiting("Continuing the worst samples"):
        expecting = float_decoder(context, ends.tokens, ends.logits)
        other = replace(expecting, run=PlainSession(model, context.runtime).run)
        for prompt in prompts:
            written = (greedy_continuations(d, np.array([prompt]))[0] for d in (expecting, other))
            texts[prompt] = [inputs.words(tokens[len(prompt) :].tolist()) for tokens in written]

    def with_texts(sample: WorstSample) -> WorstSample:
        if sample._prompt not in texts:
            return sample
        reference, quantized = (Exhibit(text=text, is_prose=True) for text in texts[sample._prompt])
        return replace(sample, reference=reference, quantized=quantized)

    return WorstSamples(
        *(list(map(with_texts, each)) for each in (samples.lowest, samples.changed))
    )
