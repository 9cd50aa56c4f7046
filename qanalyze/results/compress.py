"""What `compress_weights` and `decompress` return."""

from dataclasses import dataclass, field
from typing import Protocol

from qanalyze.errors import OutputError
from qanalyze.files import PathLike, atomic_write, names_archive
from qanalyze.results.base import ModelResult
from qanalyze.results.figures import OutputRow
from qanalyze.results.metrics import Score
from qanalyze.results.verdict import Verdict


@dataclass(frozen=True)
class ElbowSearch:
    """What the automatic search saw, and why it chose as it did."""

    bits: tuple[int, ...]
    """The widths 0 to 8. Width 0 is one cluster."""
    inertia: tuple[float, ...]
    """The sum of squared errors at each width."""
    qsnr: tuple[float, ...]
    """The same in dB."""
    counts: tuple[int, ...]
    """The cluster counts whose silhouette was measured."""
    silhouette: tuple[float, ...]
    elbow: int | None
    """The width at the elbow, if there is one."""
    clusters: int
    """The count chosen."""
    reason: str


class ArchiveBytes(Protocol):
    """The content of a .qnz file."""

    @property
    def parts(self) -> list[bytes]: ...


@dataclass(frozen=True, kw_only=True)
class ValueHistogram:
    """A histogram of equal bins, of the values that a codebook was fitted to."""

    low: float
    high: float
    counts: list[int]


@dataclass(frozen=True, kw_only=True)
class CompressedTensor:
    """One float constant. If it was skipped, it is unchanged and has no codebook."""

    name: str
    shape: list[int]
    dtype: str
    bits: int | None = None
    """The width that holds an index."""
    sparse: bool = False
    qsnr: float | None = None
    """Of the decoded values against the original ones."""
    bytes_before: int
    bytes_after: int
    """In the written file, with its table and the nodes that decode it."""
    skipped: str | None = None
    levels: int | None = None
    """The values that an element can take before scaling, the special value included."""
    outliers: int = 0
    method: list[str] = field(default_factory=list)
    """What a budget's search chose for it."""
    output_qsnr: float | None = None
    """Under a budget: the output's QSNR were this tensor alone compressed."""
    centroids: list[float] | None = None
    """The first codebook's levels. With scales, they and `histogram` are of the scaled values."""
    histogram: ValueHistogram | None = None
    search: ElbowSearch | None = None
    """With `auto`: the inertia and silhouette curves, and the reason for the choice."""


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """A size that the model could have, with its estimated quality."""

    bytes: int
    qsnr: float


@dataclass(frozen=True, kw_only=True, repr=False)
class CompressResult(ModelResult):
    """A compressed model and its figures."""

    kind: str = "compress-weights"
    verdict: Verdict | None = None
    bytes_before: int
    bytes_after: int
    """The size of the file that `save` writes in `format`."""
    format: str = "onnx"
    """"onnx" or "qnz"."""
    samples: int = 0
    """The samples that `outputs` was measured on. Under a budget, the search did not use them."""
    search_samples: int = 0
    output_qsnr: float | None = None
    """The worst output's."""
    missed: str | None = None
    """Why the size or the quality asked for was not reached. This is then the nearest result."""
    score: Score | None = None
    """Under `max_drop`: the metric, on `samples`."""
    outputs: list[OutputRow] = field(default_factory=list)
    tensors: list[CompressedTensor]
    curve: list[CurvePoint] = field(default_factory=list)
    """Under a budget: size against quality, by rising size."""
    curve_of: str | None = None
    """The curve's QSNR is that of the "output", or without data that of the "weights"."""
    _archive: ArchiveBytes | None = field(default=None, compare=False)
    _table = "tensors"

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model as ONNX, or as an archive if `path` ends in .qnz."""
        if self.format == "qnz" and self.settings.get("max_size") and not names_archive(path):
            raise OutputError(
                f"the size was budgeted for an archive, and {path} would pass it. Name a .qnz "
                "file, or compress again without archive=True."
            )
        if self._archive is None or not names_archive(path):
            super().save(path, force=force)
            return
        self._refuse(path, force)
        self._made().check(path)
        with atomic_write(path, self._inputs) as file:
            file.writelines(self._archive.parts)

    def _refusal(self, path: PathLike) -> str | None:
        verdict = self.verdict
        if verdict and verdict.grade == "broken" and (verdict.stand_in or not self.samples):
            return f"it is broken: {verdict.reason} --no-guard writes it as it is."
        return self._missed(path, not self.missed, "")


@dataclass(frozen=True, kw_only=True)
class RestoredRow:
    """One weight that is stored as floats again."""

    name: str
    shape: list[int]
    dtype: str
    bytes_after: int


@dataclass(frozen=True, kw_only=True, repr=False)
class DecompressResult(ModelResult):
    """A plain float model, with the values that the compressed one decodes to."""

    kind: str = "decompress"
    bytes_before: int
    bytes_after: int
    tensors: list[RestoredRow]
    _table = "tensors"
