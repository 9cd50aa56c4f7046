"""How a model wants its images normalised, where the user has not said.

Images on the wrong scale set the wrong ranges, and no figure shows it, because both models are
measured on those same images. So the model is asked. The first of these that answers decides:

1. A configuration file beside the model, unless the graph normalises for itself.
2. The running mean and variance of its first BatchNormalization.
3. The arithmetic that the graph does before its first layer.
4. The size of its first Conv's weights beside that Conv's biases.
5. Whether it is an ImageNet classifier, and on which scale it is surest of its answers.

Once BatchNormalization is folded into a Conv, the weights still tell 0 to 255 from the scales near
1. They do not tell 0 to 1 from ImageNet's mean and std.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.data.normalisation import (
    BYTES,
    CAFFE,
    IMAGENET,
    SIGNED,
    UNIT,
    Inferred,
    Normalisation,
    TrialImages,
    usual_normalisations,
)
from qanalyze.data.options import channel_values
from qanalyze.errors import DataError
from qanalyze.execute.resuming import NodeSession
from qanalyze.execute.runtime import Runtime
from qanalyze.folder.configuration import Configuration
from qanalyze.folder.images import processor_settings, timm_settings
from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.operators import is_op, multiplies
from qanalyze.graph.traverse import ancestors, name_of
from qanalyze.graph.types import type_name
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array

_FITS = 0.6
"""A normalisation fits if its `_distance` is at most this. Photographs on the right scale gave 0.12
to 0.44 on trained networks, and twice or half that scale is at log 2 = 0.69 or more."""
_CONTRADICTS = 1.0
"""If the `_distance` of pixels from 0 to 1 is over this, the statistics rule that scale out."""
_EXACT = 0.1
"""A distance this small is no accident, so it needs no further check."""
_AS_NEAR = 1.5
"""A normalisation that is within this factor of the least distance fits as well as the best."""
_LEAST_CORRELATION = 0.6
"""The correlation needed between the channels' measured spreads and a BatchNormalization's. Below
it, the network was trained on other kinds of images."""
_FAINT = 0.02
"""The first layer's output is too faint if its standard deviation is under this, both outright and
as a share of its biases. On the right scale, trained networks have at least 0.2 and 0.09."""
_IMAGENET_SHAPES = ([1000], [1001])
"""The scores of one image. TensorFlow's classifiers have one more class, for the background."""
_CLEARLY_SURER = 2.5
"""Another scale is chosen if its mean gain in confidence is this many standard errors."""
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


class UnknownScaleError(DataError):
    """The model rules out pixels from 0 to 1, and does not show what it takes in their place."""

    def __init__(self, nearest: Normalisation, message: str) -> None:
        super().__init__(message)
        self.nearest = nearest

    def __reduce__(self) -> tuple[Any, ...]:
        return DataError, self.args


def infer_normalisation(
    model: ir.Model, runtime: Runtime, configuration: Configuration, images: TrialImages
) -> Inferred:
    """Choose a normalisation. It is an error if the model rules out 0 to 1, and picks no other."""
    probe = _ImageProbe(model, runtime, images)
    found = (
        (None if probe.normalises else _from_configuration(configuration, images.channels))
        or _from_batch_norm(probe)
        or _from_arithmetic(probe)
    )
    if found is None:
        _refuse_faint_signal(probe)
    return found or _from_imagenet_classes(probe) or Inferred()


@dataclass(frozen=True)
class _Moments:
    """The mean and the standard deviation of each channel."""

    mean: Array
    std: Array


class _ImageProbe:
    """Runs the start of a model on the images, under several normalisations."""

    def __init__(self, model: ir.Model, runtime: Runtime, images: TrialImages) -> None:
        self.model, self.images, self._runtime = model, images, runtime
        self.input = next(value for value in model.graph.inputs if value.name == images.input)
        fixed = constant_nodes(model.graph)
        self.nodes = [node for node in model.graph if node not in fixed]
        self.layer = next(filter(multiplies, self.nodes), None)
        self.layer_input = self.layer.inputs[0] if self.layer is not None else None
        before = ancestors([] if self.layer_input is None else [self.layer_input])
        self.normalises = any(is_op(node, *_ARITHMETIC) and node not in fixed for node in before)
        """Whether the graph does arithmetic on the images before its first layer."""

    def run(
        self, value: ir.Value, tried: Sequence[Normalisation], reduce: Callable[[Array], Array]
    ) -> list[Array]:
        """For each normalisation, apply `reduce` to a tensor in every batch, and join the rows."""
        name, types = name_of(value), {self.images.input: type_name(self.input.type)}
        session = None
        if nodes := ancestors([value]):
            session = NodeSession.of_nodes(self.model, nodes, [name], types, self._runtime)
        rows: list[list[Array]] = [[] for _ in tried]
        for pixels in self.images.pixels():
            for found, normalisation in zip(rows, tried, strict=True):
                feed = {self.images.input: self.images.tensor(pixels, normalisation)}
                values = feed if session is None else session.run(feed)
                found.append(reduce(np.asarray(values[name])))
        return [np.concatenate(found) for found in rows]

    def moments(
        self, value: ir.Value, tried: Sequence[Normalisation], *, by_channel: bool = True
    ) -> list[_Moments]:
        """Measure a tensor under each normalisation. Its channels must lie along axis 1."""

        def of_batch(values: Array) -> Array:
            axes = tuple(axis for axis in range(values.ndim) if axis != 1 or not by_channel)
            return np.array([[values.mean(axes, np.float64), values.var(axes, np.float64)]])

        return [
            _Moments(rows[:, 0].mean(0), np.sqrt(rows[:, 1].mean(0) + rows[:, 0].var(0)))
            for rows in self.run(value, tried, of_batch)
        ]


