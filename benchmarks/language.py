"""SmolLM2 at 4 bits beside its peers, a merged decoder, and a streaming detector."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from scipy.special import log_softmax

from benchmarks import datasets, exports, inputs, llama_cpp, measure, models
from benchmarks.cache import cached, cached_feeds, peer_python

WINDOW, CALIBRATION_TOKENS, SCORED_TOKENS = 256, 8192, 4096
CHARACTERS = {"calib": 56_000, "test": 19_000}
SOURCES = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "distilbert/distilgpt2"}


def decoder(name: str) -> Path:
    """A decoder with a key-value cache, as Optimum exports it."""
    return exports.by_optimum(name, SOURCES[name], "text-generation-with-past") / "model.onnx"


def text(split: str) -> Path:
    """Prose from Python's reference. The two splits share no paragraph."""
    lines = (" ".join(paragraph.split()) for paragraph in inputs.documents(split))
    prose = "\n".join(line for line in lines if sum(map(str.isalpha, line)) > 0.7 * len(line))
    return cached(f"{split}.txt", lambda path: path.write_text(prose[: CHARACTERS[split]], "utf-8"))


class Decoder:
    """A plain session, and the loops around it."""

    def __init__(self, model: Path, threads: int = 0) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = ort.InferenceSession(model, options)
        caches = (x for x in self.session.get_inputs() if x.name.startswith("past"))
        self.empty = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in caches}

    def step(self, tokens, caches):
        """The logits, and the next caches."""
        past = next(iter(caches.values())).shape[2]
        feed = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, past + len(tokens)), int),
        }
        feed["position_ids"] = past + np.arange(len(tokens))[None]
        logits, *present = self.session.run(None, feed | caches)
        return logits[0], dict(zip(caches, present, strict=True))

    def perplexity(self, tokens) -> tuple[float, float]:
        """And the seconds of the model's runs."""
        total = count = seconds = 0.0
        for window in (tokens[at : at + WINDOW] for at in range(0, len(tokens), WINDOW)):
            began = time.perf_counter()
            logits = self.step(window, self.empty)[0][:-1]
            seconds += time.perf_counter() - began
            logits -= logits.max(1, keepdims=True)
            chosen = logits[np.arange(len(logits)), window[1:]]
            total += float((np.log(np.exp(logits).sum(1, np.float64)) - chosen).sum())
            count += len(logits)
        return float(np.exp(total / count)), seconds

    def generate(self, prompt, count: int = 32) -> tuple[list[int], float]:
        """Greedy tokens, and the median seconds for one."""
        logits, caches = self.step(prompt, self.empty)
        made, times = [], []
        for _ in range(count):
            made.append(int(logits[-1].argmax()))
            began = time.perf_counter()
            logits, caches = self.step(made[-1:], caches)
            times.append(time.perf_counter() - began)
        return made, float(np.median(times))


def tokenizer():
    """SmolLM2's."""
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(decoder("smollm2").with_name("tokenizer.json")))


def tokens(split: str) -> list[int]:
    """A split's text for SmolLM2."""
    return list(tokenizer().encode(text(split).read_text("utf-8").strip()).ids)


def four_bit_peer() -> Path:
    """SmolLM2 from onnxruntime's MatMulNBitsQuantizer."""
    words = (
        peer_python(),
        "-m",
        "benchmarks.peers",
        "4bit_blocks",
        decoder("smollm2"),
        text("calib"),
    )
    return cached("smollm2_4bit.onnx", lambda path: measure.run(*words, path))


def wikitext(split: str) -> list[int]:
    """The first tokens of a split of WikiText-2."""
    paragraphs = datasets.wikitext(split)[: datasets.CALIBRATION_SAMPLES]
    ids = list(tokenizer().encode("\n".join(paragraphs)).ids)
    return ids[: CALIBRATION_TOKENS if split == "calib" else SCORED_TOKENS]


def divergences(source: Path, others: list[Path], text: list[int]) -> np.ndarray:
    """Each other model's mean KL divergence from the source, in nats."""
    decoders, totals = [Decoder(model) for model in (source, *others)], np.zeros(len(others))
    for window in (text[at : at + WINDOW] for at in range(0, len(text), WINDOW)):
        wanted, *found = (log_softmax(d.step(window, d.empty)[0], axis=1) for d in decoders)
        chances = np.exp(wanted)
        totals += [np.sum(chances * (wanted - each), dtype=np.float64) for each in found]
    return totals / len(text)


