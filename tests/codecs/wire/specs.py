"""One spec for each codec, and the tensor of which tests/formats keeps an encoded sample."""

import numpy as np

SPECS = [
    "none",
    "codebook:bits=3",
    "uniform:bits=11",
    "topk:ratio=0.1",
    "randomk:ratio=0.1,seed=7",
    "rowsparse:ratio=0.5",
    "gaussiank:ratio=0.1",
    "sidco:ratio=0.1",
    "svd:rank=2",
    "power:rank=2",
    "delta:precision=2",
    "jpeg:quality=90",
    "png",
]
MORE_SPECS = [
    "codebook:min_qsnr=20",
    "uniform:min_qsnr=20",
    "uniform:bits=1",
    "topk:ratio=1",
    "rowsparse",
    "sidco:ratio=0.05,fit=gamma,stages=3",
    "sidco:ratio=0.05,fit=pareto,stage_ratio=0.5",
    "sidco:ratio=0.05,fit=gaussian",
]


def sample_tensor():
    steps = np.arange(4 * 8 * 8)
    return (np.sin(steps / 5) * (1 + steps / 100)).astype(np.float32).reshape(4, 8, 8)


def qsnr(x, y):
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2))
