"""Sound files as data: each is one sample, or with `--state` a stream of the model's chunks."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.feeds import FeedFile
from qanalyze.data.folders import class_folders, digest_files, inside, short_name
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input, batch_size
from qanalyze.data.options import DataOptions
from qanalyze.data.sampling import select_samples
from qanalyze.data.sound_features import FrontEnd, front_end, sample_rate
from qanalyze.data.sound_files import read_sound
from qanalyze.data.sound_inputs import SoundInputs, sound_inputs
from qanalyze.errors import DataError, OptionError, listing
from qanalyze.graph.inputs import Feed
from qanalyze.limits import MAX_TENSOR_BYTES
from qanalyze.metrics.figures import Array
from qanalyze.progress import track

_CLIP_SECONDS = 30
"""Clips are cut to this length, as the memory of attention grows with its square."""
_STREAM_SECONDS = 300
"""Streams are cut to this length, as every step keeps its states in a temporary file."""
_SILERO_INPUTS = {"input", "state", "sr"}
_SILERO_CHUNKS = {16000: (576, 512), 8000: (288, 256)}
"""Silero VAD's chunk length and shift for each rate. Its file leaves the length open."""


@dataclass(frozen=True)
class _Feeder:
    """Makes a model's feeds from waveforms."""

    inputs: SoundInputs
    front: FrontEnd
    rate: int
    note: str

    @property
    def fixed_length(self) -> int | None:
        """The size of the time axis, if the model or --shape fixes it."""
        shape = self.inputs.signal.shape
        size = (
            shape[self.front.time_axis] if shape and len(shape) >= -self.front.time_axis else None
        )
        return size if isinstance(size, int) else None

    def window(self, values: Array, start: int, length: int) -> Array:
        """Take `length` time steps from `start`, padded with silence after the end."""
        in_time = np.moveaxis(values, self.front.time_axis, 0)[start : start + length]
        widths = [(0, length - len(in_time))] + [(0, 0)] * (values.ndim - 1)
        padded = np.pad(in_time, widths, constant_values=self.front.silence)
        return np.moveaxis(padded, 0, self.front.time_axis)

    def feed(self, samples: Sequence[Array], lengths: Sequence[int]) -> Feed:
        """One batch, from samples of one size with these `lengths` before their padding."""
        spec, padded = self.inputs.signal, samples[0].shape[self.front.time_axis]
        has_batch = spec.shape is None or len(spec.shape) != samples[0].ndim
        signal = np.stack(samples) if has_batch else samples[0]
        return self.inputs.feed(signal.astype(spec.dtype), lengths, padded, self.rate)


def _feeder(
    specs: Sequence[Input],
    states: Collection[str],
    options: DataOptions,
    model: ModelHooks,
    origin: str,
) -> _Feeder:
    options.refuse_image_flags(f"{origin} is sound")
    inputs = sound_inputs(specs, states, origin)
    spec = inputs.signal
    if 4 * math.prod(size for size in spec.shape or () if isinstance(size, int)) > MAX_TENSOR_BYTES:
        raise DataError(f"input {spec.name!r} wants {spec}, past the limit for one tensor.")
    rate, reason = sample_rate(inputs, options, model)
    front = front_end(spec, rate, model, origin)
    note = f"Sound was fed as {front.description}, in mono at {rate:,} Hz, {reason}."
    return _Feeder(inputs, front, rate, note)


def sound_source(
    folder: Path,
    files: Sequence[Path],
    specs: Sequence[Input],
    options: DataOptions,
    model: ModelHooks,
) -> Source:
    """One sample from each file. Folders inside `folder` name their files' classes."""
    origin = files[0].name if len(files) == 1 else short_name(folder)
    feeder = _feeder(specs, (), options, model, origin)
    spec, front, fixed = feeder.inputs.signal, feeder.front, feeder.fixed_length
    batched = [spec] if len(spec.shape or "bt") > 1 else []
    step = batch_size(batched, options.batch_size)
    taken = select_samples(len(files), options, step, step == spec.batch, origin)
    most = fixed if fixed and front.is_waveform else _CLIP_SECONDS * feeder.rate
    names = [inside(folder, file) for file in files]

    feeds, changed = FeedFile(), defaultdict[str, list[str]](list)
    for index in track(range(len(taken.sizes)), "Reading the sound"):
        rows = taken.batch(index)
        sounds = [read_sound(files[row], feeder.rate, most) for row in rows]
        samples, lengths = zip(*(front.convert(sound.wave) for sound in sounds), strict=True)
        size = fixed or max(sample.shape[front.time_axis] for sample in samples)
        for row, sound, sample, length in zip(rows, sounds, samples, lengths, strict=True):
            if length > size:
                changed[f"Longer files were cut to their first {size:,} frames"].append(names[row])
            elif sound.is_cut:
                seconds = most / feeder.rate
                changed[f"Longer files were cut to their first {seconds:g} s"].append(names[row])
            if sample.shape[front.time_axis] < size:
                reach = "the input's length" if fixed else "the longest in their batch"
                changed[f"Shorter files were padded to {reach}"].append(names[row])
        windows = [feeder.window(sample, 0, size) for sample in samples]
        feeds.append(feeder.feed(windows, [min(length, size) for length in lengths]))

    notes = [feeder.note, *(f"{how}: {listing(which, 3)}." for how, which in changed.items())]
    positions = taken.positions

    def digest() -> bytes:
        return digest_files([files[at] for at in positions]) + f"{feeder.note}{fixed}".encode()

    source = Source(origin, taken.sizes, feeds.read, digest, len(files), (*notes, *taken.notes))
    source = replace(source, names=[names[at] for at in positions], positions=positions)
    if (folders := class_folders(names)) is None:
        return source
    classes, labels = np.unique(folders, return_inverse=True)
    return replace(source, labels=labels[positions], classes=tuple(classes.tolist()))


