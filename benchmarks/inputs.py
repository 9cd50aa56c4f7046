"""The models' inputs, made from the labelled data sets and from text that ships with Python.

`Arrays` are keyed by input name, with the samples along axis 0. A smaller set is the start of a
larger one.
"""

import re
from importlib import metadata
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from benchmarks import datasets

Arrays = dict[str, np.ndarray]

MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_UNBATCHED = {"state", "sr", "conv_cache", "tra_cache", "inter_cache"}
"""Inputs whose first axis is no batch. Their samples are stacked along an extra axis."""


def feeds(file: Path) -> list[Arrays]:
    """The samples of a stacked .npz, each ready for `InferenceSession.run`."""
    arrays = dict(np.load(file))
    return [
        {k: np.asarray(v[i]) if k in _UNBATCHED else v[i : i + 1] for k, v in arrays.items()}
        for i in range(len(next(iter(arrays.values()))))
    ]


def documents(split: str) -> list[str]:
    """Paragraphs of Python's reference ("calib", "test"), or licences ("prose")."""
    if split == "prose":
        files = [f for name in ("numpy", "scipy", "pillow") for f in metadata.files(name) or ()]
        return sorted({f.read_text("utf-8") for f in files if f.name.startswith("LICENSE")})
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, so the split is by paragraph.
    unique = dict.fromkeys(p for key in sorted(topics) for p in topics[key].split("\n\n"))
    first = ["calib", "test"].index(split)
    return [p for i, p in enumerate(unique) if i // 20 % 2 == first]


def texts(split: str, count: int, shortest: int, longest: int) -> list[str]:
    """Runs of words from a split's documents."""
    words = [word for text in documents(split) for word in text.split() if re.search(r"\w", word)]
    random = _random(split)
    runs = []
    for _ in range(count):
        start = random.integers(len(words) - longest)
        runs.append(" ".join(words[start : start + random.integers(shortest, longest + 1)]))
    return runs


def passages(split: str, samples: int) -> Arrays:
    """Passages of varied length, padded to 128 tokens."""
    return _bert_tokens(texts(split, samples, 8, 100), 128)


def sentences(split: str, samples: int) -> Arrays:
    """Sentences of the STS benchmark. Samples 2n and 2n + 1 are pair n."""
    return _bert_tokens([text for pair in datasets.stsb(split) for text in pair[:2]][:samples], 64)


def sentence_pairs(split: str, samples: int) -> Arrays:
    """Pairs of the STS benchmark, each joined into one input."""
    return _bert_tokens([pair[:2] for pair in datasets.stsb(split)[:samples]], 64)


def reviews(split: str, samples: int) -> Arrays:
    """Sentences of SST-2."""
    arrays = _bert_tokens([text for text, _ in datasets.sst2(split)[:samples]], 32)
    return {name: arrays[name] for name in ("input_ids", "attention_mask")}


def openings(split: str, samples: int) -> Arrays:
    """The first 16 tokens of WikiText's paragraphs, for GPT-2."""
    encoded = tokenizer("distilbert/distilgpt2").encode_batch(datasets.wikitext(split)[:samples])
    ids = np.array([list(each.ids)[:16] for each in encoded], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def tokenizer(repository: str):
    """The tokenizer of a model on Hugging Face."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


def photographs(split: str, samples: int, name: str = "input") -> Arrays:
    """ImageNet's usual input: the middle 224×224 of an image whose short side is 256."""
    crops = []
    for file, _ in datasets.imagenet(split)[:samples]:
        square = ImageOps.fit(Image.open(file).convert("RGB"), (256, 256))
        crops.append(ImageOps.crop(square, 16))
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return {name: (_planes(crops) / 255 - mean) / std}


def scenes(split: str, samples: int) -> Arrays:
    """FastestDet's input. It is calibrated on ImageNet, so that all of COCO's images are unseen."""
    labelled = datasets.imagenet(split) if split == "calib" else datasets.coco()
    images = (Image.open(file).convert("RGB") for file, _ in labelled[:samples])
    stretched = [image.resize((352, 352), Image.Resampling.BILINEAR) for image in images]
    return {"input.1": _planes(stretched)[:, ::-1] / 255}


def portraits(split: str, samples: int, name: str, size: tuple[int, int], centred: bool) -> Arrays:
    """Crops around the heads of COCO's larger people, and then their mirror images.

    Pixels are in [-1, 1] if `centred`, and else in [0, 1].
    """
    crops = []
    for index, (file, objects) in enumerate(datasets.coco()):
        if (index % 4 == 0) != (split == "calib"):
            continue
        image = Image.open(file).convert("RGB")
        people = objects[(objects[:, 4] == 0) & (objects[:, 3] - objects[:, 1] >= 0.15)]
        for left, top, right, bottom in people[:, :4] * (image.size * 2):
            height, middle = 0.8 * (bottom - top), (left + right) / 2
            half = height * size[0] / size[1] / 2
            box = middle - half, top - 0.2 * height, middle + half, top + 0.8 * height
            crops.append(image.crop(box).resize(size))
    pixels = _planes([*crops, *map(ImageOps.mirror, crops)][:samples])
    return {name: (pixels - 127) / 128 if centred else pixels / 255}


def phrases(split: str, samples: int) -> list[str]:
    """A run of two or three words from each of WikiText's paragraphs, of 16 characters at most."""
    pattern = re.compile(r"(?<= )(?=[A-Za-z ]{10})[A-Za-z][A-Za-z ]{8,14}[a-z](?= )")
    matches = map(pattern.search, datasets.wikitext(split))
    return [match[0] for match in matches if match][:samples]


def printed_phrases(split: str, samples: int) -> Arrays:
    """`phrases`, printed small, blurred and noisy, at 48×256 in [-1, 1]."""
    random = _random(split)
    lines = np.zeros((samples, 3, 48, 256), np.float32)
    for index, text in enumerate(phrases(split, samples)):
        image = _printed(text, int(random.integers(11, 24)), random)
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.9)))
        image = image.resize((min(image.width * 48 // image.height, 256), 48))
        pixels = np.clip(np.asarray(image) + random.normal(0, 6, (48, image.width, 3)), 0, 255)
        lines[index, :, :, : image.width] = (pixels / 127.5 - 1).transpose(2, 0, 1)
    return {"x": lines}


def captioned(split: str, samples: int) -> list[tuple[Image.Image, np.ndarray]]:
    """ImageNet's images at 192×192 with one or two captions, and a box in pixels for each."""
    random, words, found = _random(split), cycle(phrases(split, 2 * samples)), []
    for file, _ in datasets.imagenet(split)[:samples]:
        image, boxes = ImageOps.fit(Image.open(file).convert("RGB"), (192, 192)), []
        for half, text in enumerate(islice(words, int(random.integers(1, 3)))):
            caption = _printed(text, int(random.integers(11, 18)), random)
            left = int(random.integers(max(192 - caption.width, 1)))
            top = 96 * half + int(random.integers(96 - caption.height))
            image.paste(caption, (left, top))
            boxes.append((left, top, left + caption.width, top + caption.height))
        found.append((image, np.array(boxes)))
    return found


def captioned_photographs(split: str, samples: int) -> Arrays:
    """The input of PaddleOCR's text detector."""
    return {"x": _planes([image for image, _ in captioned(split, samples)])[:, ::-1] / 127.5 - 1}


def text_lines(split: str, samples: int) -> Arrays:
    """Rendered lines of text at 48×192 in [-1, 1]. Every odd sample is upside down (class 1)."""
    random = _random(split)
    lines = np.zeros((samples, 3, 48, 192), np.float32)
    for index, text in enumerate(texts(split, samples, 1, 3)):
        font = ImageFont.load_default(int(random.integers(26, 40)))
        paper, ink = random.integers(170, 256, 3), random.integers(0, 90, 3)
        image = Image.new("RGB", (int(font.getlength(text)) + 12, 48), tuple(paper.tolist()))
        ImageDraw.Draw(image).text((6, 24), text, tuple(ink.tolist()), font, anchor="lm")
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.2)))
        image = image.resize((min(image.width, 192), 48)).rotate(180 * (index % 2))
        pixels = np.clip(np.asarray(image) + random.normal(0, 4, (48, image.width, 3)), 0, 255)
        lines[index, :, :, : image.width] = (pixels / 127.5 - 1).transpose(2, 0, 1)
    return {"x": lines}


