"""Keeps one server on the newest weights, and its record in the registry true."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec.structs import replace

from learner.snapshots import pinned
from pipeline.log import newest_weights
from pipeline.registry import Registry
from pipeline.store import Store
from rollout.control import ControlError, ServerControl
from schemas.config import Config
from schemas.errors import InputError, RestartError, TaskError
from schemas.messages import Server, Weights
from workers.process import race
from workers.syncing.deliveries import Delivery

if TYPE_CHECKING:
    from learner.transports import Staging

POLL_SECONDS = 1.0

T = TypeVar("T")
log = logging.getLogger(__name__)


class Outgoing:
    """The snapshot that is being sent. Where it is staged, all servers share that one copy."""

    def __init__(self, store: Store, folder: Path, staging: "Staging | None") -> None:
        self.store = store
        self.folder = folder
        self.staging = staging
        self._staged: Weights | None = None
        self._users = 0
        self._turn = asyncio.Lock()
        self._unused = asyncio.Event()

    @asynccontextmanager
    async def newest(self) -> AsyncIterator[tuple[Weights, Path] | None]:
        """None until a version is published, and while the learner is writing the next one."""
        with ExitStack() as held:
            async with self._turn:
                while (
                    (weights := await newest_weights(self.store)) != self._staged
                    and self._users
                    and self.staging
                ):
                    self._unused.clear()
                    await self._unused.wait()
                snapshot = weights and held.enter_context(pinned(self.folder, weights.label))
                if snapshot and weights != self._staged:
                    if self.staging:
                        self._staged = None
                        await asyncio.to_thread(self.staging.load, snapshot)
                    self._staged = weights
                self._users += 1
                held.callback(self._release)
            yield (weights, snapshot) if weights and snapshot else None

    def _release(self) -> None:
        self._users -= 1
        if not self._users:
            self._unused.set()


class Link:
    def __init__(
        self, config: Config, control: ServerControl, delivery: Delivery, outgoing: Outgoing
    ) -> None:
        self.config = config
        self.control = control
        self.delivery = delivery
        self.outgoing = outgoing
        self.registry = Registry(outgoing.store)
        self.draining = False
        self.wake = asyncio.Event()
        self._record = Server(control.url, "down")
        self._connected = False

    @property
    def is_gone(self) -> bool:
        return self.draining or self._record.state == "down"

    async def run(self) -> None:
        while True:
            self.wake.clear()
            self._record = await self.registry.server(self.control.url)
            # The count is in Redis, so that it also spaces out failures which restart the syncer.
            if self._record.failures:
                await asyncio.sleep(0.25 * 2 ** min(self._record.failures, 5))
            try:
                await self._tend()
            except (ControlError, TaskError, InputError, TimeoutError) as error:
                await self._fail(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self.wake.wait()

    async def _tend(self) -> None:
        if self.draining:
            return await self._mark(state="draining")
        if not self._connected and self._record.state == "down":
            model = self.config.model
            await self._watched(self.control.check_protocol(model.name, model.max_length or 0))
        label = await self._watched(self.control.label())
        record = self._record
        if record.state != "down" and not (record.weights and label == str(record.weights.label)):
            self._connected = False
            await self._mark(state="down", reason="it has restarted, and needs the weights")
        if (await self.outgoing.store.counters()).get("sleep"):
            return await self._sleep()
        if self._record.state == "ready" and record.weights == await newest_weights(
            self.outgoing.store
        ):
            return
        async with self.outgoing.newest() as newest:
            if newest:
                await self._watched(self._update(*newest))

    async def _update(self, weights: Weights, snapshot: Path) -> None:
        control, first, began = self.control, not self._connected, time.monotonic()
        if self._record.state != "down":
            await self._mark(state="updating")
        sleeping = self.config.inference.sleep and await control.is_sleeping()
        if sleeping:
            await control.post("/wake_up?tags=weights")
        # A server that we meet for the first time may hold prefixes under another run's salts.
        await control.pause(clear_cache=first)
        if first:
            await self.delivery.connect()
        await self.delivery.send(snapshot, weights.label)
        if sleeping:
            await control.post("/wake_up?tags=kv_cache")
        await control.post("/resume")
        paused, adapter = time.monotonic() - began, self.config.adapter_name
        # Only an idle server: on a busy one the probe would wait behind every other request.
        if self._record.state == "down":
            await control.check_logprobs(adapter or self.config.model.name)
        self._connected = True
        await self._mark(
            state="ready", weights=weights, reason="", failures=0, paused=paused, adapter=adapter
        )
        log.info("%s has version %s after %.3f s.", control.url, weights.label, paused)

    async def _sleep(self) -> None:
        if self._record.state != "asleep":
            await self._mark(state="updating")
            # Level 2 discards the weights, and with LoRA nobody would send the base again.
            level = 1 if self.config.adapter_name else 2
            await self._watched(self.control.post(f"/sleep?level={level}"))
            await self._mark(state="asleep")
            log.info("%s is asleep.", self.control.url)

    async def _watched(self, call: Awaitable[T]) -> T:
        """vLLM's engine answers between its steps, which can be long. /health answers at once."""
        async with asyncio.timeout(self.config.inference.sync_timeout):
            return cast(T, await race(call, self._fail_when_unhealthy()))

    async def _fail_when_unhealthy(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if not await self.control.is_healthy(self.config.run.lease):
                raise ControlError("it has stopped answering")

    async def _fail(self, error: Exception) -> None:
        """The server stays paused if it was: after a failed update its weights are a mixture."""
        reason = str(error) or "a call took longer than inference.sync_timeout"
        if reason != self._record.reason:
            log.warning("Server %s is out of use: %s", self.control.url, reason)
        self._connected = False
        await self._mark(state="down", reason=reason, failures=self._record.failures + 1)
        if await self.delivery.is_stuck():
            raise RestartError(f"A transfer to {self.control.url} is stuck: {reason}")
        others = [each for each in await self.registry.servers() if each.state != "down"]
        if isinstance(error, InputError) and not others:
            raise error

    async def _mark(self, **changes: Any) -> None:
        record = replace(self._record, **changes)
        if record != self._record and await self.registry.set_server(record):
            self._record = record