def _from_configuration(configuration: Configuration, channels: int) -> Inferred | None:
    timm = timm_settings(configuration)
    records = {
        "preprocessor_config.json": processor_settings(configuration),
        "config.json": {"image_mean": timm.get("mean"), "image_std": timm.get("std")},
    }
    for name, record in records.items():
        if (found := _configured(record, name)) is not None:
            mean = _for_channels(found.mean, channels, f"the mean in {name}")
            std = _for_channels(found.std, channels, f"the std in {name}")
            found = replace(found, mean=mean, std=std)
            return Inferred(found, f"{name} beside the model gives its normalisation")
    return None


def _for_channels(values: tuple[float, ...], channels: int, subject: str) -> tuple[float, ...]:
    """Equal values suit any number of channels, as when a grey model has a colour processor."""
    if len(values) == channels:
        return values
    if len(set(values)) == 1:
        return values[:1]
    raise DataError(
        f"{subject} has {len(values)} values, but the model's images have {channels} "
        f"{'channel' if channels == 1 else 'channels'}. Give the normalisation that the model was "
        "trained with: --mean and --std."
    )


def _configured(record: Mapping[str, Any], origin: str) -> Normalisation | None:
    mean = channel_values(f"the mean in {origin}", record.get("image_mean"))
    std = channel_values(f"the std in {origin}", record.get("image_std"), positive=True)
    normalises = record.get("do_normalize", True) and mean is not None and std is not None
    if not normalises and record.get("do_normalize", "do_rescale" not in record):
        return None  # the processor has a mean of its own, or the file is not about images
    factor = channel_values(f"rescale_factor in {origin}", record.get("rescale_factor"), True)
    found = Normalisation(origin, UNIT.scale if factor is None else round(1 / factor[0], 6))
    if not record.get("do_rescale", True):
        found = replace(found, scale=1)
    if normalises and mean is not None and std is not None:
        found = replace(found, mean=mean, std=std)
    # EfficientNet's processor may also subtract 1 first, and divide by the std once more.
    if record.get("rescale_offset") and record.get("do_rescale", True):
        found = replace(found, mean=tuple(value + 1 for value in found.mean))
    if record.get("include_top") and std is not None:
        found = replace(found, std=tuple(np.multiply(found.std, std).tolist()))
    return found.in_bgr() if record.get("do_flip_channel_order") else found


def _from_batch_norm(probe: _ImageProbe) -> Inferred | None:
    norm = next((node for node in probe.nodes if is_op(node, "BatchNormalization")), None)
    if norm is None or (source := norm.inputs[0]) is None:
        return None
    layers = sum(map(multiplies, ancestors([source])))
    mean, variance = (constant(value) for value in norm.inputs[3:5])
    if layers > 1 or mean is None or variance is None or (not mean.any() and np.all(variance == 1)):
        return None  # it is too far from the images, or it was never trained
    stored = _Moments(mean.astype(np.float64), np.sqrt(variance.astype(np.float64)))
    alive = stored.std > 1e-3 * stored.std.max()
    tried = usual_normalisations(probe.images.channels)
    measured = probe.moments(source, tried)
    if not alive.any() or not all(np.all(each.std[alive] > 0) for each in measured):
        return None
    distances = [_distance(each, stored, alive) for each in measured]
    least = min(distances)
    if layers and least > _EXACT and not any(_is_alike(each, stored, alive) for each in measured):
        return None
    if least <= _FITS:
        limit = min(_AS_NEAR * least, np.log(2))
        chosen = next(each for each, d in zip(tried, distances, strict=True) if d <= limit)
        return Inferred(chosen, f"The running statistics of {norm.name!r} fit {chosen.name}")
    if distances[0] > _CONTRADICTS:
        nearest = tried[distances.index(least)]
        raise UnknownScaleError(
            nearest,
            f"the running statistics of {norm.name!r} do not fit the images in "
            f"{probe.images.origin} on any usual scale. The nearest is {nearest.flags}. Give the "
            "normalisation that the model was trained with: --mean and --std, or --pixel-scale.",
        )
    return None


