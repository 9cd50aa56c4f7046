"""SmolLM2 in 80 MB of codebooks, beside onnxruntime's 4-bit model."""

import tempfile
from pathlib import Path

from benchmarks import measure
from benchmarks.language import Decoder, decoder, four_bit_peer, text, tokens


def main() -> None:
    source, test, rows = decoder("smollm2"), tokens("test"), []
    with tempfile.TemporaryDirectory() as work:
        ours = Path(work) / "small.onnx"
        words = "--data", text("calib"), "--max-size", "80MB", "-o", ours
        cost = measure.qanalyze("compress-weights", source, *words)
        passed = Decoder(source).perplexity(tokens("calib"))[1]
        for name, model in (
            ("float", source),
            ("qanalyze", ours),
            ("onnxruntime", four_bit_peer()),
        ):
            rows.append((name, model.stat().st_size / 1e6, Decoder(model).perplexity(test)[0]))
    measure.print_table(["SmolLM2-135M", "MB", "perplexity"], rows)
    print(
        f"Making it takes {cost.seconds:.0f} s, {cost.seconds / passed:.1f} times a float pass "
        "over the calibration text on all cores. Its largest process has "
        f"{cost.peak_mb:,.0f} MB."
    )


if __name__ == "__main__":
    main()
