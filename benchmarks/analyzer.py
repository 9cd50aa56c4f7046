"""What later calls on one `Analyzer` cost, beside its first `stats`."""

import json
import sys
import time
from functools import partial

import qanalyze
from benchmarks import measure, models


def seconds(name: str) -> list[float]:
    """`stats`, `stats` without its worst node, and `inspect` of that node and the last product."""
    analyzer = qanalyze.Analyzer(models.MODELS[name](), models.data(name, "test", 32))
    start = time.perf_counter()
    rows = [row for row in analyzer.stats().nodes if row.op in ("Conv", "Gemm", "MatMul")]
    times = [time.perf_counter() - start]
    worst = min(rows, key=lambda row: row.local_qsnr).name
    inspections = (partial(analyzer.inspect, node) for node in (worst, rows[-1].name))
    for call in (partial(analyzer.stats, exclude=worst), *inspections):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def row(name: str) -> list[object]:
    command = (sys.executable, "-m", "benchmarks.analyzer", name)
    first, *later = json.loads(measure.run(*command, repeats=3).stdout)
    return [name, first, *(time / first for time in later)]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(seconds(sys.argv[1])))
    else:
        header = ["model", "first `stats`, s", "`stats` with its worst node excluded"]
        header += ["`inspect` of that node", "`inspect` of the last product"]
        measure.print_table(header, map(row, ["minilm", "resnet18"]))
