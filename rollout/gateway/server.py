"""One loopback URL for all replicas. The API key says which episode a call belongs to."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web

from rollout.episode import Episode, LimitReached, Turn
from rollout.gateway.protocol import Answer, ChatRequest, Refusal, encode_answer, event
from rollout.wire import Sampling
from rollout.workflows.history import normalise
from rollout.workflows.tool_calls import parse_reply
from schemas.errors import TaskError
from schemas.rollout import RolloutConfig

if TYPE_CHECKING:
    from rollout.client import InferenceClient

EPISODE_KEY = "episode-"
MAX_BODY = 32 * 2**20
# Seconds between the bytes that keep a client's read timeout at bay, through an outage too.
HEARTBEAT = 2.0

_decode = msgspec.json.Decoder(ChatRequest).decode


class Gateway:
    def __init__(self, client: "InferenceClient", settings: RolloutConfig) -> None:
        self._client = client
        self._settings = settings
        self._episodes: dict[str, Episode] = {}
        self.url = ""

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_BODY)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        # A reply that its caller did not wait for must not be trained on.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def stop(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def admit(self, episode: Episode) -> Iterator[None]:
        """Give the episode a URL, and a key that works inside the block."""
        key = EPISODE_KEY + secrets.token_hex(16)
        episode.base_url, episode.api_key = self.url, key
        self._episodes[key] = episode
        try:
            yield
        finally:
            del self._episodes[key]

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._client.model_name, "object": "model", "created": 0, "owned_by": ""}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        key = http.headers.get("Authorization", "").rpartition(" ")[2]
        try:
            request = _decode(await http.read())
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return _refused(Refusal(400, "invalid_request", str(error)))
        kind = "text/event-stream" if request.stream else "application/json"
        response = web.StreamResponse(headers={"Content-Type": kind})
        answering = asyncio.create_task(self._answer(key, request))
        try:
            with suppress(ConnectionError):
                while not (await asyncio.wait([answering], timeout=HEARTBEAT))[0]:
                    await response.prepare(http)
                    await response.write(b": waiting\n\n" if request.stream else b"\n")
                answer = _no_episode() if answering.cancelled() else answering.result()
                if isinstance(answer, Answer):
                    body = encode_answer(request, answer, self._client.model_name)
                elif response.prepared:
                    body = event(answer.body) if request.stream else answer.body
                else:
                    return _refused(answer)
                await response.prepare(http)
                await response.write_eof(body)
            return response
        finally:
            answering.cancel()

    async def _answer(self, key: str, request: ChatRequest) -> Answer | Refusal:
        try:
            if key in self._episodes:
                return await _recorded(self._episodes[key], request)
            if key.startswith(EPISODE_KEY):
                return _no_episode()
            return await self._unrecorded(request)
        except TaskError as error:
            return Refusal(400, "invalid_request", str(error))

    async def _unrecorded(self, request: ChatRequest) -> Answer:
        client, tools = self._client, request.offered_tools
        context = client.chat.render(normalise(request.messages), tools)
        sampling = Sampling(
            request.token_limit or self._settings.max_tokens,
            self._settings.temperature if request.temperature is None else request.temperature,
            request.top_p or 1.0,
            stop=request.stops,
            seed=request.seed,
        )
        session = secrets.token_hex(16)
        try:
            completion = await client.generate(context, sampling, session)
        finally:
            client.finish_session(session)
        message, calls = parse_reply(client.chat, completion.text, tools)
        return _answer_of(Turn(message, calls, completion, len(context)))


async def _recorded(episode: Episode, request: ChatRequest) -> Answer | Refusal:
    try:
        return _answer_of(
            await episode.turn(
                request.messages, request.offered_tools, request.token_limit, request.stops
            )
        )
    except LimitReached as limit:
        episode.refused_requests += 1
        if episode.refused_requests > 1:
            return Refusal(400, "episode_limit", str(limit))
        # Most agents stop at an empty reply and still score the episode. An error would skip that.
        return Answer({"role": "assistant", "content": ""}, "length")


def _answer_of(turn: Turn) -> Answer:
    reply = turn.completion
    tokens = len(reply.token_ids)
    return Answer(turn.message, reply.finish_reason, reply.stop_reason, turn.prompt_tokens, tokens)


def _no_episode() -> Refusal:
    return Refusal(401, "invalid_api_key", "No running episode has this key.")


def _refused(refusal: Refusal) -> web.Response:
    return web.Response(body=refusal.body, status=refusal.status, content_type="application/json")
