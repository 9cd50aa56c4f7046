"""Sending a call to the command for one model, or to the layer for several."""

from typing import Any

from qanalyze.commands.several.parts import Call
from qanalyze.context.cache import Cache
from qanalyze.context.sources import cached_folder, recorded_models


def run_several(call: Call, cache: Cache) -> Any:
    """Run a call on a recording or an encoder-decoder. Return None for any other model."""
    if recorded := recorded_models(call.model):
        from qanalyze.commands.several import recording
        from qanalyze.commands.several.advice import with_advice

        if len(recorded) > 1:
            return with_advice(call, recording.run(call), parts_are_tried=True)
        return recording.run_only_model(call, recorded[0])
    folder = cached_folder(call.model, cache)
    if folder is not None and (parts := folder.encoder_decoder) is not None:
        from qanalyze.commands.several.advice import with_advice
        from qanalyze.commands.several.encoder_decoder import EncoderDecoderRun

        result = EncoderDecoderRun(call, folder, parts.names).result()
        return with_advice(call, result, parts_are_tried=False)
    return None
