"""A small attention block on padded text, whose output is a sum with a mask."""

import numpy as np

from tests import kit
from tests.kit import node, normal

TOKENS, WIDTH, VOCABULARY = 40, 16, 50


def attention(tail=(), outputs="scores", **weights):
    """Gives `scores`, in which some classes hold a sentinel, and `hidden`. `tail` may go on."""
    nodes = [
        node("Shape", "input_ids", "length", start=1),
        node("Slice", "positions zero length", "used"),
        node("Gather", "position_table used", "placed"),
        node("Gather", "table input_ids", "looked_up"),
        node("Add", "looked_up placed", "x"),
        node("MatMul", "x wq", "q"),
        node("MatMul", "x wk", "k"),
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q kt", "raw"),
        node("Cast", "attention_mask", "real", to=1),
        node("Unsqueeze", "real one", "keys"),
        node("Sub", "unit keys", "absent"),
        node("Mul", "absent sentinel", "bias"),
        node("Add", "raw bias", "masked"),
        node("Softmax", "masked", "attended"),
        node("MatMul", "attended x", "mixed"),
        node("MatMul", "mixed wo", "hidden"),
        node("Add", "hidden banned", "scores"),
        *tail,
    ]
    weights |= {
        "table": normal(VOCABULARY, WIDTH, seed=1),
        "position_table": normal(TOKENS, WIDTH, seed=2),
        **{f"w{n}": normal(WIDTH, WIDTH, seed=3 + i, scale=0.2) for i, n in enumerate("qko")},
        "positions": np.arange(TOKENS),
        "zero": np.array([0]),
        "one": np.array([1]),
        "unit": np.float32(1),
        "sentinel": np.float32(-10000),
        "banned": np.where(np.arange(WIDTH) % 4, 0, -10000).astype(np.float32),
    }
    inputs = dict.fromkeys(["input_ids", "attention_mask"], (np.int64, ["n", "t"]))
    return kit.model(nodes, inputs, outputs, weights)


def text(count=16, seed=0):
    """The first sample fills every position, and the others end early."""
    random = np.random.default_rng(seed)
    lengths = np.append(TOKENS, random.integers(3, 30, count - 1))
    mask = (np.arange(TOKENS) < lengths[:, None]).astype(np.int64)
    return {"input_ids": random.integers(1, VOCABULARY, mask.shape) * mask, "attention_mask": mask}
