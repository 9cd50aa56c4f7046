"""Train a small classifier on the digits, sending only the largest 1% of each gradient.

Four workers each compute a gradient, encode it and send it; the server averages what it decodes.
Top-k alone throws 99% of every gradient away. With error feedback, each worker keeps what it did
not send and adds it to its next gradient, so that nothing is lost, only late.

    python examples/gradient_compression.py [--steps 300] [--codec topk:ratio=0.01] [--save DIR]

`--save` keeps one worker's raw gradients, for `qanalyze codecs DIR --error-feedback`.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from qanalyze.codecs import Stream, decode

WORKERS = 4
BATCH = 32
HIDDEN = 64
RATE = 0.2
HELD_OUT = 360

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Outcome:
    """How one way of training ended."""

    bytes_a_step: float
    """From one worker."""
    loss: float
    accuracy: float
    """On digits that were held out."""
    undelivered: float
    """The norm of all that was computed but never applied, over that of all that was computed."""


def forward(weights: Weights, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hidden layer, and each class's probability."""
    hidden = np.maximum(pixels @ weights["w1"] + weights["b1"], 0)
    logits = hidden @ weights["w2"] + weights["b2"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def gradients(weights: Weights, pixels: np.ndarray, labels: np.ndarray) -> Weights:
    """Of the mean cross-entropy."""
    hidden, probabilities = forward(weights, pixels)
    outer = (probabilities - np.eye(10, dtype=np.float32)[labels]) / len(labels)
    inner = outer @ weights["w2"].T * (hidden > 0)
    return {"w1": pixels.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ outer, "b2": outer.sum(0)}


def train(codec: str, error_feedback: bool, steps: int, save: Path | None = None) -> Outcome:
    """Every call starts from the same weights and sees the same batches."""
    rng = np.random.default_rng(0)
    digits = load_digits()
    order = rng.permutation(len(digits.target))
    pixels, labels = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    weights = {
        "w1": rng.standard_normal((64, HIDDEN), np.float32) * (2 / 64) ** 0.5,
        "b1": np.zeros(HIDDEN, np.float32),
        "w2": rng.standard_normal((HIDDEN, 10), np.float32) * (1 / HIDDEN) ** 0.5,
        "b2": np.zeros(10, np.float32),
    }
    streams = [Stream(codec, error_feedback=error_feedback) for _ in range(WORKERS)]
    computed = {name: np.zeros(weight.shape) for name, weight in weights.items()}
    applied = {name: np.zeros(weight.shape) for name, weight in weights.items()}
    sent = 0
    for step in range(steps):
        batches = rng.integers(HELD_OUT, len(labels), (WORKERS, BATCH))
        found = [gradients(weights, pixels[batch], labels[batch]) for batch in batches]
        if save is not None:
            np.savez(save / f"step_{step}.npz", **found[0])
        for stream, local in zip(streams, found, strict=True):
            for name, gradient in local.items():
                message = stream.encode(name, gradient)  # on the worker
                received = decode(message)  # on the server
                weights[name] -= RATE / WORKERS * received
                sent += len(message)
                computed[name] += gradient
                applied[name] += received

    probabilities = forward(weights, pixels)[1]
    chosen = probabilities[np.arange(len(labels)), labels][HELD_OUT:]
    answers = probabilities[:HELD_OUT].argmax(axis=1)
    lost = sum(np.sum((computed[name] - applied[name]) ** 2) for name in weights)
    return Outcome(
        bytes_a_step=sent / steps / WORKERS,
        loss=float(-np.log(chosen).mean()),
        accuracy=float(np.mean(answers == labels[:HELD_OUT])),
        undelivered=float(np.sqrt(lost / sum(np.sum(total**2) for total in computed.values()))),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--codec", default="topk:ratio=0.01")
    parser.add_argument("--save", type=Path, metavar="DIR")
    flags = parser.parse_args()
    if flags.save is not None:
        flags.save.mkdir(exist_ok=True)
    outcomes = {
        "whole gradients": train("none", False, flags.steps, flags.save),
        flags.codec: train(flags.codec, False, flags.steps),
        "  with error feedback": train(flags.codec, True, flags.steps),
    }
    print(f"{'':24}{'bytes a step':>14}{'loss':>8}{'accuracy':>10}{'undelivered':>13}")
    for name, outcome in outcomes.items():
        print(
            f"{name:24}{outcome.bytes_a_step:14,.0f}{outcome.loss:8.3f}"
            f"{outcome.accuracy:10.1%}{outcome.undelivered:13.1%}"
        )


if __name__ == "__main__":
    main()
