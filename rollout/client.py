"""Generation over any number of servers, through their updates, faults and deaths."""

import asyncio
import itertools
import logging
import re
from collections.abc import Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import aiohttp
from msgspec.structs import replace

from rollstream.common.media import Attachment
from rollstream.common.text import redacted
from rollstream.rollout.admin import AdapterLoader, FrozenWeights, ServerAdmin, request_headers
from rollstream.rollout.caches import CacheAdmission
from rollstream.rollout.chat.renderer import Chat
from rollstream.rollout.protocol import (
    KEEP_ALIVE,
    Completion,
    RankedChoice,
    Sampling,
    UnknownWeights,
    decode_reply,
    derive_seed,
    encode_request,
    error_text,
    expanded_prompt,
)
from rollstream.rollout.router import Router
from rollstream.schemas.config.rollout import RolloutConfig
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Server, packed

# The logit bias that keeps a token from being sampled: the most that vLLM takes.
BANNED = -100.0

T = TypeVar("T")
log = logging.getLogger(__name__)


class ContextFull(TaskError):
    """The prompt, with any images expanded, leaves no room for a reply."""


class _ImagesUnknown(Exception):
    """The server may lack an image that was only named: it has restarted, or is another."""


class _ServerFault(Exception):
    """The server answered with an error that may or may not be this request's doing."""


class _NotServing(Exception):
    """The server is paused, or has restarted and still lacks its adapter."""


class TokenClient:
    """Samples token ids from whichever server the router chooses, and retries what fails."""

    def __init__(self, model_name: str, settings: RolloutConfig, max_length: int) -> None:
        self.model_name = model_name
        self.max_length = max_length
        self.router = Router()
        self.logins: dict[str, str] = {}
        """The logins in `inference.urls`, by `Server.listed_as`. Redis does not hold them."""
        self.settings = settings

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            # A group's reply has hundreds of kB, and a full buffer pauses the socket.
            read_bufsize=2**22,
        )
        self.adapters = AdapterLoader(self._admin_at)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def get_world_size(self) -> int:
        """The workers of all ready servers together: one for each GPU that a server uses."""
        servers = await self.router.ready_servers()
        return sum([await self._admin_at(each.url).world_size() for each in servers])

    async def generate_ids(
        self,
        token_ids: Sequence[int],
        sampling: Sampling,
        affinity: str,
        frozen: FrozenWeights | None = None,
        images: Sequence[Attachment] = (),
    ) -> list[Completion]:
        """Samples `sampling.n` replies, from the `frozen` weights or else the newest.

        It waits out any outage, and continues replies that a server aborted. It raises TaskError
        only if the request itself is at fault.
        """
        room = self.max_length - len(token_ids)
        if room <= 0:
            raise ContextFull(
                f"The prompt has {len(token_ids)} tokens, which leaves no room for a reply within "
                f"model.max_length = {self.max_length}."
            )
        budget = min(sampling.max_tokens, room)
        ask = partial(self._ask, affinity=affinity, frozen=frozen, images=images)
        completions = await ask(token_ids, replace(sampling, max_tokens=budget))

        async def resume(index: int, completion: Completion) -> None:
            while completion.finish_reason == "abort" and len(completion.token_ids) < budget:
                done = len(completion.token_ids)
                seed = sampling.seed and derive_seed(sampling.seed, index, done)
                rest = replace(sampling, max_tokens=budget - done, seed=seed, n=1)
                [more] = await ask([*token_ids, *completion.token_ids], rest)
                completion.extend(more)
            if completion.finish_reason == "abort":
                completion.finish_reason = "length"

        aborted = [i for i, each in enumerate(completions) if each.finish_reason == "abort"]
        await all_or_first_error(resume(i, completions[i]) for i in aborted)
        if images:
            self._keep_to_max_length(completions)
        return completions

    def _keep_to_max_length(self, completions: list[Completion]) -> None:
        """Cuts replies to `model.max_length`, once the server has counted the images' tokens."""
        prompt_tokens = len(completions[0].expanded_prompt) // 4
        if prompt_tokens >= self.max_length:
            raise ContextFull(
                f"With its images the prompt has {prompt_tokens} tokens, which leaves no room for "
                f"a reply within model.max_length = {self.max_length}."
            )
        for each in completions:
            each.cut(self.max_length - prompt_tokens, prompt_tokens)

    async def _ask(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        affinity: str,
        frozen: FrozenWeights | None,
        images: Sequence[Attachment],
    ) -> list[Completion]:
        """Sends one request again and again, until some server gives it at least a token."""
        # Only a failure on a healthy server is a fault, which counts against rollout.retries.
        faults, resets, avoid = 0, 0, ""
        for attempt in itertools.count():
            if attempt:
                await asyncio.sleep(min(0.02 * 2 ** min(attempt, 6), 1.0))
            # A request that timed out may only have been waiting its turn on a busy server.
            timeout = self.settings.request_timeout * 2**faults
            try:
                async with self.router.route(affinity, sampling.n, timeout, avoid) as server:
                    completions = await self._post(server, prompt, sampling, frozen, images)
                if any(each.token_ids or each.finish_reason != "abort" for each in completions):
                    break
                resets = 0
            except _ImagesUnknown:
                for image in images:
                    image.is_uploaded = False
            except (aiohttp.ClientConnectorError, _NotServing, UnknownWeights) as error:
                avoid, resets = server.url if attempt else "", 0
                if attempt == 1:
                    log.info("%s: %r; trying again.", server.url, error)
            except (aiohttp.ClientError, _ServerFault, TimeoutError) as error:
                resets = resets + 1 if isinstance(error, aiohttp.ClientError) else 0
                # The first in a row proves nothing: the server may have closed an idle connection.
                if resets == 1:
                    continue
                avoid = server.url
                if await self._is_healthy(server):
                    faults += 1
                if faults > self.settings.retries:
                    cause = str(error) or "no reply within rollout.request_timeout"
                    message = f"{server.url} failed {faults} times: {cause}"
                    raise TaskError(redacted(message)) from None
        return completions

    async def _post(
        self,
        server: Server,
        prompt: Sequence[int],
        sampling: Sampling,
        frozen: FrozenWeights | None,
        images: Sequence[Attachment],
    ) -> list[Completion]:
        assert server.weights
        label = server.weights.label
        if server.returns_masks:
            sampling = sampling.for_masking_server()
        adapter, salt = (frozen.adapter, frozen.salt) if frozen else (server.adapter, "")
        if frozen and adapter:
            fault = await self.adapters.ensure(server.url, frozen)
            if fault:
                raise _ServerFault(fault)
        model, only_named = adapter or self.model_name, any(each.is_uploaded for each in images)
        request = encode_request(model, prompt, sampling, f"{label}{salt}", images)
        url = server.url + "/inference/v1/generate"
        headers = request_headers(server.secret, self.logins.get(server.listed_as, ""))
        async with self._http.post(url, data=request, headers=headers) as response:
            body = await response.read()
        if response.status == 400:
            raise self._refusal(error_text(body), only_named)
        if response.status == 503 or (response.status == 404 and adapter):
            self.adapters.forget(server.url, adapter)
            raise _NotServing(error_text(body))
        if response.status != 200:
            raise _ServerFault(f"HTTP {response.status}: {error_text(body)}")
        choices = decode_reply(body, is_ranked=bool(sampling.logprobs))
        reasons = [choice.finish_reason for choice in choices]
        if len(reasons) != sampling.n or not {"stop", "length", "abort"}.issuperset(reasons):
            raise _ServerFault(f"{sampling.n} replies were asked for, and it gave {reasons}")
        read, media = expanded_prompt(body, images) if images else (prompt, [])
        for image in images:
            image.is_uploaded = True
        completions = [Completion.of(choice, label, len(read)) for choice in choices]
        for completion, choice in zip(completions, choices, strict=True):
            if isinstance(choice, RankedChoice):
                completion.top_logprobs = choice.top_logprobs(sampling.logprobs)
        if media:
            for completion in completions:
                completion.expanded_prompt, completion.media = packed("i", read), media
        return completions

    def _refusal(self, reason: str, images_only_named: bool) -> Exception:
        if re.search(r"maximum (model|context) length", reason):
            return ContextFull(
                f"The prompt does not fit model.max_length = {self.max_length}: {reason}"
            )
        if images_only_named:
            return _ImagesUnknown()
        return TaskError(f"The server refused the request: {reason}")

    async def _is_healthy(self, server: Server) -> bool:
        admin = self._admin_at(server.url)
        return self.router.is_ready(server.url) and await admin.is_serving(timeout=5)

    def _admin_at(self, url: str) -> ServerAdmin:
        server = self.router.servers.get(url) or Server(url, "down")
        return ServerAdmin(self._http, url, server.secret, self.logins.get(server.listed_as, ""))