def _distance(measured: _Moments, stored: _Moments, alive: Array) -> float:
    """How far the measured moments are from the stored ones, as an RMS over the channels.

    It combines the shift of the mean, in standard deviations, and the log of the ratio of the
    standard deviations.
    """
    shift = (measured.mean - stored.mean)[alive] / stored.std[alive]
    scale = np.log(measured.std[alive] / stored.std[alive])
    return float(np.sqrt(np.mean(shift**2 + scale**2)))


def _is_alike(measured: _Moments, stored: _Moments, alive: Array) -> bool:
    """Whether the same channels are strong and weak, which does not depend on the scale.

    If not, the images are unlike the training data, and the statistics say nothing of them.
    """
    x, y = (np.log(each.std[alive]) for each in (measured, stored))
    x, y = x - x.mean(), y - y.mean()
    return bool(x @ y > _LEAST_CORRELATION * np.sqrt((x @ x) * (y @ y)))


def _from_arithmetic(probe: _ImageProbe) -> Inferred | None:
    """Compare what the first layer reads with what the graph is fed."""
    if not probe.normalises or probe.layer_input is None:
        return None
    (fed,) = probe.moments(probe.input, [UNIT], by_channel=False)
    (read,) = probe.moments(probe.layer_input, [UNIT], by_channel=False)
    if not (fed.std > 0 and read.std > 0):
        return None
    gain = read.std / fed.std
    shift = (gain * fed.mean - read.mean) / gain
    # A graph for bytes subtracts a mean near 120, or divides by 58, 127.5 or 255.
    if 20 < shift < 255 or 1 / 300 < gain < 1 / 20:
        return Inferred(BYTES, f"The graph itself normalises pixels from {BYTES.name}")
    if 0.1 < shift < 0.9 or 200 < gain < 300:
        return Inferred(UNIT, f"The graph itself normalises pixels from {UNIT.name}")
    return None


def _refuse_faint_signal(probe: _ImageProbe) -> None:
    """Raise if pixels from 0 to 1 drown in the first Conv's biases, as when it expects 0 to 255."""
    layer = probe.layer
    if layer is None or not is_op(layer, "Conv") or len(layer.inputs) < 3:
        return
    if (bias := constant(layer.inputs[2])) is None:
        return
    (fed,) = probe.moments(probe.input, [UNIT], by_channel=False)
    spread = float(np.median(probe.moments(layer.outputs[0], [UNIT])[0].std))
    # Scale it to what images with the contrast of ordinary photographs would give.
    spread *= np.mean(IMAGENET.std) / max(float(fed.std), 1e-3)
    if fed.std > 0 and 0 < spread < _FAINT * min(1.0, float(np.median(np.abs(bias)))):
        caffe = f", or {CAFFE.flags} as in Caffe" if probe.images.channels == 3 else ""
        raise UnknownScaleError(
            BYTES,
            f"pixels from 0 to 1 hardly move the output of {layer.name!r}, so the model takes "
            "pixels on a scale of 255. It does not show whether a mean is subtracted. Give "
            f"{BYTES.flags}{caffe}, or the --mean and --std that it was trained with.",
        )


def _from_imagenet_classes(probe: _ImageProbe) -> Inferred | None:
    """Choose ImageNet's mean and std for an ImageNet classifier, unless it is surer on others."""
    scores, *others = probe.model.graph.outputs
    dims = [dim for dim in list(scores.shape or ())[1:] if dim != 1]
    if others or probe.images.channels != 3 or dims not in _IMAGENET_SHAPES:
        return None
    tried = [IMAGENET, SIGNED, UNIT]
    presumed, *rivals = probe.run(scores, tried, _confidence)
    for rival, normalisation in sorted(
        zip(rivals, tried[1:], strict=True), key=lambda pair: -pair[0].mean()
    ):
        gains = rival - presumed
        if len(gains) >= 8 and gains.mean() > _CLEARLY_SURER * gains.std() / np.sqrt(len(gains)):
            reason = f"This classifier is surest of its answers on pixels from {normalisation.name}"
            return Inferred(normalisation, reason)
    reason = f"A classifier of {dims[0]:,} classes is presumed to take {IMAGENET.name}"
    return Inferred(IMAGENET, reason)


def _confidence(scores: Array) -> Array:
    """For each image, the probability of its top class, from probabilities or from logits."""
    scores = scores.reshape(len(scores), -1).astype(np.float64)
    if scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.01):
        return np.asarray(scores.max(1))
    return np.asarray(1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1))
