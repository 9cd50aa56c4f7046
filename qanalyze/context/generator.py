"""An encoder and its decoder, run in the loop that turns one input into a text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from qanalyze.context.language import find_caches
from qanalyze.data.decoder import role_of
from qanalyze.data.generation import TokenDecoder, generate
from qanalyze.data.inputs import Input, required, resolve_inputs
from qanalyze.errors import ModelError, listing
from qanalyze.folder.generation import GenerationRules
from qanalyze.graph.inputs import Feed, input_specs
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array

Run = Callable[[Feed], Mapping[str, Any]]
# The names that Optimum gives a decoder's inputs and output.
_TOKENS = ("input_ids", "decoder_input_ids")
_LOGITS = "logits"
_ENCODED = "encoder_hidden_states"
_ENCODER_MASK = "encoder_attention_mask"


@dataclass(frozen=True)
class Interface:
    """The inputs and the outputs of one part."""

    inputs: Sequence[Input]
    outputs: Sequence[str]

    @classmethod
    def of(cls, model: ir.Model) -> Self:
        return cls(resolve_inputs(input_specs(model), {}), list(map(name_of, model.graph.outputs)))


@dataclass(frozen=True)
class Generator:
    """Generates text with an encoder, a decoder, and optionally a decoder with past.

    `interfaces` and `runs` are keyed by the parts' file names, in that order.
    """

    interfaces: Mapping[str, Interface]
    runs: Mapping[str, Run]
    rules: GenerationRules

    def __post_init__(self) -> None:
        for name, interface in islice(self.interfaces.items(), 1, None):
            known = (*_TOKENS, _ENCODED, _ENCODER_MASK, *self._caches(interface))
            specs = required(interface.inputs)
            unknown = [spec.name for spec in specs if spec.name not in known and not role_of(spec)]
            has_ends = _LOGITS in interface.outputs and any(s.name in _TOKENS for s in specs)
            if unknown or not has_ends:
                found = f"takes {listing(unknown)}" if unknown else "lacks input_ids or logits"
                raise ModelError(
                    f"{name} {found}, so it is not a decoder as Optimum exports one. Run your own "
                    "program under `qanalyze record`, and give that recording."
                )

    def swapped(self, runs: Mapping[str, Run]) -> Self:
        """The same loop, with other models for some parts."""
        return replace(self, runs={**self.runs, **runs})

    def __call__(self, feed: Feed, like: Sequence[int] | None = None) -> list[int]:
        """Generate the tokens for one input of the encoder, from the start token to the end token.

        With `like`, the loop does all its work but goes on with those tokens, so that two
        generators can be timed on the same steps.
        """
        encoder, first, *later = self.interfaces
        encoded = self.runs[encoder](feed)[self.interfaces[encoder].outputs[0]]
        mask = feed.get("attention_mask")
        is_mask = mask is not None and mask.shape == encoded.shape[:2]
        given = {_ENCODED: encoded, _ENCODER_MASK: mask if is_mask else np.ones(encoded.shape[:2])}

        def choose(scores: Array, tokens: Array) -> Array:
            chosen = self.rules.choose(scores, tokens)
            return chosen if like is None else np.array([like[tokens.shape[1]]])

        decoders = [self._decoder(name) for name in (first, *later)]
        steps = generate(decoders, np.array([[self.rules.start]]), choose, given)
        for tokens in steps:
            is_ended = tokens.shape[1] > self.rules.text_start and tokens[0, -1] in self.rules.ends
            if is_ended or tokens.shape[1] >= self.rules.longest:
                break
        return list(map(int, tokens[0]))

    def _decoder(self, name: str) -> TokenDecoder:
        interface = self.interfaces[name]
        tokens = next(spec.name for spec in interface.inputs if spec.name in _TOKENS)
        caches = self._caches(interface)
        return TokenDecoder(interface.inputs, tokens, _LOGITS, caches, self.runs[name])

    def _caches(self, interface: Interface) -> dict[str, str]:
        """Map each cache input to an output of the first decoder, which gives all the caches."""
        _, first, *_ = self.interfaces.values()
        return find_caches(interface.inputs, first.outputs, of_encoder=True)
