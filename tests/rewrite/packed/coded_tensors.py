"""Random coded tensors of every form, and the models that return them."""

import math

import numpy as np
from hypothesis import strategies as st

from qanalyze.codecs.coded import Codebook, Coded
from qanalyze.graph.load import load_model
from qanalyze.rewrite.packed.planes import RADICES, Joining
from tests import kit


@st.composite
def coded_tensors(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    shape = draw(st.sampled_from([(2,), (37,), (8, 24), (5, 7), (4, 2, 3, 8), (1, 64, 96)]))
    size, radix = math.prod(shape), draw(st.sampled_from(RADICES))
    levels = draw(st.sampled_from([radix, radix // 2 + 1]))
    forms = ["dense", "sparse"] + ["grouped"] * Joining(radix).allows_groups(shape)
    form = draw(st.sampled_from(forms))
    rows = np.sort(rng.standard_normal((3 if form == "grouped" else 1, levels)))
    flags = rng.random(size) < draw(st.sampled_from([0, 0.3, 1])) if form == "sparse" else None
    sides = [(shape[0], *[1] * len(shape[1:])), (1, *shape[1:])][: draw(st.integers(0, 2))]
    apart = np.flatnonzero(rng.random(size) < draw(st.sampled_from([0, 0.003, 0.2])))
    return Coded(
        shape,
        np.dtype(draw(st.sampled_from(["f4", "f2", "f8"]))),
        (radix - 1).bit_length(),
        Codebook.of(rows, draw(st.sampled_from([8, 16, 32]))),
        rng.integers(levels, size=size if flags is None else flags.sum()).astype(np.uint8),
        flags=flags,
        special=0.25,
        groups=rng.integers(3, size=shape[0]).astype(np.uint8) if form == "grouped" else None,
        scales=tuple(rng.uniform(0.5, 2, side).astype(np.float16) for side in sides),
        outlier_positions=apart if apart.size else None,
        outlier_values=rng.normal(0, 9, apart.size).astype(np.float16) if apart.size else None,
        radix=radix,
    )


def returning(coded, opset=11):
    """A loaded model whose output y is its weight w."""
    spec = (coded.dtype, list(coded.shape))
    weights = {"w": np.zeros(coded.shape, coded.dtype)}
    return load_model(kit.model([kit.node("Identity", "w", "y")], {}, {"y": spec}, weights, opset))
