"""The boxes of two detectors whose heads are their own, as functions for `--decode`.

    qanalyze validate FastestDet.onnx int8.onnx --decode benchmarks/decode.py:fastestdet ...

Each takes the outputs for one image. It returns a row for each box: x1, y1, x2, y2 as shares of the
input's size, then the score and the class.
"""

import numpy as np

LEAST_SCORE = 0.01
"""Low, because mean average precision also counts the boxes of which a detector is unsure."""
MOST_BOXES = 100
MOST_OVERLAP = 0.45


def fastestdet(outputs: dict[str, np.ndarray]) -> np.ndarray:
    """Each cell has an objectness, an offset, a size and 80 class probabilities."""
    (cells,) = next(iter(outputs.values()))
    centres = _cells(cells) + np.tanh(cells[1:3]) / np.reshape(cells.shape[:0:-1], (2, 1, 1))
    sizes = _sigmoid(cells[3:5])
    scores = cells[0].clip(0) ** 0.6 * cells[5:].max(0).clip(0) ** 0.4
    columns = [*(centres - sizes / 2), *(centres + sizes / 2), scores, cells[5:].argmax(0)]
    return _suppressed(np.stack(columns, -1).reshape(-1, 6))


def yolov8_face(outputs: dict[str, np.ndarray]) -> np.ndarray:
    """Each cell of three maps has 16 bins for the distance to each side, a score and landmarks."""
    rows = []
    for (cells,) in outputs.values():
        side = cells.shape[-1]
        likely = _sigmoid(cells[64]) >= LEAST_SCORE
        bins = cells[:64, likely].reshape(4, 16, likely.sum())
        weights = np.exp(bins - bins.max(1, keepdims=True))
        distances = np.arange(16) @ (weights / weights.sum(1, keepdims=True)) / side
        centres, scores = _cells(cells)[:, likely] + 0.5 / side, _sigmoid(cells[64, likely])
        corners = *(centres - distances[:2]), *(centres + distances[2:])
        rows.append(np.stack([*corners, scores, np.zeros_like(scores)], -1))
    return _suppressed(np.concatenate(rows))


def _cells(cells: np.ndarray) -> np.ndarray:
    """The x and the y of each cell's top left corner, as shares of the input's size."""
    height, width = cells.shape[1:]
    return np.stack(np.meshgrid(np.arange(width) / width, np.arange(height) / height))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _suppressed(rows: np.ndarray) -> np.ndarray:
    """Non-maximum suppression within each class."""
    rows = rows[rows[:, 4] >= LEAST_SCORE]
    rows, kept = rows[np.argsort(-rows[:, 4], kind="stable")], []
    while len(rows) and len(kept) < MOST_BOXES:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        sides = np.minimum(rows[:, 2:4], best[2:4]) - np.maximum(rows[:, :2], best[:2])
        shared = sides.clip(0).prod(1)
        union = (rows[:, 2:4] - rows[:, :2]).prod(1) + (best[2:4] - best[:2]).prod() - shared
        rows = rows[(shared <= MOST_OVERLAP * union) | (rows[:, 5] != best[5])]
    return np.reshape(kept, (-1, 6))
