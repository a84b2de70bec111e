"""Brings messages, tools and reasoning, as rows, clients and models write them, into one form.

Models mark their reasoning in different ways. Rewards and workflows see all of them as `<think>`.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from rollstream.common.media import NO_OTHER_MEDIA, is_image_part, reference
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Message, Tools, as_messages, text_of_parts, text_part

# apply_chat_template's own parameters. With `chat_template`, a row would bring code to run.
_NOT_VARIABLES = {
    *("chat_template", "conversation", "messages", "tools", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "return_assistant_tokens_mask"),
    "sanitize_control_tokens",
}

THINK, END_THINK = "<think>", "</think>"
FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The keys of a message under which templates and datasets keep its reasoning."""


def template_kwargs_of(columns: dict[str, Any]) -> dict[str, Any]:
    """A row's `chat_template_kwargs`: an object, or one written as JSON. A null is left out."""
    kwargs = columns.get("chat_template_kwargs") or {}
    if isinstance(kwargs, str):
        with suppress(msgspec.DecodeError, RecursionError):
            kwargs = msgspec.json.decode(kwargs) or {}
    if not isinstance(kwargs, dict):
        raise TaskError(f'The row\'s "chat_template_kwargs" is not an object: {kwargs!r:.200}')
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    if taken := sorted(_NOT_VARIABLES & kwargs.keys()):
        raise TaskError(
            f'The row\'s "chat_template_kwargs" has {taken[0]!r}, which a row cannot set.'
        )
    return kwargs


def tools_of(columns: dict[str, Any]) -> Tools:
    """A row's `tools`, where that is a list of objects, or one written as JSON."""
    tools = columns.get("tools")
    if isinstance(tools, str) and tools.lstrip().startswith("["):
        try:
            tools = msgspec.json.decode(tools)
        except (msgspec.DecodeError, RecursionError) as error:
            raise TaskError(f'The row\'s "tools" is not valid JSON: {error}') from None
    is_schemas = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    return tools if is_schemas and tools else None


def normalise(messages: Any, first_number: int = 1) -> list[Message]:
    """A copy in the form that chat templates read: text content, and arguments as objects."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise TaskError(f"Expected a list of messages, found {messages!r:.60}.")
    return [_message(message, number) for number, message in enumerate(messages, first_number)]


def _message(given: Any, number: int) -> Message:
    def refuse(problem: str) -> TaskError:
        return TaskError(f"Message {number} {problem}: {given!r:.200}")

    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise refuse('is not an object with a "role"')
    # Clients spell out absent fields, and templates test for a key's presence.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    content = message.setdefault("content", "")
    if not isinstance(content, str):
        message["content"] = _content(content, has_images=message["role"] != "assistant")
    if message["content"] is None:
        raise refuse(f"has content that is not text or a user's image. {NO_OTHER_MEDIA}")
    try:
        if "tool_calls" in message:
            message["tool_calls"] = [_call(call) for call in message["tool_calls"]]
    except (AttributeError, KeyError, TypeError):
        raise refuse('has a tool call with no "function" and "name"') from None
    if message["role"] == "developer":
        # OpenAI's newer name for it, which most templates leave out without a word.
        message["role"] = "system"
    return message


def _content(parts: Any, has_images: bool) -> str | list[dict[str, str]] | None:
    """Joins a message's parts into text, unless there are images. None if a part is invalid."""
    if not (has_images and isinstance(parts, list) and any(map(is_image_part, parts))):
        return text_of_parts(parts)
    try:
        return [
            reference(part["hash"]) if is_image_part(part) else text_part("" + part["text"])
            for part in parts
        ]
    except (KeyError, TypeError):
        return None


def _call(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    return call_in_message(call.get("id") or "", name, arguments)


def call_in_message(id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def storable(messages: list[Message]) -> list[Message]:
    """A deep copy of normalised messages, as they will come back from the queue."""
    messages = as_messages(messages)
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [_storable_call(call) for call in message["tool_calls"]]
    return msgspec.msgpack.decode(msgspec.msgpack.encode(messages), type=list[Message])


def _storable_call(call: dict[str, Any]) -> dict[str, Any]:
    try:
        msgspec.msgpack.encode(call)
    except OverflowError:  # msgpack cannot hold an integer of 65 bits.
        return with_arguments_as_text(call)
    return call


def with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    return call | {"function": call["function"] | {"arguments": arguments}}


@dataclass(frozen=True)
class ReasoningMarkers:
    """The texts with which a model opens and closes its reasoning."""

    open: str = THINK
    close: str = END_THINK

    @cached_property
    def _open(self) -> str:
        return re.escape(self.open.strip())

    @cached_property
    def _empty_block(self) -> str:
        return rf"(?:{self._open}\s*)?(?:{re.escape(self.close)}\s*)?"

    def is_left_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.open.strip(), THINK))

    def without_prefill(self, prompt: str) -> str:
        """The prompt up to where its template opens reasoning, or closes it empty."""
        if self == HARMONY:  # Its `close` is also how every prompt ends.
            return prompt
        prefill = re.search(self._empty_block + r"\Z", prompt[-100:])
        assert prefill
        return prompt.removesuffix(prefill[0])

    def without_empty_block(self, reply: str) -> str:
        block = re.match(rf"\s*(?:{self._open}\s*)?{re.escape(self.close)}\s*", reply)
        return reply[block.end() :] if block else reply

    def to_think(self, reply: str, call_start: str, is_open: bool) -> str:
        """Replaces the markers by `<think>` tags, but not inside or after a tool call."""
        if self.close == END_THINK:
            return reply
        rest = rf".*?(?:{re.escape(self.close)}|\Z)"
        pattern = rf"{rest if is_open else ''}(?:{self._open}{rest}|(?!{call_start}).)*+"
        spoken = re.match(pattern, reply, re.DOTALL)
        assert spoken
        translated = spoken[0].replace(self.open.strip(), THINK).replace(self.close, END_THINK)
        return translated + reply[spoken.end() :]


HARMONY = ReasoningMarkers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")


def markers_in_vocabulary(tokens: Collection[str]) -> ReasoningMarkers:
    """Guesses the markers from the tokens, for a template that never writes reasoning."""
    if THINK in tokens:
        return ReasoningMarkers()
    if "<|channel>" in tokens and "<channel|>" in tokens:
        return ReasoningMarkers("<|channel>thought\n", "<channel|>")
    for token in sorted(token for token in tokens if "think" in token.lower()):
        opener = token.replace("/", "").replace("END", "START").replace("end", "start")
        if opener != token and opener in tokens:
            return ReasoningMarkers(opener, token)
    return ReasoningMarkers()


def split_reasoning(reply: Message) -> tuple[str, Message]:
    """A reply's reasoning, from a field or the start of its content, and the reply without it."""
    plain = {key: value for key, value in reply.items() if key not in FIELDS}
    for field in FIELDS:
        if isinstance(reply.get(field), str) and reply[field].strip():
            return reply[field], plain
    before, closed, said = reply["content"].partition(END_THINK)
    is_opened = before.lstrip().startswith(THINK)
    # With no opening tag, it was sampled after a prompt that had one.
    if is_opened or (closed and THINK not in before):
        return before.lstrip().removeprefix(THINK), plain | {"content": said}
    return "", plain
