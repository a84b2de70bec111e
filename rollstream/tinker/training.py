"""The routes of training clients. Each request becomes a command in the learner's log."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import pyrage
from aiohttp import web
from google.protobuf.message import DecodeError
from msgspec.structs import asdict

from rollstream.common.model_files import ModelShape
from rollstream.launch.tinker import can_adapt_head
from rollstream.pipeline.commands import ClientCommand
from rollstream.processes.process import race
from rollstream.rollout.protocol import derive_seed
from rollstream.schemas.errors import InputError
from rollstream.tinker import bodies, operations
from rollstream.tinker.bodies import body_of
from rollstream.tinker.operations import (
    Operation,
    SavedWeights,
    SaveKind,
    TrainingRun,
    id_of,
)
from rollstream.tinker.protobuf import LossReader, loss_reply, messages
from rollstream.tinker.saved_weights import SavedWeightsFolder
from rollstream.tinker.sessions import Sessions, session_of

MOST_METADATA_BYTES = 65_536

log = logging.getLogger(__name__)


class TrainingRoutes:
    def __init__(self, sessions: Sessions, saved: SavedWeightsFolder, shape: ModelShape) -> None:
        self.sessions, self.saved, self.shape = sessions, saved, shape
        self.config, self.commands = sessions.config, sessions.commands
        self._warned: set[str] = set()
        self._missed_since: dict[tuple[str, int], float] = {}

    async def create_model(self, request: web.Request) -> Any:
        body = await body_of(request, bodies.CreateModel)
        if not (lora := body.lora_config):
            raise InputError("lora_config is missing. Only LoRA adapters are trained.")
        chosen = (body.session_id, body.model_seq_id) if lora.seed is None else (lora.seed,)
        settings: dict[str, Any] = asdict(lora) | {"seed": derive_seed(*chosen)}
        adapter = operations.AdapterSpec(**settings, alpha=self.config.learner.lora_alpha)
        return await self._create(body, operations.CreateAdapter(adapter))

    async def load_weights(self, request: web.Request) -> Any:
        body = await body_of(request, bodies.LoadWeights)
        saved = await asyncio.to_thread(self.saved.existing, body.path, "weights")
        await asyncio.to_thread(self.saved.loadable, saved.id)
        creation = operations.CreateAdapter(saved.run.adapter, saved.id, body.optimizer)
        return await self._create(body, creation)

    async def _create(self, body: bodies.NewModel, creation: operations.CreateAdapter) -> Any:
        await self.sessions.check(body.session_id, body.base_model)
        if body.optimizer_config and body.optimizer_config.type != "adamw":
            raise InputError(f"The optimizer {body.optimizer_config.type!r:.50} is not served.")
        if (rank := creation.adapter.rank) > (most := self.config.tinker.max_rank):
            raise InputError(f"The rank {rank} is past tinker.max_rank = {most}.")
        if creation.adapter.train_unembed and not can_adapt_head(self.config, self.shape):
            raise InputError("train_unembed: vLLM cannot adapt so large a head. Set it to False.")
        model_id = f"{body.session_id}:train:{body.model_seq_id}"
        run = TrainingRun(model_id, self.config.model.name, creation.adapter, _metadata(body))
        await self.sessions.runs.add(model_id, run)
        return await self._submit(ClientCommand(model_id, 0, creation))

    async def get_info(self, request: web.Request) -> Any:
        run = await self.sessions.run((await body_of(request, bodies.OfModel)).model_id)
        names = {"model_name": run.base_model, "tokenizer_id": self.config.model.path}
        facts = {"is_lora": True, "lora_rank": run.adapter.rank, "model_name": run.base_model}
        return {"model_id": run.model_id, "model_data": names} | facts

    async def forward_backward(self, request: web.Request) -> Any:
        try:
            body = messages.ForwardBackwardRequest.FromString(await request.read())
        except DecodeError:
            raise InputError("forward_backward takes protobuf. Upgrade the SDK.") from None
        if body.seq_id < 1:
            raise InputError("seq_id starts at 1.")
        settings = self.config.tinker

        async def operation(run: TrainingRun) -> Operation:
            if body.loss_fn == "stable_reinforce" and run.model_id not in self._warned:
                self._warned.add(run.model_id)
                log.warning(
                    "%s asks for stable_reinforce, whose formula is not published. It is served "
                    "%s, which tinker.stable_reinforce names.",
                    run.model_id,
                    settings.stable_reinforce,
                )
            room = settings.max_request_mib * 2**20
            reader = LossReader(self.shape.vocabulary, self.shape.max_length, room)
            return await asyncio.to_thread(reader.read, body, settings.stable_reinforce)

        return await self._in_turn(body.model_id, body.seq_id, operation)

    async def optim_step(self, request: web.Request) -> Any:
        async def operation(run: TrainingRun) -> Operation:
            body = await body_of(request, bodies.StepRequest)
            if not body.adam_params:
                kind = body.optimizer_params.type if body.optimizer_params else None
                raise InputError(f"The optimizer {kind!r:.50} is not served. Send AdamParams.")
            return operations.AdamStep(**asdict(body.adam_params))

        turn = await body_of(request, bodies.InTurn)
        return await self._in_turn(turn.model_id, turn.seq_id, operation)

    async def save(self, kind: SaveKind, request: web.Request) -> Any:
        async def operation(run: TrainingRun) -> Operation:
            body = await body_of(request, bodies.SaveRequest)
            saved_id, name = id_of(f"{run.model_id}:{body.seq_id}"), body.path or ""
            saved = SavedWeights(saved_id, run, kind, name, _metadata(body), body.ttl_seconds)
            if kind == "sampler_weights" and body.sampling_session_seq_id is not None:
                saved.kind, saved.name = body.kind, ""
                sampler_id = f"{session_of(run.model_id)}:sample:{body.sampling_session_seq_id}"
                follows = run.model_id if body.kind == "inflight" else ""
                await self.sessions.samplers.add(
                    sampler_id, operations.SamplerRecord(saved_id, follows)
                )
                return operations.SaveAdapter(saved, sampler_id=sampler_id)
            if not name:
                raise InputError("The checkpoint needs a name.")
            return operations.SaveAdapter(saved, body.overwrite, _recipients(body))

        turn = await body_of(request, bodies.InTurn)
        return await self._in_turn(turn.model_id, turn.seq_id, operation)

    async def _in_turn(
        self, model_id: str, seq_id: int, read: Callable[[TrainingRun], Awaitable[Operation]]
    ) -> Any:
        run = await self.sessions.run(model_id)
        try:
            operation = await read(run)
        except InputError as error:
            operation = operations.Refuse(str(error))
        return await self._submit(ClientCommand(model_id, seq_id, operation))

    async def _submit(self, command: ClientCommand[Operation]) -> Any:
        if not await self.commands.submit(command, self.config.tinker.max_waiting):
            raise web.HTTPTooManyRequests(text="The client is at tinker.max_waiting requests.")
        return {"request_id": f"{command.client}:{command.seq_id}", "model_id": command.client}

    async def result(self, request_id: str, patience: float) -> Any:
        """None if there is none yet."""
        model_id, _, number = request_id.rpartition(":")
        if not (number.isascii() and number.isdigit() and len(number) <= 10):
            raise operations.NotFound(f"There is no request {request_id!r:.100}.")
        result = await race(self.commands.result(model_id, int(number)), asyncio.sleep(patience))
        if result is None:
            if await self.commands.has_expired(model_id, int(number)):
                raise web.HTTPGone(text="The result has expired, or its session has ended.")
            return None
        if result.error:
            return {"error": result.error, "category": "user"}
        return loss_reply(result.output) if result.output else result.fields

    async def fail_missing(self) -> None:
        """The SDK spends a `seq_id` on a request that it cannot send, or that is too large."""
        now, timeout, since = time.monotonic(), self.config.tinker.order_timeout, {}
        runs = await self.sessions.runs.all()
        for model_id in runs:
            for seq_id in await self.commands.missing(model_id):
                since[model_id, seq_id] = self._missed_since.get((model_id, seq_id), now)
        self._missed_since = since
        self._warned &= runs.keys()
        refusal = operations.Refuse(
            "It did not arrive within tinker.order_timeout of a later request."
        )
        for (model_id, seq_id), missed in since.items():
            if now - missed > timeout:
                command = ClientCommand[Operation](model_id, seq_id, refusal)
                await self.commands.submit(command, most_waiting=seq_id + 1)


def _metadata(body: bodies.NewModel | bodies.SaveRequest) -> dict[str, str] | None:
    """The SDK sends any values and reads back only text, so one number would break all listings."""
    if (given := body.user_metadata) is None:
        return None
    if len(json.dumps(given)) > MOST_METADATA_BYTES:
        raise InputError(f"user_metadata is larger than {MOST_METADATA_BYTES} bytes as JSON.")
    return {key: each if isinstance(each, str) else json.dumps(each) for key, each in given.items()}


def _recipients(body: bodies.SaveRequest) -> list[str]:
    for each in (recipients := body.age_encryption_recipients or []):
        try:
            pyrage.x25519.Recipient.from_str(each)
        except pyrage.RecipientError:
            raise InputError("age_encryption_recipients: each must be an age1... key.") from None
    return recipients
