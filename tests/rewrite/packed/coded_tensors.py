"""Random coded tensors of every form, and the models that return them."""

import math

import numpy as np
from hypothesis import strategies as st

from qanalyze.codecs.coded import Codebook, Coded
from qanalyze.graph.load import load_model
from qanalyze.rewrite.packed.planes import RADICES
from tests import kit


def subsets_along(bits):
    """For [before, length, after] path bits, by the taps that the manual gives."""
    padded = np.pad(bits, [(0, 0), (6, 0), (0, 0)])
    earlier = [padded[:, 6 - back : 6 - back + bits.shape[1]] for back in range(7)]
    return (earlier[2] ^ earlier[4]) + 2 * (earlier[0] ^ earlier[1] ^ earlier[6])


def along_trellis(rng, paths, levels):
    subsets = subsets_along(rng.integers(2, size=paths))
    return (4 * rng.integers(levels // 4, size=paths) + subsets).reshape(-1)


@st.composite
def coded_tensors(draw, tables=False, groups=False):
    """With `tables`, only the forms that an embedding table keeps packed.

    With `groups`, also the form that only the archives of earlier releases hold.
    """
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    shapes = [(2,), (37,), (8, 24), (5, 7), (4, 2, 3, 8), (1, 64, 96)]
    shape = draw(st.sampled_from([(176, 96), (67, 301)] if tables else shapes))
    size, radix = math.prod(shape), draw(st.sampled_from(RADICES))
    levels, paths = draw(st.sampled_from([radix, radix // 2 + 1])), None
    if radix <= 64 and draw(st.booleans()):
        rest = size // shape[0]
        paths = (1, shape[0], rest) if tables or draw(st.booleans()) else (shape[0], rest, 1)
        radix, levels = 2 * radix, 4 * levels
        if not tables and draw(st.integers(0, 3)) == 0:  # nothing but the path bits
            radix, levels = 2, 4
    forms = ["dense"] + ["sparse"] * (not paths and not tables)
    forms += ["grouped"] * groups
    form = draw(st.sampled_from(forms))
    rows = np.sort(rng.standard_normal((3 if form == "grouped" else 1, levels)))
    flags = rng.random(size) < draw(st.sampled_from([0, 0.3, 1])) if form == "sparse" else None
    sides = [(shape[0], *[1] * len(shape[1:])), (1, *shape[1:])][: draw(st.integers(0, 2))]
    apart = np.flatnonzero(rng.random(size) < draw(st.sampled_from([0, 0.003, 0.2])))
    indices = rng.integers(levels, size=size if flags is None else flags.sum())
    return Coded(
        shape,
        np.dtype(draw(st.sampled_from(["f4", "f2", "f8"]))),
        (radix - 1).bit_length(),
        Codebook.of(rows, draw(st.sampled_from([8, 16, 32]))),
        (along_trellis(rng, paths, levels) if paths else indices).astype(np.uint8),
        flags=flags,
        special=0.25,
        groups=rng.integers(3, size=shape[0]).astype(np.uint8) if form == "grouped" else None,
        scales=tuple(rng.uniform(0.5, 2, side).astype(np.float16) for side in sides),
        outlier_positions=apart if apart.size else None,
        outlier_values=rng.normal(0, 9, apart.size).astype(np.float16) if apart.size else None,
        radix=radix,
        trellis=paths,
    )


def returning(coded, opset=11):
    """A loaded model whose output y is its weight w."""
    spec = (coded.dtype, list(coded.shape))
    weights = {"w": np.zeros(coded.shape, coded.dtype)}
    return load_model(kit.model([kit.node("Identity", "w", "y")], {}, {"y": spec}, weights, opset))
