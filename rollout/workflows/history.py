"""Recognises that a list of messages continues an earlier call, and gives the ids to go on from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from rollout.chat import Chat, Tools
from rollout.wire import Completion
from schemas.errors import TaskError
from schemas.messages import Message

_canonical = msgspec.json.Encoder(order="sorted").encode


@dataclass
class _Earlier:
    asked: list[bytes]
    """The fingerprints of the tools and of each message."""
    reply: bytes
    stop: str
    """The stop string that ended the reply, which a client may keep or drop."""
    token_ids: list[int]
    is_continued: bool = False


class History:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._calls: list[_Earlier] = []

    def context(self, messages: list[Message], tools: Tools) -> list[int]:
        """The ids of the call that `messages` continue and of what is new, or else a rendering."""
        asked = _fingerprints(messages, tools)
        candidates = [
            call
            for call in self._calls
            if len(call.asked) < len(asked)
            and call.asked == asked[: len(call.asked)]
            and call.reply == _fingerprint(messages[len(call.asked) - 1], call.stop)
        ]
        if candidates:
            # Among equal replies, one that nothing has continued keeps its segment whole.
            call = max(candidates, key=lambda call: (len(call.asked), not call.is_continued))
            turn = len(call.asked) - 1
            glue = self._chat.glue(messages, turn, call.token_ids[-1], tools)
            if glue is not None:
                call.is_continued = True
                return call.token_ids + glue
        return self._chat.render(messages, tools)

    def add(
        self, messages: list[Message], tools: Tools, context: list[int], completion: Completion
    ) -> None:
        """The last of `messages` is what `completion` said after `context`."""
        stop = completion.stop_reason if isinstance(completion.stop_reason, str) else ""
        asked, reply = _fingerprints(messages[:-1], tools), _fingerprint(messages[-1], stop)
        self._calls.append(_Earlier(asked, reply, stop, context + completion.token_ids))


def normalise(messages: Any) -> list[Message]:
    """A copy in the form that chat templates read: text content, and arguments as objects."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise TaskError(f"Expected a list of messages, found {messages!r:.60}.")
    return [_message(message, number) for number, message in enumerate(messages, 1)]


def _message(given: Any, number: int) -> Message:
    def refuse(problem: str) -> TaskError:
        return TaskError(f"Message {number} {problem}: {given!r:.200}")

    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise refuse('is not an object with a "role"')
    # Clients spell out absent fields, and templates test for a key's presence.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    content = message.setdefault("content", "")
    try:
        if not isinstance(content, str):
            message["content"] = "".join(part["text"] for part in content)
    except (KeyError, TypeError):
        raise refuse("has content that is not text") from None
    try:
        if "tool_calls" in message:
            message["tool_calls"] = [_call(call) for call in message["tool_calls"]]
    except (AttributeError, KeyError, TypeError):
        raise refuse('has a tool call with no "function" and "name"') from None
    if message["role"] == "developer":
        # OpenAI's newer name for it, which most templates leave out without a word.
        message["role"] = "system"
    return message


def _call(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id") or "", "type": "function", "function": function}


def _fingerprints(messages: list[Message], tools: Tools) -> list[bytes]:
    return [_canonical(tools or None), *map(_fingerprint, messages)]


def _fingerprint(message: Message, stop: str = "") -> bytes:
    """Leaves out what clients change when they send a reply back: ids, spacing and key order."""
    if message["role"] != "assistant":
        return _canonical({key: value for key, value in message.items() if key != "tool_call_id"})
    content = message["content"].strip().removesuffix(stop.strip()).strip()
    return _canonical([content, [call["function"] for call in message.get("tool_calls", ())]])


def storable(messages: list[Message]) -> list[Message]:
    """Arguments become JSON text where msgpack cannot hold them, as with an integer of 65 bits."""
    copies = normalise(messages)
    for message in copies:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            try:
                msgspec.msgpack.encode(function)
            except OverflowError:
                function["arguments"] = msgspec.json.encode(function["arguments"]).decode()
    return msgspec.msgpack.decode(msgspec.msgpack.encode(copies), type=list[Message])
