"""A sample and both models' answers to it, as pictures or in words."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from qanalyze.context.model import ModelContext
from qanalyze.data.decoder import token_input
from qanalyze.data.inputs import channel_axis, resolve_inputs
from qanalyze.data.tokens import Tokenizer
from qanalyze.errors import QAnalyzeError
from qanalyze.execute.frame import Frame
from qanalyze.graph.deciding import Deciding
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array, qsnr_of
from qanalyze.metrics.task import log_probabilities
from qanalyze.results.findings import Exhibit, WorstSample

MOST_SAMPLES = 4
_LEAST_SIDE, _MOST_SIDE = 6, 96
_VALUES, _CLASSES, _TOKENS = 6, 3, 48


def worst_of(samples: Sequence[WorstSample]) -> list[WorstSample]:
    """The few with the least QSNR."""
    return sorted(samples, key=lambda sample: (sample.qsnr, sample.index))[:MOST_SAMPLES]


class Exhibits:
    """Keeps a verdict's worst samples."""

    def __init__(self, context: ModelContext, *, with_content: bool) -> None:
        """Without `with_content`, a sample is only named, and none of the user's data is kept."""
        self._with_content = with_content
        self._context, self._specs = context, resolve_inputs(context.inputs, {})
        self._ids, self._is_language = token_input(self._specs), context.language is not None

    def add(
        self, worst: list[WorstSample], tensor: Deciding, frame: Frame, x: Array, y: Array
    ) -> None:
        """Put those of a batch into `worst` that belong there."""
        batch = frame.batch
        if x.shape[:1] != (batch.size,):
            if batch.size > 1:
                return
            x, y = x[None], y[None]
        for row, index in enumerate(batch.positions.tolist()):
            real = None if frame.real is None or len(frame.real) != batch.size else frame.real[row]
            one, other = (_real(side[row], real) for side in (x, y))
            qsnr = _qsnr(one, other, tensor)
            if qsnr == np.inf or (len(worst) == MOST_SAMPLES and qsnr >= worst[-1].qsnr):
                continue
            data = self._context.data
            place = int(data.original_positions[index])
            sample = WorstSample(index=place, file=data.sample_name(index), qsnr=qsnr)
            if self._with_content:
                feed = data.part(batch, slice(row, row + 1)).feed
                sample = replace(
                    sample,
                    input=self._input(feed, real),
                    reference=self._answer(tensor, one, one),
                    quantized=self._answer(tensor, other, one),
                )
            worst[:] = worst_of([*worst, sample])

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        with suppress(QAnalyzeError):
            return None if (file := self._context.opener.tokenizer) is None else Tokenizer(file)
        return None

    def _words(self, ids: Array) -> Exhibit:
        if self._tokenizer is None:
            return _numbers(ids, _TOKENS // 3)
        return Exhibit(
            text=self._tokenizer.decode(ids[:_TOKENS].tolist()) + " …" * (len(ids) > _TOKENS)
        )

    def _input(self, feed: Feed, real: Array | None) -> Exhibit:
        if self._ids is not None:
            return self._words(_real(feed[self._ids.name][0], real))
        arrays = [
            x
            for name, x in feed.items()
            if isinstance(x, np.ndarray) and name not in self._context.states
        ]
        main = max(arrays, key=np.size, default=np.zeros(0))
        return (main.ndim == 4 and _picture(main[0], main[0])) or _numbers(main)

    def _answer(self, tensor: Deciding, values: Array, like: Array) -> Exhibit:
        if self._is_language and values.ndim == 2:
            return self._words(values[: _TOKENS + 1].argmax(1))
        if tensor.centred and values.size == max(values.shape, default=1) > 1:
            shares = np.exp(log_probabilities(values.ravel(), probabilities=False))
            best = np.argsort(-shares, kind="stable")[:_CLASSES]
            return Exhibit(text=", ".join(f"class {at} ({shares[at]:.0%})" for at in best))
        if tensor.scores and values.ndim == 3 and channel_axis(values.shape) is None:
            values, like = (side.argmax(0)[None] for side in (values, like))  # a segmentation
        return _picture(values, like) or _numbers(values)


def _real(values: Array, real: Array | None) -> Array:
    is_padded = real is not None and values.shape[:1] == real.shape and not real.all()
    return np.asarray(values[real]) if is_padded else np.asarray(values)


def _qsnr(x: Array, y: Array, tensor: Deciding) -> float:
    x, y = (np.atleast_1d(side).astype(np.float32, copy=False) for side in (x, y))
    with np.errstate(all="ignore"):
        energies = []
        for part in (x, np.where(x == y, 0, x - y)):
            offsets = part.mean(-1) if tensor.centred and part.shape[-1] > 1 else np.zeros(1)
            energies.append(float(np.vdot(part, part) - part.shape[-1] * np.vdot(offsets, offsets)))
    signal, noise = np.nan_to_num(np.maximum(energies, 0), nan=np.inf).tolist()
    return qsnr_of(signal, noise)


def _numbers(values: Array, count: int = _VALUES) -> Exhibit:
    first = values.ravel()[:count].tolist()
    text = ", ".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in first)
    return Exhibit(text=text[:200] + ", …" * (values.size > count))


def _picture(values: Array, like: Array) -> Exhibit | None:
    """If it has the shape of one. `like` gives black and white."""
    from PIL import Image

    axis = channel_axis(values.shape) if values.ndim == 3 and values.dtype.kind in "fiu" else None
    if axis is None or sorted(values.shape)[1] < _LEAST_SIDE:
        return None
    pixels, like = (
        np.nan_to_num(np.moveaxis(side, axis, -1)[..., :3].astype(float), posinf=0, neginf=0)
        for side in (values, like)
    )
    levels = np.clip((pixels - like.min()) / (np.ptp(like) or 1), 0, 1) * 255
    image = Image.fromarray(
        levels.astype(np.uint8).squeeze(-1) if levels.shape[-1] == 1 else levels.astype(np.uint8)
    )
    image.thumbnail((2 * _MOST_SIDE, _MOST_SIDE))
    image.save(file := io.BytesIO(), "png")
    return Exhibit(png=base64.b64encode(file.getvalue()).decode())
