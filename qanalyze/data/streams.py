"""Streams: batches that run in order, each with the state that the one before it left.

The float model runs through them once. Every later pass then finds real states in its feeds.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qanalyze.data.dataset import Dataset, Source, StreamStep
from qanalyze.data.feeds import FeedFile
from qanalyze.data.inputs import Input
from qanalyze.data.synthetic import is_cache
from qanalyze.errors import DataError, OptionError
from qanalyze.graph.inputs import Feed
from qanalyze.progress import track

Run = Callable[[Feed], Mapping[str, Any]]
Stream = Iterable[tuple[Feed, int | None]]
"""Each step's feed, and for a decoder the token that follows it."""


def recorded(
    streams: Iterable[Stream], like: Source, states: Mapping[str, str], run: Run
) -> Source:
    """Run streams, and return a source with a sample for each step, including its states.

    The first feed of each stream must already hold the starting states.
    """
    file, steps = FeedFile(), list[StreamStep]()
    for stream in streams:
        last: Feed | None = None
        for index, (feed, token) in enumerate(stream):
            if last is not None:
                outputs = run(last)
                for state, output in states.items():
                    _check(state, last[state], output, outputs.get(output))
                feed = feed | {state: outputs[output] for state, output in states.items()}
            file.append(feed)
            steps.append(StreamStep(index, token))
            last = feed

    sizes = np.ones(len(steps), np.int64)
    return replace(
        like,
        sizes=sizes,
        read=file.read,
        available=None,
        names=None,
        positions=None,
        labels=None,
        classes=None,
        steps=steps,
        states=tuple(states),
    )


def _check(state: str, before: Any, output: str, after: Any) -> None:
    if not isinstance(after, np.ndarray) or (before.ndim, before.dtype) != (
        after.ndim,
        after.dtype,
    ):
        found = (
            f"{after.dtype} {list(after.shape)}" if isinstance(after, np.ndarray) else "no tensor"
        )
        raise OptionError(
            f"{output!r} cannot feed {state!r}: it is {found}, and the input is {before.dtype} "
            f"{list(before.shape)}. Check --state."
        )


def stream_source(
    parts: Sequence[Dataset],
    origin: str,
    specs: Sequence[Input],
    states: Mapping[str, str],
    run: Run,
    most: int | None,
) -> Source:
    """A stream from each dataset, up to `most` steps in all. `specs` are the model's inputs."""
    fed = {spec.name for spec in parts[0].inputs}
    zeros = {s.name: _zeros(s) for s in specs if s.name in states and s.name not in fed}
    counts = np.diff(np.minimum(np.cumsum([0, *map(len, parts)]), most or np.inf)).astype(int)

    def steps(part: Dataset, count: int) -> Iterator[tuple[Feed, None]]:
        for batch in part.subset(range(count)):
            if batch.size > 1 and not any(spec.batch for spec in part.inputs):
                raise DataError(
                    f"a step of {part.description} holds {batch.size} samples, and with --state "
                    "each step is one. Stack a stream's steps along axis 0, and leave "
                    "--batch-size out."
                )
            yield zeros | batch.feed, None

    used = [(part, count) for part, count in zip(parts, counts.tolist(), strict=True) if count]
    streams = (steps(part, count) for part, count in track(used, "Running the streams"))
    digest = hashlib.sha256("".join(part.fingerprint() for part, _ in used).encode()).digest
    files = tuple(file for part in parts for file in part.files)
    like = replace(parts[0].source, description=origin, digest=digest, files=files)
    made = recorded(streams, like, states, run)
    start = "zeros" if zeros else "the data's first state"
    told = f"{origin} was run in order as {len(used)} stream{'s' * (len(used) > 1)}, from {start}."
    notes = dict.fromkeys(note for part, _ in used for note in part.notes)
    return replace(made, available=sum(map(len, parts)), notes=(told, *notes))


def _zeros(spec: Input) -> Any:
    """The starting value of a state for one stream: its default, zeros, or an empty cache."""
    if spec.default is not None:
        return spec.default.numpy()
    shape = [
        size if isinstance(size, int) else 1 if axis == spec.batch_axis else 0
        for axis, size in enumerate(spec.shape or ())
    ]
    if spec.shape is None or (0 in shape and not is_cache(spec)):
        raise OptionError(
            f"the state {spec.name!r} is {spec}, so its size at the start is not known. Give it "
            f"with --shape, or put a first {spec.name!r} in the data."
        )
    return np.zeros(shape, spec.dtype)
