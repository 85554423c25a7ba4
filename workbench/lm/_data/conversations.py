"""From a conversation to examples in which only the assistant's answers are targets.

The ids before an answer are those that `encode_chat` gives for the messages before it, and so those that `generate`
would read. Answers share one example for as long as each prompt continues the one before it.
"""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.lm import _chat
from workbench.lm._chat import MARK, Json
from workbench.lm._data.corpus import Example
from workbench.lm._data.records import Conversation
from workbench.lm.tokenizer import Tokenizer

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "developer": "system",
}
_THINK, _END_THINK = "<think>", "</think>"


class _Turn(NamedTuple):
    prompt: np.ndarray
    answer: np.ndarray


def examples_of(conversation: Conversation, tokenizer: Tokenizer) -> list[Example]:
    messages = _chat.normalised([_with_usual_role(each) for each in conversation.messages])
    answers = _answers(messages)
    if not answers:
        return []
    writer = _Writer(tokenizer, conversation.variables)
    writer.require_prompts_whole(messages, answers)
    try:
        return list(_examples(writer, messages, answers, abridges=True))
    except ValueError:
        # Either abridging misled the template, or this raises the error again, about the real messages.
        return list(_examples(writer, messages, answers, abridges=False))


def _with_usual_role(message: _chat.Message) -> Json:
    role = message["role"].strip().lower()
    if role not in ("function_call", "tool_call"):
        return {**message, "role": _ROLES.get(role, role)}
    # ShareGPT gives tool calls a role of their own.
    calls = message.get("content")
    try:
        calls = json.loads(calls) if isinstance(calls, str) else calls
    except (ValueError, RecursionError) as error:
        raise ValueError(f'a message with the role "{role}" must hold JSON: {error}') from None
    return {**message, "role": "assistant", "content": None, "tool_calls": calls}


def _answers(messages: Sequence[Json]) -> list[int]:
    """Which messages are learnt."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
    if not replies:
        raise ValueError('no message with the role "assistant" answers another, so there is nothing to learn')
    for index, message in enumerate(messages):
        if message.get("weight", 1) not in (0, 1):
            raise ValueError(f"the weight of messages[{index}] must be 0 or 1, got {message['weight']!r}")
        if index > replies[-1] and message["role"] not in ("system", "user", "tool"):
            raise ValueError(f"messages[{index}] would be left out: its role is {message['role']!r}, not 'assistant'")
    return [index for index in replies if messages[index].get("weight", 1)]


def _examples(writer: "_Writer", messages: list[Json], answers: list[int], *, abridges: bool) -> Iterator[Example]:
    """Rendering every prompt whole takes quadratic time.

    So with `abridges`, a turn is written after only the opening messages and the previous answer, and each example is
    then compared once with its last turn, written whole.
    """

    def example(turns: list[_Turn], last: int) -> Example:
        pieces = [ids for turn in turns for ids in turn]
        ids = np.concatenate(pieces)
        if abridges and len(turns) > 1 and last > answers[1]:
            whole = writer.turn(messages[:last], messages[last], last)
            if not np.array_equal(ids, np.concatenate(whole)):
                raise ValueError("the chat template looks further back than one turn")
        return ids, np.repeat(np.resize([False, True], len(pieces)), [len(each) for each in pieces])

    opening, previous = messages[: answers[0]], answers[0]
    first = latest = writer.turn(opening, messages[previous], previous)
    turns = [first]  # those of the example so far; each later prompt is only the part that is new
    for index in answers[1:]:
        known = np.concatenate([(first if abridges else latest).prompt, latest.answer])
        context = opening + messages[previous:index] if abridges else messages[:index]
        latest = writer.turn(context, messages[index], index)
        if np.array_equal(latest.prompt[: len(known)], known):
            turns.append(_Turn(latest.prompt[len(known) :].copy(), latest.answer))
        else:
            # The template rewrites earlier turns (Qwen3's drops their reasoning), or their tokens merge otherwise.
            yield example(turns, previous)
            if len(context) < index:
                latest = writer.turn(messages[:index], messages[index], index)
            turns = [latest]
        previous = index
    yield example(turns, previous)


class _Writer:
    """Writes the prompts and answers of one conversation, and checks them against its messages."""

    def __init__(self, tokenizer: Tokenizer, variables: Json) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._template = tokenizer._template(has_tools=variables.get("tools") is not None)

    def turn(self, context: list[Json], answer: Json, index: int) -> _Turn:
        prompt = self._prompt(context)
        reply = self._reply(prompt, context, answer)
        if _left_out(answer, reply):
            reply = self._verbatim_reply(prompt, context, answer)
        if missing := _left_out(answer, reply):
            raise ValueError(
                f"the chat template leaves out the {missing} of messages[{index}], so that cannot be learnt. "
                'Write it into the "content" or remove it, or assign another template to model.tokenizer.chat_template'
            )
        ids = self._tokenizer._encode_after(prompt, reply, is_reply=True)
        return _Turn(self._tokenizer._encode(prompt, add_start=False), ids)

    def require_prompts_whole(self, messages: list[Json], answers: list[int]) -> None:
        """Each message that is not learnt must reach the last prompt, or at least the prompt that follows it."""
        learnt = set(answers)
        marked = [each if index in learnt else _marked(each, index) for index, each in enumerate(messages)]
        text = self._prompt(marked[: answers[-1]])
        found = set(text.split(MARK))
        for index in sorted(set(range(answers[-1])) - learnt):
            missing = set(_labels(messages[index], index)) - found
            following = next(each for each in answers if each > index) if missing else None
            if missing and missing - set(self._prompt(marked[:following]).split(MARK)):
                role = messages[index]["role"]
                raise ValueError(
                    f"the chat template leaves out all or part of messages[{index}], with the role {role!r}"
                )
        for tool in self._variables.get("tools") or ():
            if not _shows(text, name := _chat.function_of(tool).get("name", "")):
                raise ValueError(f'the chat template leaves out the record\'s "tools", such as {name!r}')

    def _prompt(self, context: list[Json]) -> str:
        return self._template.render(context, self._variables | {"add_generation_prompt": True})

    def _answered(self, context: list[Json], answer: Json) -> str:
        return self._template.render([*context, answer], self._variables | {"add_generation_prompt": False})

    def _verbatim_reply(self, prompt: str, context: list[Json], answer: Json) -> str:
        """For a template that cuts the answer: many trim its indentation, and DeepSeek-R1's drops its reasoning."""
        text, reasoning = _significant(_chat.text_of(answer)), answer.get("reasoning_content", "").strip()
        knows_tags = any(tag in self._template.source for tag in (_THINK, _END_THINK))
        stand_in = answer | {"content": MARK}
        if knows_tags and not _shows(self._reply(prompt, context, stand_in), reasoning):
            text = f"{_THINK}\n{reasoning}\n{_END_THINK}\n\n{text}"
        if prompt.rstrip().endswith(_THINK) and text.startswith(_THINK):
            text = text.removeprefix(_THINK).lstrip()
        return self._reply(prompt, context, stand_in).replace(MARK, text)

    def _reply(self, prompt: str, context: list[Json], answer: Json) -> str:
        """What the template writes for the answer after the prompt, including the token that ends the turn."""
        if (answered := self._answered(context, answer)).startswith(prompt):
            return answered[len(prompt) :]
        # The prompt changes once it is answered, as when Mistral's template puts the system message in the last
        # question. So only what follows the question's own text is compared.
        question = f"{MARK}0{MARK}"
        context = [*context[:-1], context[-1] | {"content": _chat.text_of(context[-1]) + question}]
        _, found, cue = self._prompt(context).rpartition(question)
        turn = self._answered(context, answer).rpartition(question)[2]
        if found and turn.startswith(cue):
            return turn[len(cue) :]
        # Or the prompt begins the answer for the model, as DeepSeek-R1's does with <think>.
        plain = self._answered(context, {"role": "assistant", "content": MARK}).rpartition(question)[2]
        header = plain.partition(MARK)[0]
        if found and cue.startswith(header) and turn.startswith(header):
            reply, begun = turn[len(header) :], cue[len(header) :].strip()
            return reply.removeprefix(begun).lstrip() if begun and reply.startswith(begun) else reply
        raise ValueError(
            f"the chat template asks for an answer with {cue!r:.120}, but writes this one as "
            f'{turn!r:.120}. If it has a switch for thinking, set it in "chat_template_kwargs"'
        )