def speech(model: Path, split: str, samples: int) -> Arrays:
    """Frames of speech and pauses, each with the state that the detector really had there."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    random = _random(split)
    state, rate = np.zeros((2, 1, 128), np.float32), np.array(16000, np.int64)
    frames, states = [], []
    recording = np.concatenate(datasets.speech(split))
    for second in np.array_split(recording, recording.size // datasets.SPEECH_RATE):
        wave = np.concatenate([second * random.uniform(0.2, 1), np.zeros(6000)])
        wave = (wave + random.normal(0, 0.003, wave.size)).astype(np.float32)
        for step, start in enumerate(range(0, wave.size - 576, 512)):
            frame = wave[start : start + 576]  # 512 new values after 64 of context
            if step % 5 == 4:
                frames.append(frame)
                states.append(state)
            _, state = session.run(None, {"input": frame[None], "state": state, "sr": rate})
        if len(frames) >= samples:
            break
    return {
        "input": np.stack(frames[:samples]),
        "state": np.stack(states[:samples]),
        "sr": np.full(samples, rate),
    }


def recordings(split: str, count: int) -> list[Arrays]:
    """Phrases between pauses, in Silero's frames: 64 values of context, and 512 new ones."""
    random, streams = _random(split), []
    for clip in datasets.speech(split)[:count]:
        wave = np.concatenate([np.zeros(8000), clip[: 3 * datasets.SPEECH_RATE], np.zeros(8000)])
        wave = (wave * random.uniform(0.2, 1) + random.normal(0, 0.003, wave.size)).astype("f4")
        frames = np.lib.stride_tricks.sliding_window_view(wave, 576)[::512]
        streams.append({"input": frames, "sr": np.array(16000)})
    return streams


