import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from qanalyze.codecs.bitpack import pack_bits, unpack_bits


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 8), st.lists(st.integers(0, 255), max_size=70))
def test_bytes_equal_one_little_endian_integer(bits, raw):
    values = [value % 2**bits for value in raw]
    number = sum(value << bits * at for at, value in enumerate(values))
    packed = pack_bits(np.array(values, np.uint8), bits).tobytes()
    assert packed == number.to_bytes((len(values) * bits + 7) // 8, "little")
    assert unpack_bits(packed, bits, len(values)).tolist() == values
