"""How indices lie in a packed model: several joined into one code, and codes cut into planes.

onnxruntime decodes a code with one Gather, which is far faster than shifting each index out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from qanalyze.codecs.bitpack import pack_bits
from qanalyze.codecs.coded import Coded
from qanalyze.codecs.trellis import path_bits
from qanalyze.metrics.figures import Array

_JOINED = {1: 1, 2: 8, 3: 3, 4: 4, 5: 3, 6: 3, 8: 4, 11: 4, 256: 1}
_JOINED |= dict.fromkeys((16, 22, 32, 45, 64, 90, 128), 2)
"""The number of indices in one code, by radix. A radix between two powers of two costs about half a
bit more than the lower one. Radix 1 is a trellis with nothing but its path bits."""
RADICES = tuple(sorted(_JOINED.keys() - {1}))
_WIDTHS = 8, 4, 2, 1
BLOCK_CODES = 8
"""This many codes fill whole bytes in every plane."""


@dataclass(frozen=True)
class Joining:
    """How indices below `radix` are joined as the digits of codes, the first digit lowest."""

    radix: int

    @classmethod
    def of(cls, coded: Coded) -> Self:
        return cls.at(coded.radix or 2**coded.bits, coded.trellis is not None)

    @classmethod
    def at(cls, levels: int, trellis: bool) -> Self:
        """The joining for this many levels.

        With a trellis, one bit of each element is kept apart.
        """
        return cls(levels // 2 if trellis else levels)

    @property
    def digits(self) -> int:
        return _JOINED[self.radix]

    @property
    def code_bits(self) -> int:
        return int(self.radix**self.digits - 1).bit_length()

    @property
    def index_bits(self) -> float:
        """The bits that one index takes."""
        return self.code_bits / self.digits

    def padded(self, count: int) -> int:
        """`count` indices, rounded up to at least one whole block."""
        block = BLOCK_CODES * self.digits
        return max(-(-count // block), 1) * block

    def planes(self, indices: Array) -> list[tuple[int, int, Array]]:
        """The width, the shift and the bytes of each plane.

        A plane of w bits has the shape [blocks] + [2] × log2(w). Unpacking adds the missing
        axes, so that all planes come out as [blocks, 2, 2, 2] without a Reshape.
        """
        padded = np.zeros(self.padded(indices.size), np.uint8)
        padded[: indices.size] = indices
        return [
            (width, shift, plane.reshape(-1, *[2] * (width.bit_length() - 1)))
            for width, shift, plane in self._flat_planes(padded)
        ]

    def padded_row(self, count: int) -> int:
        """`count` indices, rounded up to fill whole bytes in every plane."""
        narrowest = min(width for width in _WIDTHS if self.code_bits & width)
        block = 8 // narrowest * self.digits
        return -(-count // block) * block

    def row_planes(self, indices: Array) -> list[tuple[int, int, Array]]:
        """Like `planes`, but each has a row of bytes for each row of `indices`."""
        rows, count = indices.shape
        padded = np.pad(indices, [(0, 0), (0, self.padded_row(count) - count)]).reshape(-1)
        return [
            (w, shift, plane.reshape(rows, -1)) for w, shift, plane in self._flat_planes(padded)
        ]

    def _flat_planes(self, digits: Array) -> Iterator[tuple[int, int, Array]]:
        codes, shift = np.zeros(digits.size // self.digits, np.uint16), 0
        for place in reversed(range(self.digits)):
            codes *= np.uint16(self.radix)
            codes += digits[place :: self.digits]
        for width in _WIDTHS:
            if self.code_bits & width:
                part = (codes >> shift).astype(np.uint8) & np.uint8(2**width - 1)
                yield width, shift, part if width == 8 else pack_bits(part, width)
                shift += width


def path_plane(coded: Coded) -> Array:
    """[before, bytes, after]: eight path bits in each byte, the first highest."""
    assert coded.trellis is not None
    return np.packbits(path_bits(coded.indices.reshape(coded.trellis)), axis=1)
