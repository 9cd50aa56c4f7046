"""What was decided for one tensor, and the row that reports it."""

from dataclasses import dataclass, replace

import numpy as np

from qanalyze.codecs.coded import Coded
from qanalyze.codecs.entropy import encode_coded
from qanalyze.codecs.fitting import Fit
from qanalyze.graph.external import release
from qanalyze.results.compress import CompressedTensor, ElbowSearch, ValueHistogram
from qanalyze.rewrite.packed.model import packed_bytes
from qanalyze.search.compression.weights import Weight

NO_SHRINK = "would not shrink"
_BINS = 64
_SHOWN_VALUES = 1 << 18


@dataclass(frozen=True)
class TensorChoice:
    """A tensor's codebook, or the reason that it has none."""

    fit: Fit | None = None
    skipped: str | None = None
    search: ElbowSearch | None = None
    method: tuple[str, ...] = ()
    output_qsnr: float | None = None


def file_bytes(coded: Coded, archive: bool) -> int:
    """What a coded tensor takes in the file."""
    return len(encode_coded(coded)) if archive else packed_bytes(coded)


def tensor_row(weight: Weight, choice: TensorChoice, size: int | None) -> CompressedTensor:
    """The row of a tensor that takes `size` bytes in the file, if it was compressed."""
    array = weight.array
    kept = CompressedTensor(
        name=weight.name,
        shape=list(array.shape),
        dtype=array.dtype.name,
        bytes_before=array.nbytes,
        bytes_after=array.nbytes,
        skipped=choice.skipped,
        search=choice.search,
    )
    if choice.fit is None or size is None:
        return kept
    coded = choice.fit.coded
    levels = coded.table.levels[0].tolist()
    return replace(
        kept,
        bits=coded.bits,
        sparse=coded.sparse,
        qsnr=choice.fit.qsnr,
        bytes_after=size,
        levels=coded.clusters,
        outliers=coded.outliers,
        method=list(choice.method),
        output_qsnr=choice.output_qsnr,
        centroids=sorted([*levels, coded.special]) if coded.sparse else levels,
        histogram=_histogram(weight, coded),
    )


def _histogram(weight: Weight, coded: Coded) -> ValueHistogram:
    """The histogram of all the values, or of a seeded sample of a large tensor's."""
    array = weight.array
    if array.size <= _SHOWN_VALUES:
        flat = np.arange(array.size)
    else:
        flat = np.sort(np.random.default_rng(0).integers(array.size, size=_SHOWN_VALUES))
    values = array.reshape(-1)[flat].astype(np.float64)
    release(array)
    for scale in coded.scales:
        values /= np.broadcast_to(scale, array.shape).flat[flat]
    low = min(float(values.min()), float(coded.table.levels.min()))
    high = max(float(values.max()), float(coded.table.levels.max()))
    bins = np.minimum((values - low) / (high - low or 1) * _BINS, _BINS - 1).astype(np.intp)
    return ValueHistogram(low=low, high=high, counts=np.bincount(bins, minlength=_BINS).tolist())
