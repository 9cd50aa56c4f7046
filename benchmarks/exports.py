"""More kinds of model, exported once from PyTorch, each with a folder of real feeds.

`python -m benchmarks.exports` fills the cache. Exporting needs torch and transformers in the
interpreter that `benchmarks.cache.peer_python` names.
"""

import argparse
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets, inputs, measure, models
from benchmarks.cache import ROOT, cached, peer_python

SAMPLES = 4


def exported(name: str) -> tuple[Path, Path]:
    """The model file of an export, and its folder of feeds, one .npz each."""

    def make(folder: Path) -> None:
        folder.mkdir()
        measure.run(
            peer_python(), "-m", "benchmarks.exports", name, folder, _material(name, folder)
        )
        shutil.rmtree(folder / "material", ignore_errors=True)

    folder = cached(name, make)
    return folder / "model.onnx", folder / "feeds"


def by_optimum(name: str, source: str, task: str) -> Path:
    """The folder of Optimum's export, made by $QANALYZE_OPTIMUM_PYTHON or else by the peers'."""
    python = os.environ.get("QANALYZE_OPTIMUM_PYTHON", peer_python())
    command = python, "-m", "optimum.commands.optimum_cli", "export", "onnx"
    return cached(name, lambda folder: measure.run(*command, "-m", source, "--task", task, folder))


def to_float16(source: Path, path: Path) -> None:
    """Write a model with float16 weights, activations, inputs and outputs."""
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=False)
    model.save_model_to_file(str(path))


def _material(name: str, folder: Path) -> Path:
    """Raw inputs, made here so that the exporting interpreter needs no further packages."""
    if name.startswith(("dinov2", "mobilenet", "efficientnet")):
        return models.data("resnet18", "test", SAMPLES)
    path = folder / "material" / "inputs.npz"
    path.parent.mkdir()
    if name in ("whisper", "wav2vec2"):
        np.savez(path, *datasets.speech("test")[:SAMPLES])
    else:
        np.savez(path, *inputs.texts("test", SAMPLES, 12, 40))
    return path


def _write(module, feeds, outputs, axes, folder: Path) -> None:
    """Export `module`, whose arguments are the values of a feed in order, and save the feeds."""
    import torch

    torch.onnx.export(
        module.eval(),
        tuple(feeds[0].values()),
        folder / "model.onnx",
        input_names=list(feeds[0]),
        output_names=outputs,
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    (folder / "feeds").mkdir()
    for index, feed in enumerate(feeds):
        np.savez(folder / "feeds" / f"{index}.npz", **{k: v.numpy() for k, v in feed.items()})


def _module(model, forward):
    """`forward` as a torch module that owns `model`'s weights."""
    import torch

    class Wrapper(torch.nn.Module):
        def forward(self, *arguments):
            return forward(*arguments)

    wrapper = Wrapper()
    wrapper.model = model
    return wrapper


def _distilgpt2(folder: Path, material: Path) -> None:
    """A decoder that takes four new tokens and the key-value cache of those before them."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    source = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager").eval()
    tokenizer = AutoTokenizer.from_pretrained(source)
    parts = [f"{i}.{part}" for i in range(model.config.n_layer) for part in ("key", "value")]

    def step(ids, mask, positions, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        out = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return out.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    feeds = []
    for text in np.load(material).values():
        ids = torch.tensor([tokenizer(str(text))["input_ids"]])
        mask, positions = torch.ones_like(ids), torch.arange(ids.shape[1])[None]
        _, *past = step(ids[:, :-4], mask[:, :-4], positions[:, :-4])
        feed = {"input_ids": ids[:, -4:], "attention_mask": mask, "position_ids": positions[:, -4:]}
        feeds.append(feed | {f"past.{p}": x.detach() for p, x in zip(parts, past, strict=True)})
    axes = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {f"past.{part}": {0: "batch", 2: "past"} for part in parts}
    axes |= {f"present.{part}": {0: "batch", 2: "total"} for part in parts}
    _write(_module(model, step), feeds, ["logits", *(f"present.{p}" for p in parts)], axes, folder)


def _whisper(folder: Path, material: Path) -> None:
    from transformers import AutoFeatureExtractor, WhisperModel

    source = "openai/whisper-tiny"
    encoder = WhisperModel.from_pretrained(source, attn_implementation="eager").encoder
    extract = AutoFeatureExtractor.from_pretrained(source)
    feeds = [
        {"input_features": extract(wave, sampling_rate=16000, return_tensors="pt").input_features}
        for wave in np.load(material).values()
    ]
    _write_encoder(encoder, feeds, folder)


def _wav2vec2(folder: Path, material: Path) -> None:
    """From a waveform of any length to the scores of letters."""
    import torch
    from transformers import Wav2Vec2ForCTC

    source = "facebook/wav2vec2-base-960h"
    model = Wav2Vec2ForCTC.from_pretrained(source, attn_implementation="eager")
    waves = (torch.from_numpy(wave) for wave in np.load(material).values())
    feeds = [{"input_values": ((wave - wave.mean()) / wave.std())[None]} for wave in waves]
    axes = {"input_values": {0: "batch", 1: "length"}, "logits": {0: "batch", 1: "frames"}}
    _write(_module(model, lambda x: model(x).logits), feeds, ["logits"], axes, folder)


def _dinov2(folder: Path, material: Path) -> None:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    images = torch.from_numpy(np.load(material)["input"])
    _write_encoder(model, [{"pixel_values": image[None]} for image in images], folder)


def _from_timm(folder: Path, material: Path, source: str) -> None:
    import timm
    import torch

    model = timm.create_model(source, pretrained=True)
    feeds = [
        {"pixel_values": image[None]} for image in torch.from_numpy(np.load(material)["input"])
    ]
    _write(model, feeds, ["logits"], {n: {0: "batch"} for n in ("pixel_values", "logits")}, folder)


def _write_encoder(model, feeds, folder: Path) -> None:
    axes = {name: {0: "batch"} for name in [*feeds[0], "last_hidden_state"]}
    module = _module(model, lambda x: model(x).last_hidden_state)
    _write(module, feeds, ["last_hidden_state"], axes, folder)


def _whisper_decoder(folder: Path, material: Path) -> None:
    """Whisper's decoder without a cache, which gives the scores of the next token alone."""
    import torch
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny", attn_implementation="eager"
    )

    def step(ids, sound):
        mask = torch.ones_like(ids)  # without one, transformers runs an operator that ONNX lacks
        out = model.model.decoder(ids, mask, encoder_hidden_states=sound, use_cache=False)
        return model.proj_out(out.last_hidden_state[:, -1])

    feed = {"input_ids": torch.arange(4)[None], "encoded": torch.zeros(1, 1500, 384)}
    _write(_module(model, step), [feed], ["logits"], {"input_ids": {1: "tokens"}}, folder)