def _labels(message: Json, index: int) -> list[str]:
    """A name for the message's text, if it has any, and one for each of its tool calls."""
    calls = [f"{index}.{number}" for number in range(len(message.get("tool_calls", ())))]
    return [str(index), *calls] if _chat.text_of(message).strip() else calls


def _marked(message: Json, index: int) -> Json:
    """With its labels at the end of its texts, so that a like text in another message cannot be taken for them."""
    labels = [f"{MARK}{each}{MARK}" for each in _labels(message, index)]
    marked = dict(message)
    if text := _chat.text_of(message).strip():
        content = text + labels.pop(0)
        marked["content"] = content if isinstance(message["content"], str) else [content]
    if labels:
        marked["tool_calls"] = [
            call | {"function": _chat.function_of(call) | {"name": label}}
            for call, label in zip(message["tool_calls"], labels, strict=True)
        ]
    return marked


def _left_out(answer: Json, reply: str) -> str | None:
    text = _significant(_chat.text_of(answer))
    lost_indentation = text[:1].isspace() and text.partition("\n")[0].rstrip() not in reply
    if not _shows(reply, text.removeprefix(_THINK)) or lost_indentation:
        return "text"
    if not _shows(reply, answer.get("reasoning_content", "")):
        return "reasoning"
    for call in answer.get("tool_calls", ()):
        arguments = _chat.arguments_of(call)
        names = [_chat.function_of(call)["name"], *(arguments if isinstance(arguments, dict) else ())]
        if not all(_shows(reply, name) for name in names):
            return "tool calls"
    return None


def _significant(text: str) -> str:
    """A template may trim stray white space, but not the indentation of code."""
    text = text.lstrip("\n")
    return text.rstrip() if text.startswith(("  ", "\t")) else text.strip()


def _shows(written: str, text: str) -> bool:
    """Whether `text` is in `written`, as it is or escaped for JSON. Templates rearrange white space."""
    squeezed = "".join(written.split())
    return any("".join(form.split()) in squeezed for form in (text, json.dumps(text, ensure_ascii=False)[1:-1]))
