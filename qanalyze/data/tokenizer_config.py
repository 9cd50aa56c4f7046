"""What a model's configuration says of its text: the special tokens, and the longest input."""

from collections.abc import Mapping
from typing import Any

from qanalyze.folder.configuration import Configuration

_NO_LIMIT = 10**9
"""transformers writes 1e30 for a tokenizer that has no limit."""
_POSITIONS_AFTER_PADDING = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"),
    *("data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet"),
)
"""These models count positions from the pad token's id plus 1, so 514 rows hold 512 tokens."""


def special_tokens(configuration: Configuration) -> dict[str, str]:
    """The spelling of `pad_token`, `bos_token` and the like."""
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in configuration.record(name).items():
            token = value.get("content") if isinstance(value, Mapping) else value
            if key.endswith("_token") and isinstance(token, str):
                tokens[key] = token
    return tokens


def declared_length(configuration: Configuration) -> int | None:
    """The number of tokens to which sentence-transformers, or else transformers, cuts a text."""
    embedder = _length(configuration.record("sentence_bert_config.json").get("max_seq_length"))
    return embedder or _length(
        configuration.record("tokenizer_config.json").get("model_max_length")
    )


def position_count(configuration: Configuration) -> int | None:
    """The number of tokens that the model has positions for, if its config.json says."""
    config = configuration.record("config.json")
    if isinstance(config.get("text_config"), Mapping):  # as in CLIP, which also reads pictures
        config = config["text_config"]
    rows = _length(config.get("max_position_embeddings")) or _length(config.get("n_positions"))
    if rows and config.get("model_type") in _POSITIONS_AFTER_PADDING:
        pad = config.get("pad_token_id")
        return _length(rows - 1 - (pad if isinstance(pad, int) else 1))
    return rows


def _length(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 < value < _NO_LIMIT else None
