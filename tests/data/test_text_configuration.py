"""What the files beside a tokenizer decide: chat templates, the longest input and the pad token."""

import json

import numpy as np
import onnx
import pytest

from qanalyze.data import DataOptions, open_data
from qanalyze.data.hooks import ModelHooks
from qanalyze.errors import DataError
from qanalyze.folder.configuration import Configuration
from tests import kit
from tests.data.test_text import SIZE, TOKENS, feeds, ids, tokenizer
from tests.data.test_text_tables import SPECS, fed
from tests.kit import node, normal

TEMPLATE = (
    "{{ bos_token }} {% for message in messages %}\n"
    "  {% if message.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}\n"
    "{{ {'user': 'cat', 'assistant': 'dog'}[message.role] }} "
    "{% generation %}{{ message.content }} {% endgeneration %}\n"
    "{% endfor %}{% if add_generation_prompt %}dog{% endif %}"
)
CHAT = [{"role": "user", "content": "sat on"}, {"role": "assistant", "content": "a mat"}]


def opened(folder, source, files, is_decoder=False, stored=None, **options):
    file = tokenizer(folder, starts=True)
    file.write_text(json.dumps(json.loads(file.read_text()) | (stored or {})))
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    hooks = ModelHooks(file, lambda: is_decoder, configuration=Configuration((folder,)))
    return open_data(source, SPECS, DataOptions(**options), model=hooks)


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": TEMPLATE, "tokenizer_config.json": {"chat_template": "old"}},
        {"chat_template.json": {"chat_template": TEMPLATE}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": TEMPLATE}]}},
    ],
)
def test_a_chat_is_one_sample_in_the_model_s_template(tmp_path, files):
    shared = [{"from": "human", "value": "sat on"}, {"from": "gpt", "value": "a mat"}]
    records = [
        {"id": "a", "prompt": "the cat ran", "messages": CHAT},
        {"conversations": shared},
        CHAT,
    ]
    files = files | {"special_tokens_map.json": {"bos_token": {"content": "<s>"}}}
    data = opened(tmp_path, records, files, is_decoder=True)
    assert fed(data) == [ids("<s> cat sat on dog a mat")] * 3


@pytest.mark.parametrize(
    ("template", "turn", "message"),
    [
        (TEMPLATE, {"role": "system", "content": "a"}, "item 0 of the texts given: No system role"),
        (TEMPLATE, {"role": "user"}, "without a speaker or a text"),
        ("{{ messages.append(1) }}", CHAT[0], "unsafe"),
        ("{% for %}", CHAT[0], "template cannot be read"),
    ],
)
def test_a_chat_that_cannot_be_written_is_named(tmp_path, template, turn, message):
    with pytest.raises(DataError, match=message):
        opened(tmp_path, [[turn]], {"chat_template.jinja": template})


@pytest.mark.parametrize(
    ("tokenizer_config", "embedder", "config", "longest"),
    [
        ({}, {}, {}, 8),
        ({"model_max_length": 1e30}, {}, {"n_positions": 12}, 12),
        ({"model_max_length": 600}, {}, {}, 600),
        ({"model_max_length": 10}, {"max_seq_length": 14}, {"max_position_embeddings": 20}, 14),
        (
            {"model_max_length": 30},
            {},
            {"max_position_embeddings": 20, "model_type": "roberta"},
            18,
        ),
    ],
)
def test_the_longest_input_is_the_publisher_s(
    tmp_path, tokenizer_config, embedder, config, longest
):
    files = {"tokenizer_config.json": tokenizer_config, "config.json": config}
    files["sentence_bert_config.json"] = embedder
    data = opened(tmp_path, ["cat " * 700], files, stored={"truncation": {"max_length": 8}})
    assert fed(data) == [ids("<s>" + " cat" * (longest - 1))]


def test_a_window_fits_the_positions(tmp_path):
    data = opened(tmp_path, ["cat " * 20], {"config.json": {"n_positions": 9}}, is_decoder=True)
    assert list(map(len, fed(data))) == [9, 9, 5]


def test_the_model_s_own_table_limits_a_text_if_nothing_says(tmp_path):
    nodes = [node("Gather", "table input_ids", "e"), node("CumSum", "attention_mask one", "at")]
    nodes += [node("Gather", "positions at", "p"), node("Add", "e p", "y")]
    weights = {"table": normal(SIZE, 4), "positions": normal(12, 4), "one": np.array(1)}
    model = kit.model(nodes, {"input_ids": TOKENS, "attention_mask": TOKENS}, "y", weights)
    onnx.save(model, tmp_path / "model.onnx")
    tokenizer(tmp_path)
    found = feeds(tmp_path / "model.onnx", ["cat " * 40, "a dog"])
    assert [feed["input_ids"].size for feed in found] == [11, 2]


def test_the_pad_token_is_the_configuration_s(tmp_path):
    files = {"tokenizer_config.json": {"pad_token": "mat"}}
    assert fed(opened(tmp_path, ["cat", "a dog"], files, batch_size=2)) == [ids("<s> cat mat")]
