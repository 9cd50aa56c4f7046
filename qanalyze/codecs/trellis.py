"""The trellis of trellis-coded quantization (Marcellin and Fischer, 1990).

A table's levels fall into four subsets, by their index modulo 4. Along a row, each element has one
*path bit*, and the last seven of those decide its subset. So a table of 2n levels costs log2(n)
bits for each element. A row starts from path bits of zero.

A larger trellis does not pay: on MiniLM's weights at 3 to 5 bits, a bit-shift trellis of 1,024
states is no better overall than this one of 64.
"""

import numpy as np

from qanalyze.codecs.coded import look_up
from qanalyze.jit import kernel
from qanalyze.metrics.figures import Array

STATES, SUBSETS = 64, 4
_LOW_TAPS, _HIGH_TAPS = 0o024, 0o103  # Ungerboeck's one-dimensional code of 64 states

SUBSET_OF = np.array(
    [
        (window & _LOW_TAPS).bit_count() % 2 + (window & _HIGH_TAPS).bit_count() % 2 * 2
        for window in range(2 * STATES)
    ],
    np.uint8,
)
"""For each window of path bits, the newest lowest. The low bit does not depend on the newest."""


@kernel
def path_bits(indices: Array) -> Array:
    """The path bits of uint8 [before, length, after] indices, whose paths run along axis 1."""
    bits = np.empty_like(indices)
    for before in range(len(indices)):
        states = np.zeros(indices.shape[2], np.uint8)
        for at in range(indices.shape[1]):
            for after in range(states.size):
                window = 2 * states[after]
                bit = SUBSET_OF[window] != indices[before, at, after] % SUBSETS
                bits[before, at, after], states[after] = bit, (window + bit) % STATES
    return bits


def halved(indices: Array, levels: int) -> Array:
    """Indices in half the range, as the path tells whether each is odd.

    Odd ones count from the top, so that both kinds have one distribution in a symmetric table.
    """
    every = np.arange(levels)
    symbols = (np.where(every % 2, levels - 1 - every, every) // 2).astype(np.uint8)
    return look_up(symbols, indices.reshape(-1)).reshape(indices.shape)


@kernel
def doubled(symbols: Array, levels: int) -> Array:
    """The indices that `halved` was given, for [before, length, after] symbols."""
    indices = np.empty_like(symbols)
    for before in range(len(symbols)):
        states = np.zeros(symbols.shape[2], np.uint8)
        for at in range(symbols.shape[1]):
            for after in range(states.size):
                window, index = 2 * states[after], 2 * np.int64(symbols[before, at, after])
                index = levels - 1 - index if SUBSET_OF[window] % 2 else index
                indices[before, at, after] = index
                states[after] = (window + (SUBSET_OF[window] != index % SUBSETS)) % STATES
    return indices
