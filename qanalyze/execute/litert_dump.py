"""Running a .tflite file on LiteRT, and keeping every tensor as a device's dump would."""

import math
import re
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np

from qanalyze.data.arrays import LazyArray
from qanalyze.data.dumps.dump import Dump, DumpReader, TensorFile
from qanalyze.data.dumps.spelling import partners
from qanalyze.data.folders import reading
from qanalyze.data.scratch import Scratch
from qanalyze.errors import DataError, ModelError, OptionError, listing
from qanalyze.execute.child import Child, ChildError, CrashError
from qanalyze.execute.litert_dump_worker import InspectedModel, TensorInfo
from qanalyze.execute.runtime import brief
from qanalyze.metrics.figures import Array
from qanalyze.progress import track

_SIGNATURE = re.compile(r"^serving_default_|:0$")
"""What TensorFlow's converter puts around an input's name."""


def run_tflite(path: Path, samples: Dump, limit: int | None = None) -> Dump:
    """Run a .tflite file on `samples`, which are laid out as for ONNX, and return every tensor.

    It stops after `limit` runs. The tensors are kept in a temporary file.
    """
    with reading(path):
        path.stat()
    if find_spec("ai_edge_litert") is None:
        raise OptionError(f"running {path.name} needs LiteRT. Install `qanalyze[litert]`.")
    reader, scratch, runs = DumpReader(samples), Scratch(), dict[str, dict[str, TensorFile]]()
    try:
        with Child() as child:
            child.keep(InspectedModel, str(path))
            inputs, has_convolution = child.call(InspectedModel.describe)
            names = _input_names(path, inputs, samples.tensors)
            for run in track(count() if limit is None else range(limit), f"Running {path.name}"):
                taken = [reader.take(names[one.name], math.prod(one.shape)) for one in inputs]
                pairs = zip(inputs, taken, strict=True)
                feed = [_encoded(one, *found, has_convolution) for one, found in pairs if found]
                if not feed or len(feed) < len(inputs):
                    break
                tensors = child.call(InspectedModel.run, feed)
                runs[f"run {run}"] = {info.name: _kept(scratch, info, x) for info, x in tensors}
    except (ChildError, CrashError) as error:
        reason = f"it crashes ({error})." if isinstance(error, CrashError) else brief(error)
        raise ModelError(f"LiteRT cannot run {path.name}: {reason}") from error
    return Dump.of_runs(runs, [path, *samples.files])


def _input_names(
    path: Path, inputs: list[TensorInfo], known: Mapping[str, object]
) -> dict[str, str]:
    """For each input of the file, its name among the samples."""
    if len(inputs) == len(known) == 1:
        return {inputs[0].name: next(iter(known))}
    plain = {
        one.name: one.name if one.name in known else _SIGNATURE.sub("", one.name) for one in inputs
    }
    found = partners(list(plain.values()), known)
    if lacking := [name for name in plain if plain[name] not in found]:
        raise DataError(
            f"{path.name} has to be run, but there are no values for its input "
            f"{listing(lacking, 3)}. Give the samples with --data."
        )
    return {name: found[plain[name]] for name in plain}


def _encoded(info: TensorInfo, stored: TensorFile, values: Array, has_convolution: bool) -> Array:
    """One run's input, transposed and quantized as the .tflite file takes it."""
    last = np.moveaxis(values, 1, -1) if values.ndim > 2 else values
    wanted = [size for size in info.shape if size != 1]
    options = [last, values] if has_convolution else [values, last]
    fitting = [x for x in options if [size for size in x.shape if size != 1] == wanted]
    if not fitting or stored.form != "shaped" or values.dtype.kind not in "biuf":
        raise DataError(
            f"the .tflite file takes {info.name!r} in the shape {list(info.shape)}, but the "
            f"samples have {list(values.shape)}. Give others with --data."
        )
    values, dtype = fitting[0].reshape(info.shape), np.dtype(info.dtype)
    if info.scale is not None and values.dtype.kind == "f" and dtype.kind in "iu":
        steps = np.rint(values.astype(np.float32) / np.float32(info.scale)) + info.zero_point
        values = np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(values, dtype, order="C")


def _kept(scratch: Scratch, info: TensorInfo, values: Array) -> TensorFile:
    offset = scratch.append(values.tobytes()) if values.size else 0
    load = partial(_load, scratch, offset, values.dtype.str, values.shape)
    scale = info.scale if values.dtype.kind in "iu" else None
    return TensorFile(load, scale=scale, zero_point=info.zero_point, has_any_order=True)


def _load(scratch: Scratch, offset: int, dtype: str, shape: tuple[int, ...]) -> LazyArray:
    content = scratch.read(offset, math.prod(shape) * np.dtype(dtype).itemsize)
    return LazyArray.held(np.frombuffer(content, dtype).reshape(shape), "a tensor")
