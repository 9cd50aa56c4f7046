"""The size of the HTML report, and how quickly it answers in headless Chromium.

Run `python -m benchmarks.report`. It needs `chromium` on PATH, and playwright.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from playwright.sync_api import Page, sync_playwright

import qanalyze
from benchmarks import measure, models

REPEATS = 5
ACTIONS = {
    "sort": "document.querySelectorAll('.main th')[3].click()",
    "filter": "const box = document.querySelector('.main input'); "
    "box.value = box.value ? '' : '1'; box.dispatchEvent(new Event('input'))",
    "open a row": "document.querySelector('.main tr[aria-expanded=false]').click()",
}


def chain(length: int, width: int = 64) -> onnx.ModelProto:
    """MatMuls in a row, with names of 200 characters."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []
    for step in range(length):
        weight = np.eye(width) + rng.normal(0, 0.003, (width, width))
        weights.append(numpy_helper.from_array(weight.astype(np.float32), f"w{step}"))
        name = f"/layer.{step}/MatMul".rjust(200, "x")
        nodes.append(helper.make_node("MatMul", [f"t{step}", f"w{step}"], [f"t{step + 1}"], name))
    first, last = (
        helper.make_tensor_value_info(f"t{step}", onnx.TensorProto.FLOAT, [1, width])
        for step in (0, length)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def milliseconds(page: Page, action: str) -> float:
    """The median time of an action, with the layout that it causes."""
    timed = (
        f"() => {{ const start = performance.now(); {action}; "
        "document.body.getBoundingClientRect(); return performance.now() - start }"
    )
    return statistics.median(page.evaluate(timed) for _ in range(REPEATS))


def main() -> None:
    results = {
        "MiniLM": qanalyze.stats(models.minilm(), models.data("minilm", "test", 32), samples=4),
        "ResNet-18": qanalyze.stats(models.resnet18(), models.data("resnet18", "test", 4)),
        "2,000 nodes": qanalyze.stats(chain(2000), samples=2),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for name, result in results.items():
            result.to_html(file := Path(folder, "report.html"))
            page.goto(file.as_uri())
            times = [page.evaluate("performance.getEntriesByType('navigation')[0].duration")]
            times += [milliseconds(page, action) for action in ACTIONS.values()]
            cells = [name, f"{len(result.nodes):,}", f"{file.stat().st_size / 1e6:.2f} MB"]
            rows.append([*cells, *(f"{time:.0f} ms" for time in times)])
    measure.print_table(["`stats` of", "rows", "file", "load", *ACTIONS], rows)


if __name__ == "__main__":
    main()
