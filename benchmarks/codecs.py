"""The tensor codecs against numcompress and numpy.argpartition, and how near k they land.

Needs the `numcompress` package. Run as `python -m benchmarks.codecs`.
"""

import time
from collections.abc import Callable, Iterator

import numcompress
import numpy as np

from benchmarks.measure import print_table
from qanalyze.codecs import Stream, decode, delta_text, encode
from qanalyze.codecs.wire.options import FITS

RATIOS = (0.01, 0.001)


def cpu_ms(work: Callable[[], object], repeats: int = 7) -> float:
    """The least CPU time of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1000 * min(times)


def distributions(size: int, seed: int = 0) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(seed)
    yield "Gaussian", rng.standard_normal(size, np.float32)
    yield "Laplace", rng.laplace(size=size).astype(np.float32)
    yield "Student-t(3)", rng.standard_t(3, size).astype(np.float32)


def delta_rows() -> Iterator[list[object]]:
    """List in, list out, on a random walk of a million values."""
    series = np.cumsum(np.random.default_rng(0).standard_normal(1_000_000)).tolist()
    ours, theirs = delta_text.compress(series), numcompress.compress(series)
    for text in (ours, theirs):
        if delta_text.decompress(text) != numcompress.decompress(text):
            raise SystemExit("qanalyze and numcompress read the same text differently")
    grid = np.arange(24).reshape(2, 3, 4) / 8
    if delta_text.compress_array(grid) != numcompress.compress_ndarray(grid):
        raise SystemExit("qanalyze and numcompress write an array differently")
    baseline = None
    for name, package, text, repeats in (
        ("numcompress", numcompress, theirs, 2),
        ("qanalyze", delta_text, ours, 7),
    ):
        write = cpu_ms(lambda: package.compress(series), repeats)  # noqa: B023
        read = cpu_ms(lambda: package.decompress(text), repeats)  # noqa: B023
        baseline = baseline or write + read
        drift = float(np.abs(np.subtract(package.decompress(text), series)).max() * 1000)
        yield [name, write, read, f"{baseline / (write + read):.1f}×", drift]


def speed_rows() -> Iterator[list[object]]:
    """Whole `encode` calls, with their positions and checksum, against selection alone."""
    specs = ["topk:", "gaussiank:", *(f"sidco:fit={fit}," for fit in FITS)]
    for name, values in distributions(10_000_000):
        magnitudes = np.abs(values)
        for ratio in RATIOS:
            edge = values.size - int(values.size * ratio)
            peer = cpu_ms(lambda: np.argpartition(magnitudes, edge), 3)  # noqa: B023
            ours = [cpu_ms(lambda: encode(values, f"{spec}ratio={ratio}")) for spec in specs]  # noqa: B023
            yield [name, str(ratio), f"{peer:.0f} ms", *(f"{peer / ms:.1f}×" for ms in ours)]


def count_rows() -> Iterator[list[object]]:
    """The least and most kept, over k, in steps 11 to 20 of a stream of fresh draws."""
    specs = ["gaussiank:", *(f"sidco:stages=auto,fit={fit}," for fit in FITS)]
    size = 200_000
    steps = [dict(distributions(size, seed)) for seed in range(20)]
    for name in steps[0]:
        for ratio in RATIOS:
            cells = []
            for spec in specs:
                stream = Stream(f"{spec}ratio={ratio}", error_feedback=False)
                kept = [np.count_nonzero(decode(stream.encode(name, s[name]))) for s in steps]
                shares = np.array(kept[10:]) / (size * ratio)
                exact = int(np.count_nonzero(shares == 1)) if "sidco" in spec else 0
                cells.append(
                    f"{shares.min():.2f} to {shares.max():.2f}" + f" ({exact})" * (exact > 0)
                )
            yield [name, str(ratio), *cells]


def main() -> None:
    sidco = [f"sidco {fit}" for fit in FITS]
    print("Delta text of a million values at precision 3. Each reads the other's text.\n")
    header = ["package", "compress, ms", "decompress, ms", "speed", "largest error, steps"]
    print_table(header, delta_rows())
    print("Speed of `encode` on ten million float32 values, over `numpy.argpartition` alone.\n")
    print_table(["data", "ratio", "argpartition", "topk", "gaussiank", *sidco], speed_rows())
    print("Entries kept, over k, in steps 11 to 20. In brackets: steps that kept exactly k.\n")
    print_table(["data", "ratio", "gaussiank", *sidco], count_rows())


if __name__ == "__main__":
    main()
