"""t5-small and whisper-tiny as whole folders, judged in a plain generation loop."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnxruntime.quantization import quantize_dynamic

from benchmarks import datasets, exports, inputs, measure, scores, suite, t5
from benchmarks.cache import supplied
from benchmarks.inputs import Arrays

FILES = ("encoder_model.onnx", "decoder_model_merged.onnx")
CALIBRATION_TEXTS, OTHER_TEXTS, MOST_TOKENS = 256, 200, 224
WHISPER = "openai/whisper-tiny"
TRANSCRIBE_ENGLISH = [50258, 50259, 50359, 50363]


def generated(folder: Path, feeds: list[Arrays], prompt: list[int]) -> tuple[list, float]:
    """The tokens for each of the encoder's feeds, and the CPU seconds for each token."""
    encoder, decoder = (suite.session(folder / name) for name in FILES)
    config = json.loads((folder / "generation_config.json").read_text())
    names, wanted = [y.name for y in decoder.get_outputs()], decoder.get_inputs()
    outputs, began = [], time.thread_time()
    for feed in feeds:
        step = {
            x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
            for x in wanted
            if x.name.startswith("past")
        }
        step["encoder_hidden_states"] = encoder.run(None, feed)[0]
        step["encoder_attention_mask"] = feed.get("attention_mask")
        tokens: list[int] = []
        while config["eos_token_id"] not in tokens[-1:] and len(tokens) < MOST_TOKENS:
            step["input_ids"] = np.array([tokens[-1:] or prompt])
            step["use_cache_branch"] = np.array([bool(tokens)])
            logits, *caches = decoder.run(None, {x.name: step[x.name] for x in wanted})
            for name, cache in zip(names[1:], caches, strict=True):
                if ".decoder." in name or not tokens:
                    step[name.replace("present", "past_key_values")] = cache
            last = logits[0, -1]
            last[config.get("suppress_tokens", [])] = -np.inf
            last[[] if tokens else config.get("begin_suppress_tokens", [])] = -np.inf
            tokens.append(int(last.argmax()))
        outputs.append(tokens)
    return outputs, (time.thread_time() - began) / sum(map(len, outputs))


def rows(source: str, folder: Path, data: Path, feeds: list[Arrays], prompt: list[int]) -> Iterator:
    tokenizer = inputs.tokenizer(source)
    with tempfile.TemporaryDirectory() as work:
        ours, theirs, saved = (Path(work, name) for name in ("ours", "theirs", "result.json"))
        cost = measure.qanalyze("quantize", folder, "--data", data, "-o", ours, "--json", saved)
        verdict = json.loads(saved.read_text())["verdict"]
        figures = {metric["name"]: metric["value"] for metric in verdict["metrics"]}
        told = (
            f"{figures['identical']:.1%} of {verdict['samples']} identical, {figures['wer']:.1%}; "
            f"{cost.seconds:.0f} s, {cost.peak_mb:,.0f} MB"
        )
        shutil.copytree(ours, theirs, ignore=shutil.ignore_patterns("*.onnx"))
        for name in FILES:
            quantize_dynamic(folder / name, theirs / name, extra_options={"EnableSubgraph": True})
        tokens, float_seconds = generated(folder, feeds, prompt)
        expected = [tokenizer.decode(text).split() for text in tokens]
        whole = sum((folder / name).stat().st_size for name in FILES)
        for tool, made, remark in (("qanalyze", ours, told), ("onnxruntime", theirs, "")):
            tokens, seconds = generated(made, feeds, prompt)
            pairs = list(zip(expected, (tokenizer.decode(x).split() for x in tokens), strict=True))
            size = sum((made / name).stat().st_size for name in FILES)
            yield [
                f"{source.split('/')[1]}, {tool}",
                f"{size / 1e6:.1f} ({size / whole:.0%})",
                f"{np.mean([x == y for x, y in pairs]):.1%}",
                f"{scores.error_rate(*zip(*pairs, strict=True)):.1%}",
                f"{float_seconds / seconds:.2f}×",
                remark,
            ]


def translations() -> Iterator:
    sentences = dict.fromkeys(first for first, _, _ in datasets.stsb("test"))
    texts = [f"translate English to German: {sentence}" for sentence in sentences]
    encoded = inputs.tokenizer(t5.SOURCE).encode_batch(texts[CALIBRATION_TEXTS:][:OTHER_TEXTS])
    rows_of_ids = (np.array([list(text.ids)]) for text in encoded)
    feeds = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows_of_ids]
    with tempfile.TemporaryDirectory() as work:
        data = Path(work, "texts.txt")
        data.write_text("\n".join(texts[:CALIBRATION_TEXTS]), "utf-8")
        yield from rows(t5.SOURCE, t5.decoder().parent, data, feeds, [t5.START_TOKEN])


def transcripts() -> Iterator:
    folder = exports.by_optimum("whisper_folder", WHISPER, "automatic-speech-recognition-with-past")
    feeds = [*suite.feeds("whisper", "calib"), *suite.feeds("whisper", "unseen")]
    clips = supplied("QANALYZE_BENCHMARK_DATA", "speech")
    yield from rows(WHISPER, folder, clips, feeds, TRANSCRIBE_ENGLISH)


def main() -> None:
    header = ["folder", "MB", "identical", "word error rate", "speed", "our verdict, and its cost"]
    measure.print_table(header, (row for job in (translations, transcripts) for row in job()))


if __name__ == "__main__":
    main()
