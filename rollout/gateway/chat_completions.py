"""OpenAI's chat completions."""

import time
import uuid
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rollstream.rollout.chat.messages import with_arguments_as_text
from rollstream.rollout.gateway.dialect import (
    Call,
    Dialect,
    Json,
    Temperature,
    TopP,
    demands,
    event,
    not_served,
    with_instructions,
    without_stop,
)
from rollstream.rollout.workflows.episode import Turn
from rollstream.schemas.config.section import Count
from rollstream.schemas.messages import Message, Tools


class StreamOptions(Struct):
    include_usage: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}


class ChosenFunction(Struct):
    type: Literal["function"]
    function: Json


class ChatRequest(Dialect):
    messages: list[Message]
    tools: Tools = None
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | None = None
    response_format: ResponseFormat | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | list[str] | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    audio: Any = None
    functions: Any = None

    @property
    def stops(self) -> tuple[str, ...]:
        given = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return tuple(stop for stop in given if stop)

    def call(self) -> Call:
        if self.audio:
            raise not_served("`audio`")
        if self.functions:
            raise not_served("`functions`", "Give them as `tools`.")
        choice, form = self.tool_choice, self.response_format
        schema = form.json_schema.get("schema", {}) if form and form.type != "text" else None
        tool: str | bool = choice == "required"
        if isinstance(choice, ChosenFunction):
            tool = str(choice.function.get("name"))
        return Call(
            with_instructions(self.messages, demands(schema, tool)),
            None if choice == "none" else self.tools,
            self.max_completion_tokens or self.max_tokens,
            self.stops,
            self.temperature,
            self.top_p,
            self.seed,
        )

    def response(self, turn: Turn, model: str) -> Json:
        content, finish = without_stop(turn, self.stops), turn.completion.finish_reason
        message: Message = {"role": "assistant", "content": content}
        if calls := list(map(with_arguments_as_text, turn.message.get("tool_calls", ()))):
            message |= {"content": content or None, "tool_calls": calls}
            finish = "tool_calls" if finish == "stop" else finish
        sampled = len(turn.completion.token_ids)
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": turn.prompt_tokens,
                "completion_tokens": sampled,
                "total_tokens": turn.prompt_tokens + sampled,
            },
        }

    def events(self, response: Json) -> bytes:
        [choice], usage = response.pop("choices"), response.pop("usage")
        message, finish = choice["message"], choice["finish_reason"]
        calls = enumerate(message.pop("tool_calls", ()))
        deltas = [message, *({"tool_calls": [{"index": i, **call}]} for i, call in calls), {}]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else finish}]}
            for delta in deltas
        ]
        if self.stream_options and self.stream_options.include_usage:
            chunks.append({"choices": [], "usage": usage})
        head = response | {"object": "chat.completion.chunk"}
        return b"".join(event(head | chunk) for chunk in chunks) + event(b"[DONE]")