class InferenceClient(TokenClient):
    """A `TokenClient` that stops each reply at the end of the chat's turn, and decodes its text."""

    def __init__(
        self, model_name: str, settings: RolloutConfig, chat: Chat, max_length: int
    ) -> None:
        super().__init__(model_name, settings, max_length)
        self.chat = chat
        self.caches = CacheAdmission(self.router)

    async def upload(
        self, token_ids: Sequence[int], affinity: str, images: Sequence[Attachment]
    ) -> None:
        """Sends the images once, so that the requests that start together need only name them."""
        async with images[-1].uploading:
            if not all(each.is_uploaded for each in images):
                await self.generate(token_ids, Sampling(max_tokens=1), affinity, images)

    async def generate(
        self,
        token_ids: Sequence[int],
        sampling: Sampling,
        affinity: str,
        images: Sequence[Attachment] = (),
    ) -> Completion:
        return (await self.generate_many(token_ids, sampling, affinity, images))[0]

    async def generate_many(
        self,
        token_ids: Sequence[int],
        sampling: Sampling,
        affinity: str,
        images: Sequence[Attachment] = (),
    ) -> list[Completion]:
        self.chat.check_placeholders(token_ids, len(images))
        sampling = replace(
            sampling,
            stop_token_ids=self.chat.stop_ids(sampling.stop),
            # A sampled placeholder would capture the next turn's image.
            logit_bias=dict.fromkeys(self.chat.placeholders, BANNED) or None,
        )
        completions = await self.generate_ids(token_ids, sampling, affinity, images=images)
        in_reasoning = self.chat.opens_reasoning(token_ids)
        for completion in completions:
            completion.text = self._text(completion, in_reasoning)
        return completions

    def _text(self, completion: Completion, in_reasoning: bool) -> str:
        text, stop = self.chat.decode(completion.token_ids, in_reasoning), completion.stop_string
        # The token that completes a stop string may run past it.
        if stop and stop in text:
            return text[: text.index(stop) + len(stop)]
        return text


async def all_or_first_error(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the coroutines together and returns their results. A failure cancels the rest."""
    # A TaskGroup would leave the caller marked as cancelled, and before Python 3.11.3 each timeout
    # in such a task, redis-py's too, ends it.
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        if running := [task for task in tasks if not task.done()]:
            for task in running:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(running)
