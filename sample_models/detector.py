"""Write a tiny detector of red, green and blue boxes, with labelled images, into ./tiny_detector.

Its output is laid out as YOLOv8's is. Its hidden weights are random, and only the last layer is
fitted, by least squares.
"""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper
from PIL import Image

SIDE, CELL, WIDTH = 32, 8, 96
CELLS = SIDE // CELL
GRAPH = f"""
<ir_version: 8, opset_import: ["" : 17]>
detector (float[batch, 3, {SIDE}, {SIDE}] images) => (float[batch, 7, {CELLS**2}] output0) {{
    [stem] hidden = Conv <strides = [{CELL}, {CELL}]> (images, stem_weight, stem_bias)
    features = Relu(hidden)
    [box] offsets = Conv(features, box_weight, box_bias)
    boxes = Add(offsets, corners)
    [class] logits = Conv(features, class_weight, class_bias)
    scores = Sigmoid(logits)
    joined = Concat <axis = 1> (boxes, scores)
    output0 = Reshape(joined, shape)
}}"""
DECODE = f"""import numpy as np


def boxes(outputs):
    x, y, width, height = outputs["output0"][0, :4] / {SIDE}
    scores = outputs["output0"][0, 4:]
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return np.column_stack([*corners, scores.max(0), scores.argmax(0)])
"""

rng = np.random.default_rng(0)


def cell():
    """One cell's pixels; and the centre, the size and the class of its box, if it has one."""
    pixels = rng.uniform(0, 0.2, (3, CELL, CELL))
    if rng.random() > 0.25:
        return pixels, None
    width, height = rng.integers(4, CELL, 2)
    left, top, label = rng.integers([CELL - width + 1, CELL - height + 1, 3])
    pixels[label, top : top + height, left : left + width] += 0.8
    return pixels, (left + width / 2, top + height / 2, width, height, label)


def fitted_model():
    cells = [cell() for _ in range(8000)]
    stem, bias = rng.normal(0, 0.1, (WIDTH, 3, CELL, CELL)), rng.normal(0, 0.3, WIDTH)
    hidden = np.tensordot([pixels for pixels, _ in cells], stem, ([1, 2, 3], [1, 2, 3])) + bias
    features = np.column_stack([np.maximum(hidden, 0), np.ones(len(cells))])
    targets = np.array([box or (4, 4, 4, 4, -1) for _, box in cells])
    logits = np.where(targets[:, 4:] == np.arange(3), 4, -4)
    x, y = np.meshgrid(*[np.arange(0, SIDE, CELL)] * 2)
    weights = {"stem_weight": stem, "stem_bias": bias, "corners": np.stack([x, y, 0 * x, 0 * y])}
    for name, wanted in (("box", targets[:, :4]), ("class", logits)):
        solution = np.linalg.lstsq(features, wanted)[0]
        weights[f"{name}_weight"] = solution[:-1].T[..., None, None]
        weights[f"{name}_bias"] = solution[-1]
    weights = {name: values.astype(np.float32) for name, values in weights.items()}
    weights["shape"] = np.array([0, 0, -1], np.int64)
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def write_image(folder, name):
    image, lines = np.zeros((3, SIDE, SIDE)), []
    for top in range(0, SIDE, CELL):
        for left in range(0, SIDE, CELL):
            image[:, top : top + CELL, left : left + CELL], box = cell()
            if box is not None:
                shares = np.add(box[:4], [left, top, 0, 0]) / SIDE
                lines.append(" ".join(map(str, [box[4], *shares])) + "\n")
    pixels = np.rint(image.transpose(1, 2, 0) * 255).astype(np.uint8)
    Image.fromarray(pixels).save(folder / "images" / f"{name}.png")
    (folder / "labels" / f"{name}.txt").write_text("".join(lines))


if __name__ == "__main__":
    folder = Path("tiny_detector")
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    onnx.save(fitted_model(), folder / "model.onnx")
    (folder / "decode.py").write_text(DECODE)
    for number in range(64):
        write_image(folder, number)
