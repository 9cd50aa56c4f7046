"""Schemes: a format for weights and one for activations, by name."""

from dataclasses import dataclass, replace

from qanalyze.errors import OptionError, listing
from qanalyze.recipes.formats import FLOAT, Format


@dataclass(frozen=True)
class Scheme:
    """The formats of a node's weights and activations."""

    weights: Format
    activations: Format

    def __post_init__(self) -> None:
        if self.activations.per != "tensor":
            raise OptionError("activations have one scale for each tensor.")
        if self.weights.dynamic:
            raise OptionError("weights cannot be dynamic.")

    @property
    def name(self) -> str:
        """Its name in SCHEMES, or else a description."""
        for name, scheme in SCHEMES.items():
            if scheme == self:
                return name
        blocks = f" in blocks of {self.weights.block_size}" if self.weights.block_size else ""
        return f"{self.weights.label} weights{blocks}, {self.activations.label} activations"


def _weights(bits: int) -> Format:
    return Format(bits=bits, symmetric=True, per="channel")


def _both(format: Format) -> Scheme:
    return Scheme(format, format)


DEFAULT_SCHEME = "int8"
SCHEMES = {
    "int8": Scheme(_weights(8), Format()),
    "int8-sym": Scheme(_weights(8), Format(symmetric=True)),
    "int8-per-tensor": Scheme(Format(symmetric=True), Format()),
    "int16": Scheme(_weights(16), Format(bits=16)),
    "w8a16": Scheme(_weights(8), Format(bits=16)),
    "w4a8": Scheme(_weights(4), Format()),
    "w8": Scheme(_weights(8), FLOAT),
    "w4": Scheme(Format(bits=4, symmetric=True, per="block", block_size=32), FLOAT),
    "pow2-8": _both(Format(symmetric=True, pow2=True)),
    "pow2-16": _both(Format(bits=16, symmetric=True, pow2=True)),
    "fp16": _both(Format("fp16")),
    "bf16": _both(Format("bf16")),
    "fp8-e4m3": Scheme(Format("fp8-e4m3", per="channel"), Format("fp8-e4m3")),
    "fp8-e5m2": Scheme(Format("fp8-e5m2", per="channel"), Format("fp8-e5m2")),
    "dynamic": Scheme(_weights(8), Format(dynamic=True)),
    "float": _both(FLOAT),
}


def scheme_named(name: str) -> Scheme:
    """The scheme of that name."""
    if not isinstance(name, str) or name not in SCHEMES:
        raise OptionError(f"there is no scheme {name!r}. Choose from {listing(SCHEMES, 20)}.")
    return SCHEMES[name]


def resized(
    scheme: Scheme, weight_bits: int | None, activation_bits: int | None, block_size: int | None
) -> Scheme:
    """`scheme` as `--weight-bits`, `--activation-bits` and `--block-size` change it."""
    weights = _changed(scheme.weights, "--weight-bits", bits=weight_bits)
    if block_size is not None:
        weights = _changed(weights, "--block-size", per="block", block_size=block_size)
    return Scheme(weights, _changed(scheme.activations, "--activation-bits", bits=activation_bits))


def _changed(format: Format, flag: str, **changes: object) -> Format:
    if None in changes.values():
        return format
    if format.float_type is not None:
        raise OptionError(f"{flag} is for integer schemes, not {format.label}. Leave it out.")
    try:
        return replace(format, type="int", **{"bits": min(format.bits, 16), **changes})  # type: ignore[arg-type]
    except OptionError as error:
        raise OptionError(f"{flag}: {error}") from None