def _text_model(
    folder: Path, material: Path, source: str, kind: str, names: tuple[str, ...]
) -> None:
    """A model from tokens to logits. `kind` names its class in transformers."""
    import transformers

    model = getattr(transformers, kind).from_pretrained(source, attn_implementation="eager")
    model.config.use_cache = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    encoded = (tokenizer(str(text), return_tensors="pt") for text in np.load(material).values())
    feeds = [{name: each[name] for name in names} for each in encoded]
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    axes["logits"] = axes["input_ids"] if kind == "AutoModelForCausalLM" else {0: "batch"}
    module = _module(model, lambda *x: model(**dict(zip(names, x, strict=True))).logits)
    _write(module, feeds, ["logits"], axes, folder)


def _lstm(folder: Path, material: Path) -> None:
    """A two-layer bidirectional LSTM, trained here to read digits row by row."""
    import torch
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    rows = (pixels / 16).float().reshape(-1, 8, 8)
    lstm = torch.nn.LSTM(8, 48, 2, batch_first=True, bidirectional=True)
    head = torch.nn.Linear(96, 10)
    module = _module(torch.nn.ModuleList([lstm, head]), lambda x: head(lstm(x)[0].mean(1)))
    optimizer = torch.optim.Adam(module.parameters(), 5e-3)
    for _ in range(300):
        batch = torch.randint(SAMPLES, len(rows), (48,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(rows[batch]), labels[batch]).backward()
        optimizer.step()
    axes = {"rows": {0: "batch", 1: "steps"}, "logits": {0: "batch"}}
    _write(module, [{"rows": x[None]} for x in rows[:SAMPLES]], ["logits"], axes, folder)


def _fp16(folder: Path, material: Path) -> None:
    """The sample CNN in float16."""
    to_float16(ROOT / "sample_models" / "digits_cnn.onnx", folder / "model.onnx")
    (folder / "feeds").mkdir()
    images = np.load(ROOT / "sample_models" / "digits_cnn_test.npz")["image"].astype(np.float16)
    for index in range(SAMPLES):
        np.savez(folder / "feeds" / f"{index}.npz", image=images[index : index + 1])


EXPORTS = {
    "distilgpt2": _distilgpt2,
    "whisper": _whisper,
    "dinov2": _dinov2,
    "mobilenet": partial(_from_timm, source="mobilenetv3_large_100.ra_in1k"),
    "lstm": _lstm,
    "fp16": _fp16,
}
"""One of each kind of model."""
_OTHER_EXPORTS = {
    "whisper_decoder": _whisper_decoder,
    "wav2vec2": _wav2vec2,
    "efficientnet": partial(_from_timm, source="efficientnet_b0.ra_in1k"),
    "mobilenet_v2": partial(_from_timm, source="mobilenetv2_100.ra_in1k"),
    "mobilenet_small": partial(_from_timm, source="mobilenetv3_small_100.lamb_in1k"),
    "sentiment": partial(
        _text_model,
        source="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        kind="AutoModelForSequenceClassification",
        names=("input_ids", "attention_mask"),
    ),
    "reranker": partial(
        _text_model,
        source="cross-encoder/ms-marco-MiniLM-L6-v2",
        kind="AutoModelForSequenceClassification",
        names=("input_ids", "attention_mask", "token_type_ids"),
    ),
    "distilgpt2_uncached": partial(
        _text_model,
        source="distilbert/distilgpt2",
        kind="AutoModelForCausalLM",
        names=("input_ids", "attention_mask"),
    ),
}


def main() -> None:
    exporters = EXPORTS | _OTHER_EXPORTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=exporters, help="export one in this process")
    parser.add_argument("paths", nargs="*", type=Path, help="its folder and raw inputs")
    arguments = parser.parse_args()
    if arguments.name:
        exporters[arguments.name](*arguments.paths)
        return
    for name in exporters:
        print(*exported(name), flush=True)


if __name__ == "__main__":
    main()
