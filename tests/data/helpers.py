import numpy as np

from qanalyze.data import DataOptions, open_data
from qanalyze.graph.inputs import InputSpec


def spec(shape, dtype=np.float32, name="x", **more):
    return InputSpec(name, np.dtype(dtype), shape, **more)


def opened(source, *specs, **options):
    return open_data(source, specs, DataOptions(**options))


def joined(data, name="x"):
    return np.concatenate([batch.feed[name] for batch in data])
