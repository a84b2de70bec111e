"""Serves OpenAI's chat API to agents, and records each call as a turn of an episode.

There is one loopback URL for all servers. The API key says which episode a call belongs to.
"""

import asyncio
import secrets
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Self

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from rollstream.common.media import GroupImages
from rollstream.rollout.chat.messages import normalise, with_arguments_as_text
from rollstream.rollout.client import InferenceClient
from rollstream.rollout.guard.rollstream_guard import is_from_web_page
from rollstream.rollout.local_users import is_from_other_user
from rollstream.rollout.protocol import Completion, Sampling
from rollstream.rollout.workflows.episode import Episode, LimitReached, Turn
from rollstream.schemas.config.section import Count
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Message, Tools

EPISODE_KEY = "episode-"
MAX_BODY = 32 * 2**20
# Seconds between the bytes that keep a client's read timeout at bay, through an outage too.
KEEP_ALIVE_SECONDS = 2.0


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    messages: list[Message]
    tools: Tools = None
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
        given = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return tuple(stop for stop in given if stop)

    @property
    def offered_tools(self) -> Tools:
        return None if self.tool_choice == "none" else self.tools

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class Refusal:
    """An error response in OpenAI's format."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.status = status
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        self.body = msgspec.json.encode({"error": error})


NO_EPISODE = Refusal(401, "invalid_api_key", "No running episode has this key.")
STRANGER = Refusal(403, "permission_denied", "Other users and web pages need an episode's key.")

_decode = msgspec.json.Decoder(ChatRequest).decode


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def encode_response(request: ChatRequest, turn: Turn, model: str) -> bytes:
    """The body of the response: one JSON object, or the events of a stream."""
    message, finish = _wire_message(request, turn), turn.completion.finish_reason
    if "tool_calls" in message and finish == "stop":
        finish = "tool_calls"
    sampled = len(turn.completion.token_ids)
    usage = {
        "prompt_tokens": turn.prompt_tokens,
        "completion_tokens": sampled,
        "total_tokens": turn.prompt_tokens + sampled,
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


def _wire_message(request: ChatRequest, turn: Turn) -> Message:
    content = turn.message["content"]
    # The API leaves out a stop string that the caller asked for.
    if turn.completion.stop_string in request.stops:
        content = content.removesuffix(turn.completion.stop_string)
    if "tool_calls" not in turn.message:
        return {"role": "assistant", "content": content}
    calls = [with_arguments_as_text(call) for call in turn.message["tool_calls"]]
    return {"role": "assistant", "content": content or None, "tool_calls": calls}


class Gateway:
    def __init__(self, client: InferenceClient) -> None:
        self.client = client
        self._episodes: dict[str, Episode] = {}
        self.url = ""

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=MAX_BODY, middlewares=[self._guard])
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        # A reply that its caller did not wait for must not be trained on.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @property
    def episodes(self) -> Collection[Episode]:
        """Those that are being played."""
        return self._episodes.values()

    @contextmanager
    def serving(self, episode: Episode) -> Iterator[None]:
        """Give the episode a URL, and a key that works inside the block."""
        key = EPISODE_KEY + secrets.token_hex(16)
        episode.base_url, episode.api_key = self.url, key
        self._episodes[key] = episode
        try:
            yield
        finally:
            del self._episodes[key]

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if _key_of(request) not in self._episodes and (
            is_from_web_page(request.headers, "127.0.0.1") or is_from_other_user(request)
        ):
            return _refused(STRANGER)
        return await handler(request)

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self.client.model_name, "object": "model", "created": 0, "owned_by": ""}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        try:
            request = _decode(await http.read())
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return _refused(Refusal(400, "invalid_request", str(error)))
        kind = "text/event-stream" if request.stream else "application/json"
        response = web.StreamResponse(headers={"Content-Type": kind})
        answering = asyncio.create_task(self._answer(_key_of(http), request))
        try:
            with suppress(ConnectionError):
                while True:
                    await asyncio.wait([answering], timeout=KEEP_ALIVE_SECONDS)
                    if answering.done():
                        break
                    await response.prepare(http)
                    await response.write(b": waiting\n\n" if request.stream else b"\n")
                answer = NO_EPISODE if answering.cancelled() else answering.result()
                if isinstance(answer, Turn):
                    body = encode_response(request, answer, self.client.model_name)
                elif response.prepared:
                    body = event(answer.body) if request.stream else answer.body
                else:
                    return _refused(answer)
                await response.prepare(http)
                await response.write_eof(body)
            return response
        finally:
            answering.cancel()

    async def _answer(self, key: str, request: ChatRequest) -> Turn | Refusal:
        try:
            if key in self._episodes:
                return await _recorded(self._episodes[key], request)
            if key.startswith(EPISODE_KEY):
                return NO_EPISODE
            return await self._unrecorded(request)
        except TaskError as error:
            return Refusal(400, "invalid_request", str(error))

    async def _unrecorded(self, request: ChatRequest) -> Turn:
        """Answers a call that has no episode's key. Its reply is never trained on."""
        client, chat, tools = self.client, self.client.chat.for_messages(), request.offered_tools
        images = GroupImages({}, chat.max_image_pixels)
        messages = normalise(await images.referring(request.messages, reads_files=False))
        context = await chat.unblocking(chat.render, messages, tools)
        sampling = Sampling(
            request.token_limit or client.settings.max_tokens,
            client.settings.temperature if request.temperature is None else request.temperature,
            request.top_p or 1.0,
            stop=request.stops,
            seed=request.seed,
        )
        with client.router.affinity() as affinity:
            completion = await client.generate(
                context, sampling, affinity, images.shown_in(messages)
            )
        message, calls = chat.parse(completion.text, tools)
        return Turn(
            message, calls, completion, len(completion.expanded_prompt) // 4 or len(context)
        )


async def _recorded(episode: Episode, request: ChatRequest) -> Turn | Refusal:
    try:
        tools, most = request.offered_tools, request.token_limit
        return await episode.turn(request.messages, tools, most, request.stops, reads_files=False)
    except LimitReached as limit:
        episode.refused_requests += 1
        if episode.refused_requests > 1:
            # Agents retry other errors for minutes. LiteLLM knows this one only by its words.
            reason = f"{limit}. Any further call would exceed context limits, so end the episode."
            return Refusal(400, "context_length_exceeded", reason)
        # Most agents stop at an empty reply and still score the episode. An error would skip that.
        return Turn({"role": "assistant", "content": ""}, [], Completion(finish_reason="length"), 0)


def _key_of(http: web.Request) -> str:
    return http.headers.get("Authorization", "").rpartition(" ")[2]


def _refused(refusal: Refusal) -> web.Response:
    return web.Response(body=refusal.body, status=refusal.status, content_type="application/json")
