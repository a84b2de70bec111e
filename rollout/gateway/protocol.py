"""The JSON of OpenAI's chat API, as far as the gateway speaks it."""

import time
import uuid
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from schemas.messages import Message
from schemas.section import Count


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        return None if self.tool_choice == "none" else self.tools

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class Answer(Struct):
    message: Message
    finish_reason: str
    stop_reason: str | int | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Refusal:
    def __init__(self, status: int, code: str, message: str) -> None:
        self.status = status
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        self.body = msgspec.json.encode({"error": error})


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def encode_answer(request: ChatRequest, answer: Answer, model: str) -> bytes:
    """The body of the response: one JSON object, or the events of a stream."""
    message = _wire_message(request, answer)
    is_call = "tool_calls" in message and answer.finish_reason == "stop"
    finish = "tool_calls" if is_call else answer.finish_reason
    usage = {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
    if not request.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        body = {"object": "chat.completion", "choices": [choice], "usage": usage}
        return msgspec.json.encode(head | body)
    calls = message.pop("tool_calls", ())
    deltas = [message, *({"tool_calls": [{"index": i, **call}]} for i, call in enumerate(calls))]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else finish}]}
        for delta in (*deltas, {})
    ]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    head["object"] = "chat.completion.chunk"
    events = [*(msgspec.json.encode(head | chunk) for chunk in chunks), b"[DONE]"]
    return b"".join(map(event, events))


def _wire_message(request: ChatRequest, answer: Answer) -> Message:
    content = answer.message["content"]
    # The API leaves out a stop string that the caller asked for.
    if answer.stop_reason in request.stops:
        content = content.removesuffix(answer.stop_reason)
    if "tool_calls" not in answer.message:
        return {"role": "assistant", "content": content}
    calls = []
    for call in answer.message["tool_calls"]:
        arguments = msgspec.json.encode(call["function"]["arguments"]).decode()
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return {"role": "assistant", "content": content or None, "tool_calls": calls}
