import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from qanalyze import codecs
from qanalyze.codecs import decode, decode_all, describe, encode
from qanalyze.codecs.frame import DTYPES, varints
from qanalyze.codecs.wire.table import CODECS
from qanalyze.errors import DataError, FormatError, OptionError
from tests.codecs.wire.specs import MORE_SPECS, SPECS, qsnr, sample_tensor

FORMATS = Path(__file__).parents[2] / "formats"
EVERY = SPECS + MORE_SPECS
pytestmark = pytest.mark.filterwarnings("error")


def sealed(body):
    return bytes(body) + struct.pack("<I", zlib.crc32(body))


def test_public_names():
    assert codecs.__all__ == ["Stream", "decode", "decode_all", "delta_text", "describe", "encode"]
    assert [spec.partition(":")[0] for spec in SPECS] == list(CODECS)


def test_import_is_light():
    heavy = "onnx", "onnxruntime", "onnx_ir", "sklearn", "PIL", "scipy.special", "matplotlib"
    code = f"import sys, qanalyze.codecs; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_stored_samples_of_version_1_still_decode():
    data = (FORMATS / "tensors_v1.qat").read_bytes()
    with np.load(FORMATS / "tensors_v1_decoded.npz") as expected:
        seen = set()
        for name, found in zip(expected.files, decode_all(data), strict=True):
            header = describe(data)
            assert (header.version, header.codec) == (1, name.partition("_")[0])
            assert found.dtype == expected[name].dtype
            # Another libjpeg may round a pixel the other way.
            np.testing.assert_allclose(found, expected[name], atol=0.06 if name == "jpeg" else 1e-6)
            seen.add(header.codec)
            data = data[header.nbytes :]
    assert seen == set(CODECS)


def test_the_bytes_are_as_documented():
    body = b"QAT\x01\x00\x04\x02\x01\x02\x04" + b"\x01\x00\xfe\xff"
    assert encode(np.array([[1, -2]], np.int16), "none") == sealed(body)


@pytest.mark.parametrize("spec", EVERY)
def test_awkward_arrays(spec):
    for array in (np.zeros((0, 3), np.float32), np.zeros((5, 6)), np.zeros((3, 0, 2), np.int8)):
        found = decode(encode(array, spec))
        assert found.dtype == array.dtype
        np.testing.assert_array_equal(found, array, strict=True)
    np.testing.assert_allclose(
        decode(encode(np.float32(-2.5), spec)), np.float32(-2.5), strict=True
    )
    constant = decode(encode(np.full((9, 10), 1.5, np.float32), spec))
    assert constant.any()
    np.testing.assert_allclose(constant[constant != 0], 1.5, rtol=1e-6)
    strided = sample_tensor().T[::2, ::-1]
    assert encode(strided, spec) == encode(strided.copy(), spec)
    assert encode(strided.astype(">f4"), spec) == encode(strided, spec)


@pytest.mark.parametrize("spec", EVERY)
def test_input_is_unchanged_and_output_is_writable(spec):
    array = sample_tensor()
    found = decode(encode(array, spec))
    np.testing.assert_array_equal(array, sample_tensor())
    assert array.flags.writeable
    assert found.flags.writeable


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(EVERY), st.sampled_from(DTYPES), st.data())
def test_any_finite_array_keeps_its_shape_and_type(spec, dtype, data):
    elements = arrays.from_dtype(dtype, allow_nan=False, allow_infinity=False)
    shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
    array = data.draw(arrays.arrays(dtype, shapes, elements=elements))
    try:
        found = decode(encode(array, spec))
    except DataError:
        assert np.abs(array).max() > 3e38
        return
    assert (found.shape, found.dtype) == (array.shape, array.dtype)
    assert np.isfinite(found).all()
    if spec in ("none", "rowsparse", "topk:ratio=1") or ("delta" in spec and dtype.kind != "f"):
        np.testing.assert_array_equal(found, array)


