"""Turning a conversation into text by a checkpoint's chat template, as transformers does.

A template is a program written by a stranger. It runs in Jinja's sandbox, and sees only plain JSON data.
"""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from workbench._checks import describe
from workbench._extras import require

Message = Mapping[str, Any]
_EXAMPLE = '{"role": "user", "content": "Hi"}'


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    data = {"tools": None, "documents": None, **_plain("a template's variables", variables)}
    data["messages"] = _plain("messages", _checked(messages))
    environment = _environment()
    try:
        return str(_compiled(environment, template).render(data))
    except Exception as error:  # a template can raise whatever an expression can
        raise ValueError(f"the chat template failed on these messages: {error}") from None


def _checked(messages: Sequence[Message]) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise TypeError(f"messages must be a list such as [{_EXAMPLE}], got {describe(messages)}")
    if not messages:
        raise ValueError(f"messages must hold at least one message, such as {_EXAMPLE}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"messages[{index}] must be a dict such as {_EXAMPLE}, got {describe(message)}")
        # A template would quietly write nothing for a missing key.
        has_content = isinstance(message.get("content"), str | list) or message.get("tool_calls")
        if not (isinstance(message.get("role"), str) and has_content):
            raise ValueError(f'messages[{index}] needs text under "role" and "content", got {describe(message)}')
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _plain(name: str, value: object) -> Any:
    """The sandbox cannot know which methods of other objects are safe to call."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} may hold only text, numbers, lists and dicts: {error}") from None


@functools.lru_cache(maxsize=8)
def _compiled(environment: Any, template: str) -> Any:
    return environment.from_string(template)


@functools.cache
def _environment() -> Any:
    extensions, sandbox = require("jinja2.ext", "lm"), require("jinja2.sandbox", "lm")

    class Generation(extensions.Extension):  # type: ignore[misc, name-defined]
        """Some templates mark the assistant's turns with this tag, which adds no text."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, extensions.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    return environment


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
