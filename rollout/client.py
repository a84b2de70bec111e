"""Generation over any number of servers, through their updates, faults and deaths."""

import asyncio
import logging
from typing import Any, Self

import aiohttp
from msgspec.structs import replace

from rollout.chat import Chat
from rollout.control import ServerControl
from rollout.gateway.server import Gateway
from rollout.routing import Router
from rollout.wire import (
    Completion,
    Sampling,
    UnknownWeights,
    decode_reply,
    derive_seed,
    encode_request,
    error_text,
)
from schemas.config import Config
from schemas.errors import TaskError
from schemas.messages import Message, Server

JSON = {"Content-Type": "application/json"}
# uvicorn closes a connection that has been idle for 5 seconds.
KEEP_ALIVE = 3.0

log = logging.getLogger(__name__)


class _ServerFault(Exception):
    """The server answered with an error that may or may not be this request's doing."""


class InferenceClient:
    def __init__(self, config: Config, chat: Chat, max_length: int) -> None:
        self.model_name = config.model.name
        self.chat = chat
        self.max_length = max_length
        self.router = Router()
        self.gateway = Gateway(self, config.rollout)
        self._settings = config.rollout

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        await self.gateway.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.gateway.stop()
        await self._http.close()

    def get_endpoint_url(self) -> str:
        """An OpenAI-compatible base URL for all replicas, while the client is entered."""
        return self.gateway.url

    async def get_world_size(self) -> int:
        """The workers of all ready servers together: one for each GPU that a server uses."""
        servers = await self.router.ready_servers()
        return sum([await ServerControl(self._http, each.url).world_size() for each in servers])

    def render_chat_completion(
        self, messages: str | list[Message], tools: list[dict[str, Any]] | None = None
    ) -> list[int]:
        return self.chat.render(messages, tools)

    def finish_session(self, session: str) -> None:
        """Let go of the server on which the session's requests were kept."""
        self.router.finish_session(session)

    async def generate(self, token_ids: list[int], sampling: Sampling, session: str) -> Completion:
        """Waits out any outage. Raises TaskError only for a fault of this request."""
        room = self.max_length - len(token_ids)
        if room <= 0:
            raise TaskError(
                f"The prompt has {len(token_ids)} tokens, which leaves no room for a reply within "
                f"model.max_length = {self.max_length}."
            )
        budget = min(sampling.max_tokens, room)
        completion = Completion()
        faults = setbacks = 0
        avoid = ""
        while completion.finish_reason not in ("stop", "length"):
            done = len(completion.token_ids)
            if done >= budget:
                completion.finish_reason = "length"
                break
            if setbacks:
                await asyncio.sleep(min(0.02 * 2 ** min(setbacks, 6), 1.0))
            seed = derive_seed(sampling.seed, done) if done and sampling.seed else sampling.seed
            rest = replace(sampling, max_tokens=budget - done, seed=seed)
            try:
                # It may only have been waiting its turn on a busy server.
                timeout = self._settings.request_timeout * 2**faults
                async with self.router.route(session, timeout, avoid) as server:
                    await self._extend(completion, server, token_ids, rest)
            except (aiohttp.ClientError, UnknownWeights) as error:
                avoid = server.url if setbacks else ""
                if setbacks == 1:
                    log.info("%s: %r; trying again.", server.url, error)
            except (_ServerFault, TimeoutError) as error:
                avoid = server.url
                faults += await self._is_healthy(server)
                if faults > self._settings.retries:
                    cause = str(error) or "no reply within rollout.request_timeout"
                    raise TaskError(f"{server.url} failed {faults} times: {cause}") from None
            setbacks = 0 if len(completion.token_ids) > done else setbacks + 1
        completion.text = self._text(completion)
        return completion

    async def _extend(
        self, completion: Completion, server: Server, prompt: list[int], sampling: Sampling
    ) -> None:
        assert server.weights
        label = server.weights.label
        request = encode_request(
            server.adapter or self.model_name,
            prompt + completion.token_ids,
            sampling,
            salt=str(label),
        )
        url = server.url + "/inference/v1/generate"
        async with self._http.post(url, data=request, headers=JSON) as response:
            body = await response.read()
        if response.status == 400:
            raise TaskError(f"The server refused the request: {error_text(body)}")
        # Paused, or restarted and still without its adapter.
        if response.status == 503 or (response.status == 404 and server.adapter):
            raise aiohttp.ClientError(error_text(body))
        if response.status != 200:
            raise _ServerFault(f"HTTP {response.status}: {error_text(body)}")
        choice = decode_reply(body)
        if choice.finish_reason not in ("stop", "length", "abort"):
            raise _ServerFault(f"generation ended with {choice.finish_reason!r}")
        completion.extend(choice, label)

    async def _is_healthy(self, server: Server) -> bool:
        return self.router.is_ready(server.url) and await ServerControl(
            self._http, server.url
        ).is_serving(timeout=5)

    def _text(self, completion: Completion) -> str:
        text, stop = self.chat.decode(completion.token_ids), completion.stop_reason
        # The token that completes a stop string may run past it.
        if isinstance(stop, str) and stop in text:
            return text[: text.index(stop) + len(stop)]
        return text
