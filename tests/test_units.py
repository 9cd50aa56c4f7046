import pytest

from qanalyze.errors import OptionError
from qanalyze.units import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (1200, 1200),
        (2e6, 2_000_000),
        ("8.2MB", 8_200_000),
        ("1.5 KiB", 1536),
        ("29%", 290),
        ("7b", 7),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, 1000) == size


@pytest.mark.parametrize("text", ["", "0", "-4MB", "big", "1,5MB", float("nan"), True, "1e999"])
def test_bad_sizes(text):
    with pytest.raises(OptionError, match="--max-size"):
        parse_size(text, 1000)
