"""SmolLM2 with the weights that llama.cpp's quantizer gives it, as a float ONNX model.

It needs the package `gguf`, and llama.cpp's programs on the PATH.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import measure

_LAYER = re.compile(r"/model/layers\.(\d+)/\w+/(\w+)_proj/MatMul")
_NORM = re.compile(r"model\.layers\.(\d+)\.(input|post_attention)_layernorm\.weight")
_PARTS = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
_PARTS |= {"gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"}
_PARTS |= {"input": "attn_norm", "post_attention": "ffn_norm"}
_HEAD_SIZE = 64


def quantized(source: Path, text: Path, kind: str, path: Path) -> int:
    """Write that model to `path`, and give the bytes of llama.cpp's own file."""
    import gguf

    model = onnx.load(source)
    tensors = _by_gguf_name(model)
    with tempfile.TemporaryDirectory() as work:
        whole, matrix, small = (Path(work, f"{name}.gguf") for name in ("float", "matrix", "small"))
        _write(source.parent, tensors, whole)
        measure.run("llama-imatrix", "-m", whole, "-f", text, "-c", 256, "-o", matrix)
        measure.run("llama-quantize", "--imatrix", matrix, whole, small, kind)
        for stored in gguf.GGUFReader(small).tensors:
            values = gguf.dequantize(stored.data, stored.tensor_type).astype(np.float32)
            if stored.name.startswith("blk") and values.ndim == 2:
                values = _reordered(stored.name, values, 1).T
            tensor = tensors[stored.name]
            tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(values), tensor.name))
        onnx.save(model, path)
        return small.stat().st_size


def _by_gguf_name(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    found = {
        "token_embd.weight": stored["model.embed_tokens.weight"],
        "output_norm.weight": stored["model.norm.weight"],
    }
    layers = ((_LAYER.fullmatch(node.name), node.input[-1:]) for node in model.graph.node)
    for match, names in (*layers, *((_NORM.fullmatch(name), [name]) for name in stored)):
        if match:
            found[f"blk.{match[1]}.{_PARTS[match[2]]}.weight"] = stored[names[0]]
    return found


def _reordered(name: str, matrix: np.ndarray, pair_axis: int) -> np.ndarray:
    """llama.cpp rotates neighbouring channels of a head, where the export rotates its halves.

    `pair_axis` is 0 to go from the export's order to llama.cpp's, and 1 to go back.
    """
    if not name.endswith(("attn_q.weight", "attn_k.weight")):
        return matrix
    sides = [_HEAD_SIZE // 2] * 2
    sides[pair_axis] = 2
    return matrix.reshape(-1, *sides, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def _write(folder: Path, tensors: dict[str, onnx.TensorProto], path: Path) -> None:
    import gguf

    config, tokenizer = (
        json.loads((folder / name).read_text("utf-8")) for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    for name, tensor in tensors.items():
        values = numpy_helper.to_array(tensor)
        if name.startswith("blk") and values.ndim == 2:
            values = _reordered(name, values.T, 0)
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
