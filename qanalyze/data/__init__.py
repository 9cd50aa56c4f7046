"""Samples for a model: readers for every form of data, labels, and random inputs."""

from qanalyze.data.arrays import LazyArray, open_arrays
from qanalyze.data.dataset import Batch, Dataset
from qanalyze.data.labels import Labels, read_labels
from qanalyze.data.opening import DataSource, open_data
from qanalyze.data.options import DataOptions

__all__ = [
    "Batch",
    "DataOptions",
    "DataSource",
    "Dataset",
    "Labels",
    "LazyArray",
    "open_arrays",
    "open_data",
    "read_labels",
]
