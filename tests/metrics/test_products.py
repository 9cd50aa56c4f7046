import itertools

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qanalyze.evaluate.nodes.products import Product, exact_type
from qanalyze.metrics.accumulators import AccumulatorSums, signed_bits
from tests import kit


def product_of(op, **attributes):
    return Product(op, ir.convenience.convert_attributes(attributes))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("x_bits", "w_bits"), [(8, 8), (16, 4), (4, 16), (16, 16)])
def test_sums_beyond_float32_equal_those_in_integers(op, x_bits, w_bits):
    random = np.random.default_rng(0)
    x = random.integers(0, 2**x_bits, (2, 600, 9))
    w = random.integers(-3, 2**w_bits, (4, 600, 3))
    if op == "Conv":
        windows = np.lib.stride_tricks.sliding_window_view(x, 3, axis=2)[:, :, ::2]
        wanted = np.einsum("nipk,oik->nop", windows, w)
    else:
        w, wanted = w.swapaxes(0, 1).copy(), np.zeros((2, 4, 19), np.int64)
        for tap in range(3):
            wanted[..., tap : tap + 17 : 2] += np.einsum("nip,io->nop", x, w[..., tap])
    assert (wanted.astype(np.float32).astype(np.int64) != wanted).any()
    found = product_of(op, strides=[2]).dots(np.float32(x), np.float32(w), wanted.max())
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("product", "x_shape", "w_shape", "index"),
    [
        (product_of("MatMul"), (1, 5), (5, 3), 1),
        (product_of("MatMul"), (3, 5), (5, 1), 0),
        (product_of("MatMul"), (5,), (5,), 1),
        (product_of("Gemm", transA=1, transB=1), (5, 1), (3, 5), 1),
        (product_of("Conv", group=2), (1, 2, 3), (4, 1, 3), 1),
        (product_of("ConvTranspose", group=2, strides=[2]), (1, 2, 4), (2, 2, 5), 1),
        (product_of("ConvTranspose", strides=[2], dilations=[2]), (1, 1, 4), (1, 2, 3), 1),
    ],
)
def test_reach_is_the_extreme_of_all_inputs(product, x_shape, w_shape, index):
    shapes = (x_shape, w_shape)
    fixed, free = np.rint(kit.normal(*shapes[index], scale=40)), shapes[1 - index]
    sums = []
    for corner in itertools.product((-30.0, 225.0), repeat=int(np.prod(free))):
        pair = [np.reshape(np.float32(corner), free)]
        pair.insert(index, fixed)
        sums.append(product.dots(*pair, 2**24))
    least, most = product.reach(fixed, index, [(-30, 225)])
    assert (least.min(), most.max()) == (np.min(sums), np.max(sums))
    assert ((least <= sums) & (sums <= most)).all()


def test_the_type_holds_the_bound():
    for bound in (2**24, 2**24 + 1, 2**53, 2**53 + 1):
        assert int(exact_type(bound)(bound)) == bound


@given(st.integers(-(2**62), 2**62))
def test_signed_bits_is_the_narrowest_register(value):
    bits = signed_bits(np.array([value]))
    assert -(2 ** (bits - 1)) <= value < 2 ** (bits - 1)
    assert bits == 1 or not -(2 ** (bits - 2)) <= value < 2 ** (bits - 2)


def test_a_register_holds_one_more_negative_value():
    sums, values = AccumulatorSums(), np.array([-129, -128, 127, 128], np.float32)
    sums.add(values, values + 1, 8)
    assert (sums.dot, sums.acc, sums.needed) == (2, 2, 9)