def sound_streams(
    files: Sequence[Path],
    origin: str,
    specs: Sequence[Input],
    states: Collection[str],
    options: DataOptions,
    model: ModelHooks,
) -> list[Source]:
    """Cut each file into chunks, without states. It stops once there are enough for --samples."""
    feeder = _feeder(specs, states, options, model, origin)
    if feeder.front.needs_whole_clips:
        raise OptionError(
            f"the model takes {feeder.front.description}, which are made for whole clips and not "
            "for the chunks of a stream. Leave --state out, or give each stream as a .npy file."
        )
    if options.batch_size not in (None, 1):
        raise OptionError("with --state, each chunk of sound runs alone. Leave --batch-size out.")
    length, shift = _chunks(feeder, specs, model)
    unit = "values" if feeder.front.is_waveform else "frames"
    overlap = f", one every {shift:,}" if shift != length else ""
    told = f"Each file was cut into chunks of {length:,} {unit}{overlap}, and its last was padded."
    kept, streams, steps = FeedFile(), list[Source](), 0

    def stream(number: int, file: Path) -> Source:
        sound = read_sound(file, feeder.rate, _STREAM_SECONDS * feeder.rate)
        values, total = feeder.front.convert(sound.wave)
        kept.append({"values": values})

        def read(indices: Sequence[int]) -> Feeds:
            whole = kept[number]["values"]
            for start in (index * shift for index in indices):
                chunk = feeder.window(whole, start, length)
                yield feeder.feed([chunk], [min(length, total - start)])

        def digest() -> bytes:
            return digest_files([file]) + f"{feeder.note}{told}".encode()

        notes = [feeder.note, told]
        if sound.is_cut:
            notes.append(f"Longer streams were cut to their first {_STREAM_SECONDS} s.")
        sizes = np.ones(1 + max(math.ceil((total - length) / shift), 0), np.int64)
        return Source(file.name, sizes, read, digest, notes=tuple(notes), files=(file,))

    for number, file in enumerate(track(files, "Reading the sound")):
        streams.append(stream(number, file))
        steps += len(streams[-1].sizes)
        if options.samples is not None and steps >= options.samples:
            break
    return streams


def _chunks(feeder: _Feeder, specs: Sequence[Input], model: ModelHooks) -> tuple[int, int]:
    """The length of a chunk, and the shift from one to the next."""
    spec, length = feeder.inputs.signal, feeder.fixed_length
    if {each.name for each in specs} == _SILERO_INPUTS:
        if feeder.rate not in _SILERO_CHUNKS:
            raise OptionError(
                f"--sample-rate is {feeder.rate}, but Silero VAD takes 8000 or 16000. Leave it "
                "out: the files are resampled whatever their own rate is."
            )
        if length in (None, _SILERO_CHUNKS[feeder.rate][0]):
            return _SILERO_CHUNKS[feeder.rate]
    stated = [model.metadata.get(key, "") for key in ("T", "decode_chunk_len")]
    if not feeder.front.is_waveform and all(re.fullmatch("[1-9][0-9]{0,5}", n) for n in stated):
        stated_length, shift = map(int, stated)
        if length in (None, stated_length):
            return stated_length, shift
    if not length:
        dims = (None, None) if spec.shape is None else spec.shape
        sizes = [size if isinstance(size, int) else 1 for size in dims]
        sizes[feeder.front.time_axis] = 512 if feeder.front.is_waveform else 32
        raise OptionError(
            f"input {spec.name!r} is {spec}, so the length of a chunk is not known. Give it with "
            f"--shape, as in --shape {spec.name}:{'x'.join(map(str, sizes))}."
        )
    return length, length
