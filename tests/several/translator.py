"""A tiny encoder-decoder with Optimum's names, and the plain loop that is the tests' oracle."""

import json

import numpy as np
import onnx
import onnxruntime as ort

from tests import kit
from tests.kit import node, normal

WIDTH, END, LONGEST = 32, 1, 10
WORDS = ["<start>", "<end>", *(f"w{index}" for index in range(38))]
CACHES = {"decoder": "past", "encoder": "source"}
IDS, STATES = (np.int64, ["batch", "tokens"]), ["batch", "source", WIDTH]
PAST = {f"past_key_values.0.{k}.key": ["batch", 1, axis, WIDTH] for k, axis in CACHES.items()}
PRESENT = [f"present.0.{kind}.key" for kind in CACHES]
WEIGHTS = {
    "table": normal(len(WORDS), WIDTH, seed=1),
    **{name: normal(WIDTH, WIDTH, seed=at) / 4 for at, name in enumerate(("own", "cross"), 2)},
    "head": normal(WIDTH, len(WORDS), seed=4),
    "one": np.array([1]),
}


def step(tag, *, has_past):
    """Its state is the last token's vector, and the means of both caches."""
    nodes = [
        node("Gather", "table input_ids", f"{tag}e"),
        node("MatMul", f"{tag}e own", f"{tag}k"),
        node("Unsqueeze", f"{tag}k one", f"{tag}new"),
    ]
    past, cached = PAST
    keys, cross = f"{tag}keys", f"{tag}cross_keys"
    nodes.append(node("Concat", [*[past] * has_past, f"{tag}new"], keys, axis=2))
    if has_past:
        nodes.append(node("Identity", cached, cross))
    else:
        nodes.append(node("MatMul", "encoder_hidden_states cross", f"{tag}c"))
        nodes.append(node("Unsqueeze", f"{tag}c one", cross))
    nodes += [node("ReduceMean", x, f"{x}_mean", axes=[2], keepdims=0) for x in (keys, cross)]
    nodes += [
        node("Sum", f"{tag}e {keys}_mean {cross}_mean {cross}_mean", f"{tag}h"),
        node("MatMul", f"{tag}h head", f"{tag}logits"),
    ]
    if has_past:  # as in Optimum's merged decoder, where this output is only a placeholder
        nodes.append(node("Sub", f"{cross} {cross}", cross := f"{tag}placeholder"))
    return nodes, [f"{tag}logits", keys, cross]


def decoder(inputs, *, has_past):
    nodes, outputs = step("", has_past=has_past)
    kept = PRESENT[:1] if has_past else PRESENT
    nodes += [node("Identity", [x], [y]) for x, y in zip(outputs[1:], kept, strict=False)]
    return kit.model(nodes, inputs, " ".join(["logits", *kept]), WEIGHTS)


def merged_decoder():
    branches = {}
    for key, has_past in (("then_branch", True), ("else_branch", False)):
        nodes, outputs = step(key[:4], has_past=has_past)
        branches[key] = kit.graph(nodes, {}, " ".join(outputs), name=key)
    inputs = {"input_ids": IDS, "encoder_hidden_states": STATES, **PAST}
    inputs["use_cache_branch"] = np.bool_, [1]
    choice = node("If", "use_cache_branch", ["logits", *PRESENT], **branches)
    return kit.model([choice], inputs, " ".join(["logits", *PRESENT]), WEIGHTS)


def encoder(noise=0.0):
    nodes = [node("Gather", "table input_ids", "e"), node("MatMul", "e w", "last_hidden_state")]
    weight = normal(WIDTH, WIDTH, seed=5) / 4 + noise * normal(WIDTH, WIDTH, seed=6)
    weights = {"table": WEIGHTS["table"], "w": weight}
    return kit.model(nodes, {"input_ids": IDS}, "last_hidden_state", weights)


def write(folder, *, merged=True):
    models = {"encoder_model": encoder(), "decoder_model_merged": merged_decoder()}
    if not merged:
        first = decoder({"input_ids": IDS, "encoder_hidden_states": STATES}, has_past=False)
        later = decoder({"input_ids": IDS, **PAST}, has_past=True)
        models = {
            "encoder_model": encoder(),
            "decoder_model": first,
            "decoder_with_past_model": later,
        }
    folder.mkdir(exist_ok=True)
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}}
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    tokenizer["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    config = {"decoder_start_token_id": 0, "eos_token_id": END, "max_target_positions": LONGEST}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[2:], random.integers(2, 6))) for _ in range(count)]


def translate(folder, sentences):
    """Greedy decoding in plain onnxruntime. Each output is a list of tokens."""
    sessions = {file.stem: ort.InferenceSession(file) for file in folder.glob("*.onnx")}
    first = sessions.get("decoder_model_merged") or sessions["decoder_model"]
    later, outputs = sessions.get("decoder_with_past_model", first), []
    for sentence in sentences:
        ids = np.array([[WORDS.index(word) for word in sentence.split()]])
        feed = dict.fromkeys(PAST, np.zeros((1, 1, 0, WIDTH), np.float32))
        (feed["encoder_hidden_states"],) = sessions["encoder_model"].run(None, {"input_ids": ids})
        tokens = [0]
        while tokens[-1] != END and len(tokens) < LONGEST:
            is_later = len(tokens) > 1
            session = later if is_later else first
            feed |= {"input_ids": np.array([tokens[-1:]]), "use_cache_branch": np.array([is_later])}
            logits, *caches = session.run(
                None, {x.name: feed[x.name] for x in session.get_inputs()}
            )
            feed |= dict(zip(PAST, caches[: 1 if is_later else 2], strict=False))
            tokens.append(int(logits[0, -1].argmax()))
        outputs.append([token for token in tokens[1:] if token != END])
    return outputs
