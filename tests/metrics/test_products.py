import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qanalyze.metrics import products
from qanalyze.metrics.products import AccumulatorSums, Product, exact_type, signed_bits
from tests import kit


@st.composite
def convolutions(draw, op):
    rank, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each(least, most, count=rank):
        return [draw(st.integers(least, most)) for _ in range(count)]

    kernel, strides, (inner, outer) = each(1, 3), each(1, 3), each(1, 2, 2)
    attributes = {"group": group, "strides": strides}
    mode = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if mode == "NOTSET":
        attributes |= {"pads": each(0, 2, 2 * rank), "dilations": each(1, 2)}
    else:
        attributes["auto_pad"] = mode
    sizes = each(5, 7)
    if op == "ConvTranspose" and mode == "NOTSET":
        attributes["output_padding"] = [draw(st.integers(0, step - 1)) for step in strides]
        if draw(st.booleans()):
            del attributes["pads"]
            axes = zip(sizes, strides, kernel, attributes["dilations"], each(-1, 2), strict=True)
            attributes["output_shape"] = [
                (n - 1) * s + (k - 1) * d + 1 - c for n, s, k, d, c in axes
            ]
            ends = zip(
                attributes["output_shape"],
                sizes,
                strides,
                kernel,
                attributes["dilations"],
                strict=True,
            )
            attributes["output_shape"] = [min(o, n * s + (k - 1) * d) for o, n, s, k, d in ends]
    lead = (outer * group, inner) if op == "Conv" else (inner * group, outer)
    random = np.random.default_rng(draw(st.integers(0, 99)))
    x = random.integers(-9, 10, (2, inner * group, *sizes)).astype(np.float32)
    return x, random.integers(-9, 10, (*lead, *kernel)).astype(np.float32), attributes


def runtime_sums(op, x, w, attributes):
    model = kit.model([kit.node(op, "x w", "y", **attributes)], {"x": None}, "y", {"w": w})
    return kit.session(model).run(None, {"x": x})[0]


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@given(st.data())
def test_small_integers_sum_as_in_onnxruntime(op, data):
    x, w, attributes = data.draw(convolutions(op))
    wanted = runtime_sums(op, x, w, attributes)
    for dtype in (np.float32, np.int64):
        found = Product(op, **attributes).dots(x.astype(dtype), w.astype(dtype))
        np.testing.assert_array_equal(found, wanted)


def test_bands_of_rows_join_up(monkeypatch):
    monkeypatch.setattr(products, "_PATCH_ELEMENTS", 500)
    x, w = np.rint(kit.normal(2, 4, 11, 6, scale=9)), np.rint(kit.normal(6, 2, 3, 3, scale=9))
    attributes = {"group": 2, "pads": [1, 0, 2, 1]}
    found = Product("Conv", **attributes).dots(x, w)
    np.testing.assert_array_equal(found, runtime_sums("Conv", x, w, attributes))


@pytest.mark.parametrize(
    ("product", "x_shape", "w_shape", "index"),
    [
        (Product("MatMul"), (1, 5), (5, 3), 1),
        (Product("MatMul"), (3, 5), (5, 1), 0),
        (Product("MatMul"), (5,), (5,), 1),
        (Product("Gemm", transposed=(True, True)), (5, 1), (3, 5), 1),
        (Product("Conv", group=2), (1, 2, 3), (4, 1, 3), 1),
        (Product("ConvTranspose", group=2, strides=[2]), (1, 2, 4), (2, 2, 5), 1),
        (Product("ConvTranspose", strides=[2], dilations=[2]), (1, 1, 4), (1, 2, 3), 1),
    ],
)
def test_reach_is_the_extreme_of_all_inputs(product, x_shape, w_shape, index):
    shapes = (x_shape, w_shape)
    fixed, free = np.rint(kit.normal(*shapes[index], scale=40)), shapes[1 - index]
    sums = []
    for corner in itertools.product((-30.0, 225.0), repeat=int(np.prod(free))):
        pair = [np.reshape(corner, free)]
        pair.insert(index, fixed.astype(np.float64))
        sums.append(product.dots(*pair))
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
