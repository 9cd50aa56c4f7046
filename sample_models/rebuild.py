"""Train the three sample models on scikit-learn's digits and write them beside this script.

Needs torch, which qanalyze itself does not: `pip install torch`, then `python rebuild.py`.
"""

import io
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional

FOLDER = Path(__file__).parent
TEST_SAMPLES = 360
CALIBRATION_SAMPLES = 128
TOKENS = 32


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(64, 256), nn.Linear(256, 128), nn.Linear(128, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.fc3(self.fc2(self.fc1(pixels).relu()).relu())


class ConvNorm(nn.Module):
    def __init__(self, before: int, after: int, size: int, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(before, after, size, padding=size // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(after)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Cnn(nn.Module):
    """A stem, an inverted residual block with a depthwise convolution, and a pooled head."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvNorm(1, 24, 3)
        self.expand = ConvNorm(24, 48, 1)
        self.depthwise = ConvNorm(48, 48, 3, groups=48)
        self.project = ConvNorm(48, 24, 1)
        self.head = ConvNorm(24, 96, 3)
        self.fc = nn.Linear(96, 10)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image).relu()
        x = x + self.project(functional.relu6(self.depthwise(self.expand(x).relu())))
        x = self.head(functional.max_pool2d(x, 2)).relu()
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.size = heads, width // heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        batch, tokens = x.shape[:2]
        query, key, value = (
            project(x).view(batch, tokens, self.heads, self.size).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attention = (query @ key.transpose(2, 3) / self.size**0.5 + mask).softmax(-1)
        mixed = (attention @ value).transpose(1, 2).reshape(batch, tokens, self.heads * self.size)
        x = self.norm1(x + self.out(mixed))
        return self.norm2(x + self.down(functional.gelu(self.up(x))))


class Transformer(nn.Module):
    """A BERT-like encoder with an additive padding mask, pooled over the real tokens."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.embed = nn.Embedding(129, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.block1, self.block2 = Block(width, 4), Block(width, 4)
        self.fc = nn.Linear(width, 10)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        real = attention_mask.float()
        mask = (1 - real[:, None, None, :]) * torch.finfo(torch.float32).min
        x = self.block2(self.block1(self.embed(input_ids), mask), mask)
        return self.fc((x * real[:, :, None]).sum(1) / real.sum(1, keepdim=True))


def tokenize(pixels: np.ndarray) -> dict[str, np.ndarray]:
    """One token for each inked pixel, naming its place and one of two shades. 0 is padding."""
    ids = np.zeros((len(pixels), TOKENS), np.int64)
    for row, image in zip(ids, pixels, strict=True):
        inked = np.flatnonzero(image >= 0.4)[:TOKENS]
        row[: len(inked)] = 1 + 2 * inked + (image[inked] >= 0.75)
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}


def train(model: nn.Module, inputs: list[Tensor], labels: Tensor, epochs: int = 15) -> None:
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(labels)).split(48)]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        functional.cross_entropy(model(*(x[batch] for x in inputs)), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def export(model: nn.Module, inputs: dict[str, Tensor], path: Path) -> None:
    axes = {name: {0: "batch"} for name in [*inputs, "logits"]}
    if isinstance(model, Transformer):
        axes |= {name: {0: "batch", 1: "tokens"} for name in inputs}
    written = io.BytesIO()
    torch.onnx.export(
        model,
        tuple(x[:2] for x in inputs.values()),
        written,
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes=axes,
        opset_version=17,
        do_constant_folding=not isinstance(model, Cnn),  # folding would remove BatchNormalization
        dynamo=False,
    )
    onnx.save(onnx.load_from_string(written.getvalue()), path)


def main() -> None:
    torch.set_num_threads(1)
    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32)
    training, test = train_test_split(
        np.arange(len(labels)), test_size=TEST_SAMPLES, stratify=labels, random_state=0
    )
    np.save(FOLDER / "digits_test_labels.npy", labels[test].astype(np.int64))
    for name, build, arrays in [
        ("digits_mlp", Mlp, {"pixels": pixels}),
        ("digits_cnn", Cnn, {"image": pixels.reshape(-1, 1, 8, 8)}),
        ("digits_transformer", Transformer, tokenize(pixels)),
    ]:
        torch.manual_seed(0)
        model = build()
        tensors = {key: torch.from_numpy(array[training]) for key, array in arrays.items()}
        train(model, list(tensors.values()), torch.from_numpy(labels[training]))
        export(model, tensors, FOLDER / f"{name}.onnx")
        for split, rows in [("calib", training[:CALIBRATION_SAMPLES]), ("test", test)]:
            part = {key: array[rows] for key, array in arrays.items()}
            np.savez_compressed(FOLDER / f"{name}_{split}.npz", **part)
        session = onnxruntime.InferenceSession(FOLDER / f"{name}.onnx")
        (logits,) = session.run(None, {key: array[test] for key, array in arrays.items()})
        print(f"{name}: {np.mean(logits.argmax(1) == labels[test]):.1%} correct on the test set")


if __name__ == "__main__":
    main()
