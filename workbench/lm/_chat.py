"""Turning a conversation into text by a checkpoint's chat template, as transformers does.

A template is a program written by a stranger. It runs in Jinja's sandbox, and sees only plain JSON data.

Content and tool calls can be spelled in several ways, and most templates understand only one. Given another, they
write Python's notation, or nothing. So a template is first shown a sample, and each message is respelled if need be.
"""

import contextlib
import datetime
import functools
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from workbench._checks import describe
from workbench._extras import require

Message = Mapping[str, Any]
Json = dict[str, Any]

# Text that no user writes, and that escaping or a change of case leaves alone. It shows where a template puts a field.
MARK = "@@7150294863@@"
_EXAMPLE = '{"role": "user", "content": "Hi"}'
_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
_TEXT_PARTS = "text", "input_text", "output_text"
_SHORT_ID_LENGTH = 9  # Mistral's templates refuse any other
_SAMPLE_ID = "1" * _SHORT_ID_LENGTH
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "clock", "description": "Tells the time", "parameters": {"type": "object", "properties": {}}},
}


class _CallSpelling(NamedTuple):
    no_content: Json  # what stands for the text of a message that has only tool calls
    has_text_arguments: bool
    is_nested: bool  # whether the name and the arguments stand under "function"
    has_short_ids: bool

    def of(self, message: Json) -> Json:
        message = message | {"tool_calls": [self._call(each) for each in message["tool_calls"]]}
        if message.get("content"):
            return message
        return message | self.no_content if self.no_content else _without(message, "content")

    def id(self, given: object) -> object:
        if not self.has_short_ids or len(str(given)) == _SHORT_ID_LENGTH:
            return given
        return hashlib.sha256(str(given).encode()).hexdigest()[:_SHORT_ID_LENGTH]

    def _call(self, call: Json) -> Json:
        arguments = function_of(call).get("arguments")
        if not (self.has_text_arguments and isinstance(arguments, str)):
            arguments = _to_json(arguments_of(call)) if self.has_text_arguments else arguments_of(call)
        function = function_of(call) | {"arguments": arguments}
        if not self.is_nested:
            call = _without(call, "function") | function
        elif "function" in call:
            call = call | {"function": function}
        else:
            call = _without(call, "name", "arguments") | {
                "type": "function",
                "function": _without(function, "id", "type"),
            }
        return call | {"id": self.id(call["id"])} if "id" in call else call


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._special_tokens = source, special_tokens
        self._takes_content = functools.cache(self._try_content)
        self._call_spelling = functools.cache(self._find_call_spelling)

    def render(self, messages: Sequence[Message], variables: Mapping[str, object]) -> str:
        spelled = [self._spelled(each) for each in normalised(messages)]
        return self._run(spelled, _plain("a template's variables", variables))

    def render_unfinished(self, messages: Sequence[Message], variables: Mapping[str, object]) -> str:
        """The text up to the end of the last message's content."""
        *earlier, last = normalised(messages)
        text = self.render([*earlier, last | {"content": f"{text_of(last)}{MARK} "}], variables)
        before, found, after = text.rpartition(MARK)
        if not found:
            raise ValueError("the chat template leaves out the last message's text, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()  # the template trims

    def _run(self, messages: list[Json], variables: Mapping[str, object]) -> str:
        data = {"tools": None, "documents": None, **self._special_tokens, **variables, "messages": messages}
        environment = _environment()
        try:
            return str(_compiled(environment, self.source).render(data))
        except Exception as error:  # a template can raise whatever an expression can
            raise ValueError(f"the chat template failed on these messages: {error}") from None

    def _spelled(self, message: Json) -> Json:
        content = message.get("content")
        if isinstance(content, list | dict) and not self._takes_content(message["role"], _is_in_parts(content)):
            message = message | {"content": text_of(message)}
        if "tool_call_id" in message:
            message = message | {"tool_call_id": self._call_spelling(None, False, True).id(message["tool_call_id"])}
        if calls := message.get("tool_calls"):
            has_text_arguments = isinstance(function_of(calls[0]).get("arguments"), str)
            spelling = self._call_spelling("" if content == "" else None, has_text_arguments, "function" in calls[0])
            message = spelling.of(message)
        return message

    def _sample(self, messages: list[Json]) -> str:
        """Some templates refuse a system message, and some demand one."""
        for opening in ([], [{"role": "system", "content": "Hi"}]):
            with contextlib.suppress(ValueError):
                return self._run([*opening, *messages], {"tools": [_SAMPLE_TOOL], "add_generation_prompt": False})
        return ""

    def _try_content(self, role: str, is_in_parts: bool) -> bool:
        """Whether the template can write a list of text parts, or else JSON data, as the content of that role."""
        content = [{"type": "text", "text": MARK}] * 2 if is_in_parts else {"time": MARK}
        tried, question = {"role": role, "content": content}, {"role": "user", "content": "Hi"}
        samples: dict[str, list[Json]] = {
            "system": [tried, question],
            "user": [tried],
            "tool": [question, _sample_call(_SAMPLE_ID, {}), tried | {"tool_call_id": _SAMPLE_ID}],
        }
        text = self._sample(samples.get(role, [question, tried]))
        if is_in_parts:
            return text.count(MARK) == len(content) and f"'{MARK}'" not in text and f'"{MARK}"' not in text
        return f'"{MARK}"' in text

    def _find_call_spelling(self, no_content: str | None, has_text_arguments: bool, is_nested: bool) -> _CallSpelling:
        """The given spelling if the template writes it cleanly, and otherwise the first other one that it does."""
        question = {"role": "user", "content": "Hi"}
        usual_nones = self._sample([question, {"role": "assistant", "content": "Hi"}]).count("None")
        contents: list[Json] = [{"content": no_content}, {}, {"content": ""}, {"content": None}]
        choices = (has_text_arguments, not has_text_arguments), (is_nested, not is_nested), (False, True)
        for spelling in itertools.starmap(_CallSpelling, itertools.product(contents, *choices)):
            text = self._sample([question, spelling.of(_sample_call("call_1", {"zone": MARK}))])
            is_garbled = "'zone':" in text or '\\"zone' in text or text.count("None") > usual_nones
            if MARK in text and not is_garbled:
                return spelling
        return _CallSpelling({"content": ""}, has_text_arguments=False, is_nested=is_nested, has_short_ids=False)


def _sample_call(call_id: str, arguments: Json) -> Json:
    call = {"id": call_id, "type": "function", "function": {"name": "clock", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def text_of(message: Message) -> str:
    """The content of a normalised message as one string."""
    content = message.get("content", "")
    if _is_in_parts(content):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else _to_json(content)


def function_of(call: Json) -> Json:
    """The part of a tool call, or of a tool's description, that has its name."""
    function: Json = call.get("function", call)
    return function


def arguments_of(call: Json) -> Any:
    """OpenAI gives a tool call's arguments as JSON text, and transformers as an object."""
    arguments = function_of(call).get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the arguments of a call of {function_of(call)['name']} are not JSON: {error}") from None


def normalised(messages: Sequence[Message]) -> list[Json]:
    """Checked copies, without null fields, and with one name for parts, for tool calls and for reasoning."""
    if not isinstance(messages, list | tuple):
        raise TypeError(f"messages must be a list such as [{_EXAMPLE}], got {describe(messages)}")
    if not messages:
        raise ValueError(f"messages must hold at least one message, such as {_EXAMPLE}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"messages[{index}] must be a dict such as {_EXAMPLE}, got {describe(message)}")
    return [_normalised(f"messages[{index}]", each) for index, each in enumerate(_plain("messages", messages))]


def _normalised(name: str, given: Json) -> Json:
    message = {key: value for key, value in given.items() if value is not None}
    if calls := message.get("tool_calls") or message.pop("function_call", None):  # the second is OpenAI's older form
        message["tool_calls"] = [_checked_call(name, each) for each in (calls if isinstance(calls, list) else [calls])]
    else:
        message.pop("tool_calls", None)
    content = message.get("content")
    if message.get("role") == "tool" and "content" in given and not _is_in_parts(content):  # a result is any JSON
        message["content"] = content if isinstance(content, str | list | dict) else _to_json(content)
    elif isinstance(content, list):
        message["content"] = [_text_part(name, each) for each in content] or ""
    # A template would quietly write nothing for a missing key.
    has_content = "content" in message and (isinstance(content, str | list) or message.get("role") == "tool")
    if not (isinstance(message.get("role"), str) and (has_content or (calls and content is None))):
        raise ValueError(f'{name} needs text under "role" and "content", got {describe(given)}')
    reasoning = next((message[key] for key in _REASONING_FIELDS if key in message), None)
    if not isinstance(reasoning, str | None):
        raise ValueError(f"the reasoning of {name} must be text, got {describe(reasoning)}")
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _is_in_parts(content: object) -> bool:
    return isinstance(content, list) and bool(content) and all(map(_is_text_part, content))


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _text_part(name: str, part: Any) -> Json:
    if not (isinstance(part, str) or _is_text_part(part)):
        raise ValueError(f"{name} has a part that is not text, which this model cannot read: {describe(part)}")
    return {"type": "text", "text": part if isinstance(part, str) else part["text"]}


def _checked_call(name: str, call: Any) -> Any:
    function = function_of(call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f'each tool call of {name} needs a "function" with a "name", got {describe(call)}')
    return call


def _without(fields: Json, *names: str) -> Json:
    return {key: value for key, value in fields.items() if key not in names}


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
