"""Chats, and the model's template that writes one out as text, as transformers does it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn, Self

from qanalyze.data.text_records import text_lines
from qanalyze.data.tokenizer_config import special_tokens
from qanalyze.errors import DataError
from qanalyze.folder.configuration import Configuration

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
"""transformers' own tag, which marks the assistant's tokens and writes nothing."""


def is_chat(value: Any) -> bool:
    """Whether a value is a list of messages."""
    turns = value if isinstance(value, list | tuple) else ()
    return any(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in turns)


@dataclass(frozen=True)
class Chat:
    """Messages with a `role` and a `content`."""

    messages: list[dict[str, Any]]
    place: str
    """Where it is in the data, for errors."""
    tools: list[Any] | None = None

    @classmethod
    def of(cls, turns: Sequence[Any], place: str, tools: Any = None) -> Self:
        """Make a chat from OpenAI-style messages, or from ShareGPT's with `from` and `value`."""
        messages = [_message(turn, place) for turn in turns]
        return cls(messages, place, tools if isinstance(tools, list) else None)


def _message(turn: Any, place: str) -> dict[str, Any]:
    # Parquet gives every message the keys of all the others, with nulls under them.
    given = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, Mapping) else {}
    if "from" in given and "value" in given:
        speaker = str(given["from"]).lower()
        given = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": given["value"]}
    content = given.get("content", "" if "tool_calls" in given else None)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]  # OpenAI's parts, which may be pictures
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if "role" not in given or not isinstance(content, str):
        raise DataError(
            f'{place} has a message without a speaker or a text. Give each a "role" and a '
            '"content" of text, or a "from" and a "value".'
        )
    return given | {"role": str(given["role"]).strip().lower(), "content": content}


def chat_writer(configuration: Configuration, origin: str) -> Callable[[Chat], str]:
    """Make a function that writes a chat out as text, with its special tokens.

    The template is untrusted code, so it runs in jinja2's sandbox.
    """
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    source = _GENERATION_TAG.sub(
        lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3],
        _template(configuration, origin),
    )
    given = special_tokens(configuration) | {
        "add_generation_prompt": False,
        "documents": None,
        "raise_exception": _refuse,
        "strftime_now": datetime.now().strftime,
    }
    try:
        template = environment.from_string(source, given)
    except (TemplateError, RecursionError) as error:
        raise DataError(f"the model's chat template cannot be read: {error}.") from error

    def write(chat: Chat) -> str:
        try:
            return template.render(messages=chat.messages, tools=chat.tools)
        except Exception as error:  # a template can fail in any way that Python can
            raise DataError(
                f"the model's chat template fails on {chat.place}: {str(error).rstrip('.')}. "
                "Mend that chat, or remove it."
            ) from error

    return write


def _template(configuration: Configuration, origin: str) -> str:
    if (file := configuration.file("chat_template.jinja")) is not None:
        return "".join(text_lines(file))
    for name in ("chat_template.json", "tokenizer_config.json"):
        found = configuration.record(name).get("chat_template")
        if isinstance(found, list):  # several templates, each with a name
            named = (each for each in found if isinstance(each, Mapping))
            found = next((x.get("template") for x in named if x.get("name") == "default"), None)
        if isinstance(found, str):
            return found
    raise DataError(
        f"{origin} holds a chat, and the model has no chat template. Put its chat_template.jinja "
        "or tokenizer_config.json beside the tokenizer, or name a plain text with --column."
    )


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter as in transformers. jinja2's own would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