def _smollm2(work: Path) -> None:
    source, calibration = decoder("smollm2"), work / "wikitext.txt"
    calibration.write_text(tokenizer().decode(wikitext("calib")), "utf-8")
    files = {"qanalyze": work / "w4.onnx", "onnxruntime": four_bit_peer()}
    flags = "--data", calibration, "--scheme", "w4", "-o", files["qanalyze"]
    cost = measure.qanalyze("quantize", source, *flags)
    sizes = {name: path.stat().st_size for name, path in files.items()}
    prompt, times = wikitext("test")[:128], {}
    for name, path in {"float": source, **files}.items():
        made, times[name] = Decoder(path, 1).generate(prompt)
        assert len(set(made)) > 8, "it generates no text"
    for kind in ("Q4_K_M", "IQ4_NL"):
        name = f"llama.cpp {kind}"
        files[name] = work / f"{kind}.onnx"
        sizes[name] = llama_cpp.quantized(source, calibration, kind, files[name])
    texts = wikitext("test"), tokens("test")[:SCORED_TOKENS]
    found = zip(*(divergences(source, list(files.values()), text) for text in texts), strict=True)
    rows = [["float", source.stat().st_size / 1e6, "", "", 1e3 * times["float"]]]
    for name, figures in zip(files, found, strict=True):
        token = 1e3 * times[name] if name in times else ""
        rows.append([name, sizes[name] / 1e6, *(f"{x:.3f}" for x in figures), token])
    header = ["SmolLM2-135M", "MB", "KL, WikiText-2", "KL, Python's reference", "ms for a token"]
    measure.print_table(header, rows)
    print(
        f"Making ours takes {cost.seconds:.0f} s. Its largest process has {cost.peak_mb:,.0f} MB, "
        f"{cost.peak_mb * 1e6 / source.stat().st_size:.1f} times the float file.\n"
    )


def _merged(path: Path) -> None:
    """A graph for the prompt and one for later steps, which share their weights."""
    model = onnx.load(decoder("gpt2"))
    graph, branches = model.graph, {}
    shared = {value.name for value in (*graph.initializer, *graph.input)} | {""}
    for key in ("then_branch", "else_branch"):
        branch = branches[key] = helper.make_graph(graph.node, key, [], graph.output)
        for item in (*branch.node, *branch.output):
            item.name = f"{key}/{item.name}"
        for names in (part for node in branch.node for part in (node.input, node.output)):
            names[:] = [name if name in shared else f"{key}/{name}" for name in names]
    outputs = [value.name for value in graph.output]
    graph.ClearField("node")
    graph.node.append(helper.make_node("If", ["use_cache_branch"], outputs, "if", **branches))
    graph.input.append(
        helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    )
    onnx.save(model, path)


def _eight_bits(work: Path):
    words = ["--tokenizer", decoder("gpt2").with_name("tokenizer.json"), "--samples", 8]
    streams = cached_feeds("silero_streams", lambda: inputs.recordings("calib", 8))
    jobs = {
        "distilgpt2, merged": [
            cached("gpt2_merged.onnx", _merged),
            "--data",
            text("calib"),
            *words,
        ],
        "Silero VAD, over streams": [
            *(models.silero(), "--data", streams),
            *("--state", "state=stateN"),
        ],
    }
    for name, words in jobs.items():
        outputs = "-o", work / "w8.onnx", "--json", work / "result.json"
        measure.qanalyze("quantize", *words, "--scheme", "w8", *outputs)
        verdict = json.loads((work / "result.json").read_text())["verdict"]
        yield (
            name,
            f"{verdict['size_ratio']:.0%}",
            verdict["grade"],
            verdict["qsnr"],
            verdict["speedup"],
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        _smollm2(Path(work))
        measure.print_table(["`w8`", "size", "verdict", "dB", "speed"], _eight_bits(Path(work)))


if __name__ == "__main__":
    main()