def waveforms(split: str, samples: int) -> list[Arrays]:
    """wav2vec2's input: one to two seconds of speech, scaled to a mean of 0 and a variance of 1."""
    speech, random, clips = np.concatenate(datasets.speech(split)), _random(split), []
    for start in np.arange(samples) * 2 * datasets.SPEECH_RATE:
        wave = speech[start : start + int(random.uniform(1, 2) * datasets.SPEECH_RATE)]
        clips.append({"input_values": ((wave - wave.mean()) / wave.std())[None]})
    return clips


def spectra(split: str, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """GTCRN's frames of speech, clean and with noise at 5 dB. A sample is the last of 8 frames."""
    from scipy.signal import get_window, lfilter

    clean = np.concatenate(datasets.speech(split))
    noise = lfilter([1], [1, -0.9], _random(split).normal(size=clean.size))
    noisy = clean + noise * clean.std() / noise.std() / 10 ** (5 / 20)
    frames = np.lib.stride_tricks.sliding_window_view(np.stack([clean, noisy]), 512, axis=1)
    spectrum = np.fft.rfft(frames[:, ::256][:, : 8 * samples] * get_window("hann", 512) ** 0.5)
    parts = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    return tuple(parts.reshape(2, samples, 8, 257, 1, 2))


def noisy_speech(model: Path, split: str, samples: int) -> Arrays:
    """Frames of noisy speech, each with the caches that the float GTCRN really had there."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    caches = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs()[1:]}
    kept = []
    for frames in spectra(split, samples)[1]:
        for frame in frames:
            feed = {"mix": frame} | caches
            _, *following = session.run(None, caches | {"mix": frame[None]})
            caches = dict(zip(caches, following, strict=True))
        kept.append(feed)
    return {name: np.stack([feed[name] for feed in kept]) for name in kept[0]}


def _bert_tokens(texts: list, length: int) -> Arrays:
    """Texts or pairs, cut or padded to `length`. Our encoders all use BERT's uncased vocabulary."""
    cutting = tokenizer(MINILM_REPOSITORY)
    cutting.enable_truncation(length)
    encoded = cutting.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    padded = {k: np.array([getattr(e, v) for e in encoded], np.int64) for k, v in fields.items()}
    return {name: array[:, :length] for name, array in padded.items()}  # the tokenizer pads to 128


def _planes(images: list[Image.Image]) -> np.ndarray:
    return np.ascontiguousarray(np.array(images, np.float32).transpose(0, 3, 1, 2))


def _printed(text: str, size: int, random: np.random.Generator) -> Image.Image:
    font = ImageFont.load_default(size)
    paper, ink = random.integers(170, 256, 3), random.integers(0, 90, 3)
    image = Image.new("RGB", (int(font.getlength(text)) + 8, size * 3 // 2), tuple(paper.tolist()))
    ImageDraw.Draw(image).text((4, image.height / 2), text, tuple(ink.tolist()), font, anchor="lm")
    return image


def _random(split: str) -> np.random.Generator:
    return np.random.default_rng(["calib", "test", "prose"].index(split))
