"""`stats` on MiniLM against onnxruntime's debugger, and its memory as the samples grow."""

import sys

from benchmarks import measure, models, peers

CALIBRATORS = ("percentile", "mse", "entropy")


def stats(name: str, samples: int, *flags: object, repeats: int = 1) -> measure.Cost:
    model, data = models.MODELS[name](), models.data(name, "test", samples)
    return measure.qanalyze("stats", model, "--data", data, *flags, repeats=repeats)


def peer() -> None:
    theirs = peers.debugger(32)

    def row(*flags: str) -> list[object]:
        ours = stats("minilm", 32, *flags, repeats=3)
        ratios = theirs.seconds / ours.seconds, theirs.peak_mb / ours.peak_mb
        label = " ".join(["stats", *flags])
        return [f"`{label}`", ours.seconds, round(ours.peak_mb), *map("{:.1f}×".format, ratios)]

    measure.print_table(
        ["MiniLM, 32 samples", "seconds", "peak MB", "faster", "less memory"],
        [
            ["quantize_static and qdq_loss_debug", theirs.seconds, round(theirs.peak_mb), "", ""],
            row("--plain", "--quick"),
            row(),
        ],
    )


def samples() -> None:
    def growth(name: str, flags: str) -> list[object]:
        few, many = (stats(name, count, *flags.split()) for count in (64, 640))
        peaks = [round(few.peak_mb), round(many.peak_mb), many.peak_mb / few.peak_mb]
        return [f"{name}, `{flags}`" if flags else name, *peaks, many.cpu_seconds / few.cpu_seconds]

    measure.print_table(
        ["`stats`", "MB at 64 samples", "MB at 640", "memory ratio", "CPU time ratio"],
        [
            growth("minilm", ""),
            growth("minilm", "--plain"),
            *(growth("classifier", f"--plain --calibrator {name}") for name in CALIBRATORS),
        ],
    )


if __name__ == "__main__":
    for part in (peer, samples):
        if sys.argv[1:] in ([], [part.__name__]):
            part()
