"""The layouts in which data sets hold a document, a conversation or a completion."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench._checks import describe, is_integer
from workbench.lm._chat import Json, Message, function_of


class Document(NamedTuple):
    content: Any  # text or token ids
    origin: str  # for error messages


class Conversation(NamedTuple):
    messages: list[Message]
    variables: Json  # for the chat template, such as its tools
    origin: str


class Completion(NamedTuple):
    """Text of which only the second part is to be learnt."""

    prompt: str
    completion: str
    origin: str


class Instruction(Conversation):
    """One question and its answer, which a model without a chat template learns as a completion."""


Item = Document | Conversation | Completion


def is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return (isinstance(first, Mapping) and "role" in first) or is_sharegpt_message(first)


def is_sharegpt_message(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("from"), str) and "value" in value


def as_item(value: Any, origin: str) -> Item:
    value = _plain(value)
    if is_conversation(value):
        return Conversation(_messages(value, origin), {}, origin)
    if isinstance(value, str | list | tuple) or hasattr(value, "shape"):
        return Document(value, origin)
    if not isinstance(value, Mapping):
        raise ValueError(f"{origin} must be a text, a list of messages or a record, got {describe(value)}")
    fields = {str(key).strip().lower(): each for key, each in _plain(dict(value)).items() if each is not None}
    for key in ("messages", "conversations", "conversation"):
        if is_conversation(messages := _parsed(fields.get(key))):
            return _in_context(Conversation, _messages(messages, origin), fields, origin)
    prompt, completion = _text(fields.get("prompt")), _text(fields.get("completion"))
    if isinstance(prompt, str) and isinstance(completion, str):
        if not (fields.get("system") or _variables(fields, origin)):
            return Completion(prompt, completion, origin)
        return _in_context(Instruction, _exchange(prompt, completion), fields, origin)
    if all(isinstance(each, str) or is_conversation(each) for each in (prompt, completion)):
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _messages(prompt, origin)
        learnt = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        messages = [*({**each, "weight": 0} for each in given), *_messages(learnt, origin)]
        return _in_context(Conversation, messages, fields, origin)
    if isinstance(text := _text(fields.get("text")), str):
        return Document(text, origin)
    if "instruction" in fields:
        return _alpaca(fields, origin)
    raise ValueError(
        f'{origin} must have a string as "text", or a list as "messages", or "prompt" and "completion", or '
        f'"instruction" and "output"; got {describe(value)}'
    )


def _alpaca(fields: Json, origin: str) -> Conversation:
    """Dolly's records are alike, with "context" and "response"."""
    details, answer = fields.get("input", fields.get("context", "")), fields.get("output", fields.get("response"))
    texts = [_text(each) for each in (fields["instruction"], details, answer)]
    if not all(isinstance(each, str) for each in texts):
        raise ValueError(
            f'{origin} must have strings as "instruction", "output" and any "input"; got {describe(fields)}'
        )
    history = _parsed(fields.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
        raise ValueError(f'{origin} must have pairs of a question and an answer as "history", got {describe(history)}')
    last = "\n\n".join(each for each in texts[:2] if each.strip()), texts[2]
    messages = [message for pair in (*history, last) for message in _exchange(*pair)]
    return _in_context(Conversation if history else Instruction, messages, fields, origin)


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _in_context(kind: type[Conversation], messages: list[Message], fields: Json, origin: str) -> Conversation:
    """The messages with the record's system message and tools."""
    if system := fields.get("system") or fields.get("system_prompt"):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0].get("content") != system:
            raise ValueError(f'{origin} has one system message as "system", and another among its messages')
    return kind(messages, _variables(fields, origin), origin)


def _variables(fields: Json, origin: str) -> Json:
    variables = _parsed(fields.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise ValueError(f'{origin} must have an object as "chat_template_kwargs", got {describe(variables)}')
    if tools := _parsed(fields.get("tools") or fields.get("functions")):
        functions = [function_of(each) if isinstance(each, dict) else None for each in _listed(tools)]
        if not all(isinstance(each, dict) for each in functions):
            raise ValueError(f'{origin} must have a list of JSON schemas as "tools", got {describe(tools)}')
        tools = [each if "function" in each else {"type": "function", "function": each} for each in _listed(tools)]
        variables = variables | {"tools": tools}
    return variables | {"documents": fields["documents"]} if fields.get("documents") else variables


def _messages(values: list[Any], origin: str) -> list[Message]:
    messages: list[Message] = []
    for value in values:
        if is_sharegpt_message(value):
            role = {"human": "user", "gpt": "assistant"}.get(value["from"], value["from"])
            others = {key: each for key, each in value.items() if key not in ("from", "value")}
            messages.append({**others, "role": role, "content": value["value"]})
        elif isinstance(value, Mapping) and isinstance(value.get("role"), str):
            messages.append({**value, "role": value["role"].strip().lower()})
        else:
            raise ValueError(f'{origin}: each message must have a "role" and a "content", got {describe(value)}')
    return messages


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> Any:
    """A spreadsheet saves the answer 4 as a number."""
    return str(value) if is_integer(value) else value


def _parsed(value: Any) -> Any:
    """A table holds a list or an object as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _plain(value: Any) -> Any:
    """pandas gives NaN for an empty cell, and Parquet's lists as arrays of objects."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and math.isnan(value) else value
