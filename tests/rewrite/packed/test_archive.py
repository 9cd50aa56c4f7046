import hashlib
import struct
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qanalyze
from qanalyze.codecs import entropy
from qanalyze.codecs.coded import Codebook, Coded
from qanalyze.codecs.fitting import Fitter
from qanalyze.codecs.frame import Reader, varints
from qanalyze.errors import FormatError
from qanalyze.rewrite.packed.archive import Archive, load_archive
from tests import kit
from tests.rewrite.packed.coded_tensors import coded_tensors, returning

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("archive") / "model.qnz"


def archive_of(coded):
    return b"".join(Archive(returning(coded).model, {"w": coded}).parts)


@cache
def small():
    return archive_of(Fitter(kit.normal(20, 20)).at_bits(3).coded)


def resealed(content):
    """With a length and a checksum that match, so that the reader goes on to the body."""
    body = content[:12] + struct.pack("<Q", len(content)) + content[20:-32]
    return body + hashlib.sha256(body).digest()


@given(coded_tensors(groups=True))
def test_every_form_comes_back_bit_for_bit(path, coded):
    path.write_bytes(archive_of(coded))
    loaded, arrays = load_archive(path)
    assert loaded.size == path.stat().st_size
    assert arrays["w"].dtype == coded.dtype
    np.testing.assert_array_equal(arrays["w"], coded.decode())


@pytest.mark.parametrize("values", [np.arange(1, 258), np.ones(257)], ids=["257 levels", "one"])
def test_the_most_and_the_fewest_symbols(values):
    values = np.tile(values.astype(np.float32), (9, 1))
    record = entropy.encode_coded(Fitter(values).at_qsnr(200).coded)
    np.testing.assert_array_equal(entropy.decode_coded(Reader(memoryview(record))).decode(), values)


def test_the_size_is_near_the_entropy_of_each_row(monkeypatch):
    monkeypatch.setattr(entropy, "_BLOCK", 50_000)
    spreads = np.geomspace(2, 16, 400)[:, None]
    indices = (np.rint(kit.normal(400, 500) * spreads) + 127).astype(np.uint8)
    table = Codebook.of(np.arange(255.0), 8)
    coded = Coded((400, 500), np.dtype("f4"), 8, table, indices.reshape(-1))
    record = entropy.encode_coded(coded)
    ideal = np.log2(spreads * np.sqrt(2 * np.pi * np.e)).mean()
    assert 8 * len(record) / coded.size == pytest.approx(ideal, rel=0.02)
    assert entropy.symbol_bits(indices, 255) == pytest.approx(ideal, rel=0.01)
    assert (entropy.decode_coded(Reader(memoryview(record))).indices == coded.indices).all()


def test_any_cut_or_changed_byte_is_refused(path):
    content = small()
    for at in range(0, len(content), 3):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(FormatError, match=path.name):
                load_archive(path)
    path.write_bytes(content + b"\n")
    with pytest.raises(FormatError, match="altered"):
        load_archive(path)


@settings(max_examples=300)
@given(st.data())
def test_damage_behind_a_right_checksum_gives_a_model_or_our_error(path, data):
    content = bytearray(small())
    at = data.draw(st.integers(20, len(content) - 33))
    content[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=4))
    path.write_bytes(resealed(bytes(content)))
    try:
        arrays = load_archive(path)[1]
    except FormatError:
        return
    assert all(array.size == 400 for array in arrays.values())


@settings(max_examples=200)
@given(coded_tensors(groups=True), st.data())
def test_damaged_side_information_gives_a_tensor_or_our_error(coded, data):
    inflate = entropy._inflate

    def damaged(*arguments):
        side = bytearray(inflate(*arguments))
        at = data.draw(st.integers(0, len(side) - 1))
        side[at : at + 1] = data.draw(st.binary(max_size=2))
        return memoryview(side)

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(entropy, "_inflate", damaged)
        try:
            found = entropy.decode_coded(Reader(memoryview(entropy.encode_coded(coded)))).decode()
        except FormatError:
            return
    assert found.shape == coded.shape


def test_a_shape_past_the_limit_is_refused():
    with pytest.raises(FormatError, match="limit"):
        entropy.decode_coded(Reader(memoryview(varints(0, 2, 2**20, 2**20) + bytes(64))))


def test_a_later_version_asks_for_an_upgrade(path):
    path.write_bytes(resealed(small()[:8] + struct.pack("<I", 3) + small()[12:]))
    with pytest.raises(FormatError, match=r"version 3.*Upgrade"):
        load_archive(path)


@pytest.mark.parametrize(
    ("name", "decoded"),
    [
        ("archive_v1.qnz", "packed_v1"),
        ("packed_v1.onnx", "packed_v1"),
        ("archive_v2.qnz", "archive_v2"),
        ("packed_v2.onnx", "packed_v2"),
    ],
)
def test_files_of_every_version_still_decode(name, decoded):
    found = kit.stored(qanalyze.decompress(FORMATS / name).model)
    with np.load(FORMATS / f"{decoded}_decoded.npz") as wanted:
        assert set(found) == set(wanted)
        for key, array in wanted.items():
            np.testing.assert_array_equal(found[key], array)