@pytest.mark.parametrize("spec", EVERY[1:])
@pytest.mark.parametrize(("bad", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_nonfinite_values_are_refused_by_name(spec, bad, name):
    array = sample_tensor()
    array[1, 2, 3] = bad
    with pytest.raises(DataError, match=rf"cannot encode {name}.*\[1, 2, 3\]"):
        encode(array, spec)
    assert decode(encode(array, "none")).tobytes() == array.tobytes()


@pytest.mark.parametrize("array", [["a"], [1j], [[1], [2, 3]], None])
def test_other_types_are_refused(array):
    with pytest.raises(DataError, match="cannot encode"):
        encode(array, "none")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("top-k", "Choose from none, codebook"),
        ("topk:rato=0.1", "It takes 'ratio'"),
        ("topk:ratio=0", "above 0"),
        ("topk:ratio=nan", "above 0"),
        ("topk:ratio", "ratio of topk is ''"),
        ("topk:ratio=0.1,ratio=0.2", "twice"),
        ("codebook:bits=9", "1 to 8"),
        ("uniform:bits=4,min_qsnr=20", "both bits and min_qsnr"),
        ("sidco:stages=2,stage_ratio=0.5", "both"),
        ("sidco:fit=cauchy", "one of gaussian"),
        ("png:quality=3", "no options"),
        (4, "is text"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(OptionError, match=message):
        encode([1.0], spec)


def test_several_records_in_one_buffer():
    parts = [encode(sample_tensor(), spec) for spec in SPECS]
    joined = bytearray(b"".join(parts))
    for part, found in zip(parts, decode_all(joined), strict=True):
        np.testing.assert_array_equal(found, decode(part))
    with pytest.raises(FormatError, match="decode_all"):
        decode(joined)
    with pytest.raises(FormatError, match="cut short"):
        list(decode_all(joined[:-1]))


@pytest.mark.parametrize("spec", SPECS)
def test_every_cut_and_every_changed_byte_is_refused(spec):
    data = encode(sample_tensor(), spec)
    for at in range(len(data)):
        changed = bytearray(data)
        changed[at] ^= 1 << at % 8
        for bad in (data[:at], changed):
            with pytest.raises(FormatError):
                decode(bad)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("text", "is bytes"),
        (b"\x93NUMPY", "not an encoded tensor"),
        (sealed(b"QAT" + varints(2, 0, 0, 0, 0)), "version 2"),
        (sealed(b"QAT" + varints(1, 99, 0, 0, 0)), "codec number 99"),
        (sealed(b"QAT" + varints(1, 3, 0, 2, 2**40, 2**40, 3, 0, 0, 0)), "past the limit"),
        (sealed(b"QAT" + varints(1, 0, 0, 2, 0, 2**63, 0)), "past the limit"),
        (sealed(b"QAT" + varints(1, 3, 0, 1, 2**30, 3, 0, 0, 0)), "too large for its"),
    ],
)
def test_foreign_bytes_and_absurd_headers(data, message):
    with pytest.raises(FormatError, match=message):
        decode(data)


def test_a_large_empty_tensor_is_padded_to_a_believable_size():
    data = encode(np.zeros((2**12, 2**12), np.float32), "rowsparse")
    assert 768 < len(data) < 800
    assert decode(data).shape == (2**12, 2**12)


@pytest.mark.parametrize("spec", [*SPECS, "codebook:bits=8", "topk:ratio=0.6"])
def test_fuzz_behind_a_valid_checksum(spec):
    """Damage that the checksum does not catch gives an array or our error, in little memory."""
    rng = np.random.default_rng(0)
    tensor = sample_tensor()
    body = encode(np.maximum(tensor - 1, 0) if "8" in spec else tensor, spec)[:-4]
    decode(sealed(body))
    refused = 0
    tracemalloc.start()
    try:
        for _ in range(150):
            changed = bytearray(body)
            for _ in range(rng.integers(1, 4)):
                at = rng.integers(4, min(len(body), rng.choice([24, 200, 10_000])))
                run = rng.choice([1, 1, 1, 4])
                changed[at : at + run] = bytes([rng.choice([0, 1, 255, rng.integers(256)])] * run)
            try:
                found = decode(sealed(changed))
            except FormatError:
                refused += 1
            else:
                assert found.shape == describe(sealed(changed)).shape
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < refused < 150
    assert peak < 100e6


@settings(max_examples=250, deadline=None, derandomize=True)
@given(
    st.integers(0, len(CODECS) - 1),
    st.integers(0, len(DTYPES) - 1),
    st.lists(st.integers(0, 5), max_size=3),
    st.lists(st.sampled_from([0, 0, 1, 1, 2, 3, 8, 64, 255]), max_size=40).map(bytes),
)
def test_fuzz_with_any_payload(codec, dtype, shape, payload):
    header = varints(1, codec, dtype, len(shape), *shape, len(payload))
    try:
        found = decode(sealed(b"QAT" + header + payload))
    except FormatError:
        return
    assert (list(found.shape), found.dtype) == (shape, DTYPES[dtype])


def test_float16_extremes_stay_finite():
    array = np.tile(np.array([65504, -65504, 60000, 1], np.float16), (6, 3))
    for spec in ("svd:rank=2", "power:rank=2", "uniform:bits=8", "jpeg:quality=95"):
        assert qsnr(array, decode(encode(array, spec))) > 25
