"""The user's data as the encoder's feeds: those to learn from, and those to judge by."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import at_most
from qanalyze.execute.runtime import Runtime
from qanalyze.folder.configuration import Configuration
from qanalyze.graph.inputs import Feed

_MOST_JUDGED = 64
_MOST_LEARNED_FROM = 16
"""The decoder's samples come from the texts that are generated for this many inputs."""


@dataclass(frozen=True, kw_only=True)
class EncoderData:
    """The encoder's feeds, one sample each.

    Random inputs give none, as their texts mean nothing.
    """

    learned_from: list[Feed]
    judged: list[Feed]
    is_unseen: bool
    """Whether no model has learned from the judged feeds."""
    is_stand_in: bool
    result_fields: Mapping[str, Any]
    """The settings, the notes and the files of the data, as `ModelContext` gives them."""
    runtime: Runtime
    configuration: Configuration
    tokenizer: Path | None

    @classmethod
    def of(cls, context: ModelContext, *, holds_out: bool, judges_all: bool) -> Self:
        """Split the context's data into the feeds to learn from and those to judge by.

        With `holds_out`, the judged samples are those that the encoder does not calibrate on.
        Unless `judges_all` is set, there are at most `_MOST_JUDGED` of them.
        """
        data, holdout = context.data, context.holdout
        fit = context.fit if holds_out else data
        unseen = holdout.unseen(data, holdout.seen("", fit)) if holds_out else data
        judged = unseen or data
        return cls(
            learned_from=_single_feeds(at_most(fit, _MOST_LEARNED_FROM)),
            judged=_single_feeds(judged if judges_all else at_most(judged, _MOST_JUDGED)),
            is_unseen=unseen is not None,
            is_stand_in=data.stand_in,
            result_fields=context.result_fields(),
            runtime=context.runtime,
            configuration=context.opener.configuration,
            tokenizer=context.opener.tokenizer,
        )


def _single_feeds(data: Dataset) -> list[Feed]:
    if data.random:
        return []
    return [data.part(batch, slice(at, at + 1)).feed for batch in data for at in range(batch.size)]
