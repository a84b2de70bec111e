"""vLLM's HTTP routes for generation, pausing, sleeping and weight updates."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from rollstream.embedded import protocol
from rollstream.embedded.engine import Engine
from rollstream.embedded.images import PromptImages
from rollstream.embedded.protocol import RequestError
from rollstream.embedded.sampling import Sequence
from rollstream.rollout.guard.rollstream_guard import refusal
from rollstream.rollout.local_users import is_from_other_user
from rollstream.schemas.config.tinker import is_loopback

VERSION = "0.35.0+embedded"
MAX_BODY_BYTES = 64 * 2**20

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[Any]]


class Routes:
    """Each handler returns the JSON body of its reply."""

    def __init__(self, engine: Engine, name: str, seed: int, returns_masks: bool = False) -> None:
        self._engine, self._name, self._returns_masks = engine, name, returns_masks
        self._model, self._weights = engine.scheduler.model, engine.weights
        self._seeds = random.Random(seed)

    def application(self, secret: str, address: str, *, is_teacher: bool) -> web.Application:
        """With a `secret`, every route needs it. `address` is where the server listens.

        A teacher may well have no secret, so it has no route that pauses it or changes its weights.
        """
        engine, weights = self._engine, self._weights
        card = {"id": self._name, "object": "model", "max_model_len": self._model.max_length}
        facts: dict[str, Callable[[], Any]] = {
            "/health": lambda: None,
            "/version": lambda: {"version": VERSION},
            "/v1/models": lambda: {"object": "list", "data": [card]},
            "/get_world_size": lambda: {"world_size": 1},
            "/weight_info": lambda: {"weight_version": weights.version},
            "/is_paused": lambda: {"is_paused": engine.paused},
            "/is_sleeping": lambda: {"is_sleeping": engine.paused or bool(engine.asleep)},
        }
        actions: dict[str, Handler] = {
            "/inference/v1/generate": self._generate,
            "/detokenize": self._detokenize,
        }
        controls: dict[str, Handler] = {
            "/pause": self._pause,
            "/resume": self._resume,
            "/reset_encoder_cache": self._reset_encoder_cache,
            "/sleep": self._sleep,
            "/wake_up": self._wake_up,
            "/collective_rpc": self._reload,
            "/v1/load_lora_adapter": self._load_adapter,
            "/v1/unload_lora_adapter": self._unload_adapter,
            "/update_weight_version": self._relabel,
            "/init_weight_transfer_engine": self._connect,
            "/start_weight_update": self._start_update,
            "/update_weights": self._update,
            "/finish_weight_update": self._finish_update,
            "/shutdown_weight_transfer_engine": self._disconnect,
            "/weight_checker": self._checksums,
        }
        if not is_teacher:
            actions |= controls

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> Any:
            refused = refusal(request.headers, secret, address)
            if not secret and is_loopback(address) and is_from_other_user(request):
                refused = 403, "This is another user's server. With a key, they can share it."
            return _error(*refused) if refused else await handler(request)

        application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[guard])
        application.add_routes(web.get(path, partial(_tell, fact)) for path, fact in facts.items())
        application.add_routes(web.post(path, partial(_act, act)) for path, act in actions.items())
        return application

    async def _generate(self, request: web.Request) -> Any:
        raw = await request.read()
        body = msgspec.json.decode(raw, type=protocol.Generate)
        images = await self._read_images(body)
        self._check(body, msgspec.json.decode(raw)["sampling_params"])
        params = body.sampling_params
        seed = self._seeds.getrandbits(63) if params.seed in (None, -1) else params.seed or 0
        adapter = "" if body.model in (None, self._name) else body.model or ""
        sequences = [
            Sequence(self._model, body, i, seed + i, adapter, images) for i in range(params.n)
        ]
        try:
            await self._run(self._engine.add, sequences)
            choices = [await asyncio.wrap_future(sequence.reply) for sequence in sequences]
        finally:
            for sequence in sequences:
                sequence.reply.cancel()
        if self._returns_masks:
            for choice, sequence in zip(choices, sequences, strict=True):
                choice.sampling_mask = sequence.masks or None
        prompt, completion = len(body.token_ids), sum(len(c.token_ids) for c in choices)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        scored = sequences[0].prompt_logprobs
        name = adapter or self._name
        reply: dict[str, Any] = {"model": name, "usage": usage, "choices": choices}
        reply["prompt_logprobs"] = scored
        if body.return_token_ids:
            places = images and {"image": images.placeholders}
            reply |= {"prompt_token_ids": body.token_ids, "mm_placeholders": places}
        return reply

    async def _read_images(self, body: protocol.Generate) -> PromptImages | None:
        """Expands the prompt's placeholders."""
        if not body.content_parts:
            return None
        if not self._model.images:
            raise RequestError(400, "This server takes no images. Start it with --images.")
        if body.sampling_params.prompt_logprobs is not None:
            raise RequestError(400, "The embedded server gives no prompt_logprobs with images.")
        images = await self._run(self._model.images.read, body)
        body.token_ids = images.token_ids
        return images

    async def _detokenize(self, request: web.Request) -> Any:
        body = await _body(request, protocol.Detokenize)
        return {"prompt": await self._run(self._model.tokenizer.decode, body.tokens)}

    def _check(self, body: protocol.Generate, stated: dict[str, Any]) -> None:
        model, params = self._model, body.sampling_params
        if body.stream:
            raise RequestError(400, "The embedded server does not stream. Set stream to false.")
        if len(body.token_ids) >= model.max_length:
            raise RequestError(
                400,
                f"The prompt (length {len(body.token_ids)}) and one token of output are longer "
                f"than the maximum model length of {model.max_length}.",
            )
        named = [*(params.stop_token_ids or ()), *(params.logit_bias or ())]
        if (largest := max(body.token_ids + named)) >= model.vocab_size:
            raise RequestError(400, f"Token id {largest} is out of vocabulary")
        if params.routed_experts_prompt_start > len(body.token_ids):
            raise RequestError(400, "routed_experts_prompt_start is past the end of the prompt.")
        if params.n > (limit := self._engine.scheduler.max_sequences):
            raise RequestError(400, f"n must be at most max_num_seqs ({limit}), got {params.n}.")
        if self._returns_masks and not (params.temperature and params.top_k > 0):
            raise RequestError(400, "--return-sampling-mask needs temperature > 0 and top_k > 0.")
        for field, neutral in protocol.NEUTRAL.items():
            if stated.get(field) not in (None, neutral):
                raise RequestError(400, f"The embedded server does not implement {field}.")

    async def _pause(self, request: web.Request) -> Any:
        query = _query(request, protocol.Pause)
        await asyncio.wrap_future(await self._run(self._engine.pause, query.mode))
        if query.clear_cache:
            await self._run(self._engine.scheduler.clear_cache)
        return {"status": "paused"}

    async def _resume(self, request: web.Request) -> Any:
        await self._run(self._engine.resume)
        return {"status": "resumed"}

    async def _reset_encoder_cache(self, request: web.Request) -> None:
        """There is none: the tower runs for every prompt that is not in the prefix cache."""

    async def _sleep(self, request: web.Request) -> Any:
        query = _query(request, protocol.Sleep)
        await asyncio.wrap_future(await self._run(self._engine.stop, query.mode))
        if query.level:
            await self._run(self._engine.sleep, query.level)
        return {"status": "sleeping", "level": query.level}

    async def _wake_up(self, request: web.Request) -> Any:
        tags = request.query.getall("tags", [])
        awake = await self._run(self._engine.wake_up, tags)
        return {"status": "awake" if awake else "sleeping", "tags": tags or None}

    async def _reload(self, request: web.Request) -> Any:
        body = await _body(request, protocol.Rpc)
        if body.method != "reload_weights" or "weights_path" not in body.kwargs:
            raise RequestError(500, "The only method is reload_weights, with a weights_path.")
        folder = body.kwargs["weights_path"]
        await self._run(self._engine.change_weights, self._weights.reload, folder)
        return {"results": [None]}

    async def _load_adapter(self, request: web.Request) -> Any:
        body, engine = await _body(request, protocol.LoadAdapter), self._engine
        name, adapters = body.lora_name, engine.scheduler.adapters
        if name == self._name or (name in adapters.folders and not body.load_inplace):
            raise RequestError(400, f"'{name}' has already been loaded. Set load_inplace.")
        await self._run(engine.change_weights, partial(adapters.load, name), body.lora_path)
        return {"message": f"Adapter {name} loaded"}

    async def _unload_adapter(self, request: web.Request) -> Any:
        body = await _body(request, protocol.AdapterName)
        await self._run(self._engine.unload_adapter, body.lora_name)
        return {"message": f"Adapter {body.lora_name} unloaded"}

    async def _relabel(self, request: web.Request) -> Any:
        body = await _body(request, protocol.NewVersion)
        await self._run(setattr, self._weights, "version", body.new_version)
        return {"success": True, "new_version": body.new_version}

    async def _connect(self, request: web.Request) -> Any:
        body = await _body(request, protocol.InitTransfer)
        await self._run(self._weights.connect, body.init_info)
        return {"message": "Weight transfer initialized"}

    async def _start_update(self, request: web.Request) -> Any:
        await self._run(self._weights.start)
        return {"message": "Weight update started"}

    async def _update(self, request: web.Request) -> Any:
        body = await _body(request, protocol.UpdateWeights)
        await self._run(self._engine.change_weights, self._weights.receive, body.update_info)
        return {"message": "Weights updated"}

    async def _finish_update(self, request: web.Request) -> Any:
        body = await _body(request, protocol.FinishUpdate)
        await self._run(self._weights.finish, body.weight_version)
        return {"message": "Weight update finished"}

    async def _disconnect(self, request: web.Request) -> Any:
        await self._run(self._weights.disconnect)
        return {"message": "Weight transfer shut down"}

    async def _checksums(self, request: web.Request) -> Any:
        await _body(request, protocol.CheckWeights)
        return {"checksums": await self._run(self._weights.checksums)}

    async def _run(self, command: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.wrap_future(self._engine.submit(partial(command, *arguments)))
        except RequestError:
            raise
        except Exception as error:
            raise RequestError(500, str(error)) from error


async def _body(request: web.Request, shape: type[T]) -> T:
    return msgspec.json.decode(await request.read() or b"{}", type=shape)


def _query(request: web.Request, shape: type[T]) -> T:
    return msgspec.convert(dict(request.query), shape, strict=False)


async def _tell(fact: Callable[[], Any], request: web.Request) -> web.Response:
    return _reply(fact())


async def _act(handler: Handler, request: web.Request) -> web.Response:
    try:
        return _reply(await handler(request))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return _error(400, str(error))
    except RequestError as error:
        return _error(error.status, str(error))


def _error(status: int, message: str) -> web.Response:
    body = {"message": message, "type": HTTPStatus(status).phrase, "param": None, "code": status}
    return _reply({"error": body}, status)


def _reply(body: Any, status: int = 200) -> web.Response:
    if body is None:
        return web.Response()
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )
