"""What `compare_codecs` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from qanalyze.results.base import Result, Skipped, look_up


@dataclass(frozen=True, kw_only=True)
class History:
    """One figure for each training step. None where the tensor is absent from a step."""

    ratio: list[float | None]
    qsnr_plain: list[float | None]
    """Of the decoded sum so far against the input sum, without error feedback."""
    qsnr_feedback: list[float | None]
    """The same with error feedback."""


@dataclass(frozen=True, kw_only=True)
class CodecTrial:
    """One codec on one tensor, or on all. Over training steps, bytes and times are sums."""

    name: str | None
    """The tensor. None for all tensors together."""
    codec: str
    bytes: int | None = None
    ratio: float | None = None
    qsnr: float | None = None
    qsnr_worst: float | None = None
    """What a target judges: the worst tensor's QSNR, and over steps its accumulated QSNR."""
    cos: float | None = None
    density: float | None = None
    """Sparsifiers only: the share of the decoded elements that are not zero."""
    asked_density: float | None = None
    encode_ms: float | None = None
    decode_ms: float | None = None
    accumulated_qsnr: float | None = None
    """Steps only: of the sum of all decoded steps against the sum of all inputs."""
    accumulated_error: float | None = None
    """Steps only: the norm of the difference of those sums."""
    best: bool = False
    """No other codec is both as small and as good, and better in one of the two."""
    refused: str | None = None
    """Why the codec gave no figures, if so."""
    history: History | None = None

    @property
    def quality(self) -> float | None:
        """The QSNR that codecs are ranked by."""
        return self.qsnr if self.history is None else self.accumulated_qsnr


@dataclass(frozen=True, kw_only=True)
class CodecTensorRow:
    """One tensor, with a trial for each codec."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    """Raw, over all steps."""
    recommended: str | None
    """With `min_qsnr`: the smallest codec that reaches it on this tensor."""
    codecs: list[CodecTrial]


@dataclass(frozen=True, kw_only=True, repr=False)
class CodecsResult(Result):
    """Real sizes, errors and times of codecs on some tensors."""

    kind: str = "codecs"
    bytes: int
    """All tensors, raw."""
    steps: list[str] | None
    """The name of each training step, or None when the tensors are not a sequence."""
    tensors: list[CodecTensorRow]
    totals: list[CodecTrial]
    """Each codec over all tensors."""
    recommended: str | None
    """The one codec for all tensors. None without a target, or when none meets it."""
    target_met: bool | None
    skipped: list[Skipped] = field(default_factory=list)

    def _rows(self) -> Sequence[CodecTrial]:
        return [trial for tensor in self.tensors for trial in tensor.codecs]

    def __getitem__(self, name: str) -> CodecTensorRow:
        """The tensor with this name."""
        return look_up({tensor.name: tensor for tensor in self.tensors}, name, "tensor")
