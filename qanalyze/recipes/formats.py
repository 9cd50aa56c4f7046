"""Number formats, as records."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from qanalyze.errors import OptionError

LEAST_BITS, MOST_BITS = 2, 16


@dataclass(frozen=True)
class FloatType:
    """A narrow floating-point type."""

    dtype: ir.DataType
    largest: float
    opset: int
    scaled: bool
    """Its range is so short that values are divided by a scale first, and saturate."""


FLOAT_TYPES = {
    "fp16": FloatType(ir.DataType.FLOAT16, 65504.0, 7, scaled=False),
    "bf16": FloatType(ir.DataType.BFLOAT16, 3.3895313892515355e38, 13, scaled=False),
    "fp8-e4m3": FloatType(ir.DataType.FLOAT8E4M3FN, 448.0, 19, scaled=True),
    "fp8-e5m2": FloatType(ir.DataType.FLOAT8E5M2, 57344.0, 19, scaled=True),
}


@dataclass(frozen=True)
class Format:
    """How one tensor is stored. The type "float" leaves it as it is."""

    type: Literal["int", "fp16", "bf16", "fp8-e4m3", "fp8-e5m2", "float"] = "int"
    bits: int = 8
    """Chosen freely for integers, and set by the type otherwise."""
    symmetric: bool = False
    per: Literal["tensor", "channel", "block"] = "tensor"
    """What shares a scale. Activations always have one for the tensor."""
    block_size: int | None = None
    pow2: bool = False
    dynamic: bool = False
    """The range is taken from each tensor at run time."""

    def __post_init__(self) -> None:
        if self.type != "int":
            width = 32 if self.type == "float" else FLOAT_TYPES[self.type].dtype.bitwidth
            object.__setattr__(self, "bits", width)
            if self.pow2 or self.dynamic or self.per == "block":
                raise OptionError(f"{self.type} cannot be dynamic, blocked or power-of-two.")
        elif type(self.bits) is not int or not LEAST_BITS <= self.bits <= MOST_BITS:
            raise OptionError(f"a width is {LEAST_BITS} to {MOST_BITS} bits, not {self.bits!r}.")
        size = self.block_size
        if self.per == "block" and not (type(size) is int and 0 < size < 2**31):
            raise OptionError(f"a block size is a whole number, 1 or more, not {size!r}.")
        if self.per != "block" and size is not None:
            raise OptionError(f"a block size needs scales per block, not per {self.per}.")
        if self.dynamic and (self.bits != 8 or self.symmetric or self.pow2):
            raise OptionError("ONNX has dynamic quantization only for asymmetric 8-bit integers.")

    @property
    def float_type(self) -> FloatType | None:
        """The narrow float type, if this is one."""
        return FLOAT_TYPES.get(self.type)

    @property
    def is_static_int(self) -> bool:
        """Whether it is an integer format whose scale is in the file."""
        return self.type == "int" and not self.dynamic

    @property
    def needs_range(self) -> bool:
        """Whether an activation in this format must be calibrated."""
        return self.is_static_int or (self.float_type is not None and self.float_type.scaled)

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest signed integer of this width."""
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    @property
    def label(self) -> str:
        """A short name, such as "int8"."""
        return f"int{self.bits}" if self.type == "int" else self.type

    def container_bits(self, *, weight: bool) -> int:
        """The width of the ONNX integer type that holds it."""
        return 4 if weight and self.bits <= 4 else 8 if self.bits <= 8 else 16

    def opset(self, *, weight: bool) -> int:
        """The first opset that can express it."""
        if self.type != "int":
            return self.float_type.opset if self.float_type else 0
        if self.container_bits(weight=weight) != 8 or self.per == "block":
            return 21
        return 13 if self.per == "channel" else 11


FLOAT = Format("float")
