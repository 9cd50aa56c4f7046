"""How indices lie in a packed model: several joined into one code, and codes cut into planes.

onnxruntime decodes a code with one Gather, which is far faster than shifting each index out.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qanalyze.codecs.bitpack import pack_bits
from qanalyze.codecs.coded import Coded
from qanalyze.metrics.figures import Array

_JOINED = {2: 8, 4: 4, 6: 3, 8: 4, 11: 4, 16: 2, 22: 2, 32: 2, 45: 2, 64: 2, 90: 2, 128: 2, 256: 1}
"""For each radix, the indices in a code. Those between the powers of two cost about half a bit."""
RADICES = tuple(_JOINED)
BLOCK_CODES = 8
"""So many codes fill whole bytes in every plane."""


@dataclass(frozen=True)
class Joining:
    """Indices below `radix` as the digits of codes, the first digit lowest."""

    radix: int

    @classmethod
    def of(cls, coded: Coded) -> Self:
        return cls(coded.radix or 2**coded.bits)

    @property
    def digits(self) -> int:
        return _JOINED[self.radix]

    @property
    def code_bits(self) -> int:
        return int(self.radix**self.digits - 1).bit_length()

    @property
    def index_bits(self) -> float:
        """What one index costs."""
        return self.code_bits / self.digits

    def padded(self, count: int) -> int:
        """`count` indices, rounded up to at least one whole block."""
        block = BLOCK_CODES * self.digits
        return max(-(-count // block), 1) * block

    def allows_groups(self, shape: tuple[int, ...]) -> bool:
        """Whether each slice along axis 0 holds whole codes, so that it can have its own table."""
        size = int(np.prod(shape))
        return size // shape[0] % self.digits == 0 and self.padded(size) == size

    def planes(self, indices: Array) -> list[tuple[int, int, Array]]:
        """The width, the shift and the bytes of each plane.

        A plane of w bits has the shape [blocks] + [2] × log2(w). Unpacking adds the missing
        axes, so that all planes come out as [blocks, 2, 2, 2] without a Reshape.
        """
        digits = np.zeros(self.padded(indices.size), np.uint8)
        digits[: indices.size] = indices
        codes = np.zeros(digits.size // self.digits, np.uint16)
        for place in reversed(range(self.digits)):
            codes *= np.uint16(self.radix)
            codes += digits[place :: self.digits]
        planes, shift = [], 0
        for width in (8, 4, 2, 1):
            if self.code_bits & width:
                part = (codes >> shift).astype(np.uint8) & np.uint8(2**width - 1)
                packed = part if width == 8 else pack_bits(part, width)
                planes.append((width, shift, packed.reshape(-1, *[2] * (width.bit_length() - 1))))
                shift += width
        return planes
