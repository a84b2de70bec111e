"""The ways in which a snapshot reaches one server, between its pause and its resume."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from urllib.parse import urlsplit

from rollout.control import ControlError, ServerControl
from schemas.messages import Label

if TYPE_CHECKING:
    from learner.transports import BroadcastGroup, Staging

T = TypeVar("T")


class Delivery(Protocol):
    async def connect(self) -> None:
        """Make a paused server ready for updates, whatever an earlier sender left half done."""

    async def send(self, snapshot: Path, label: Label) -> None: ...

    async def is_stuck(self) -> bool:
        """After a failure: whether a collective still waits. Only ending the process stops it."""


class DiskDelivery:
    def __init__(self, control: ServerControl) -> None:
        self.control = control

    async def connect(self) -> None:
        pass

    async def send(self, snapshot: Path, label: Label) -> None:
        where = {"weights_path": str(snapshot)}
        await self.control.post("/collective_rpc", method="reload_weights", kwargs=where)
        await self.control.post("/update_weight_version", new_version=str(label))

    async def is_stuck(self) -> bool:
        return False


class AdapterDelivery(DiskDelivery):
    """The adapter has a name of its own, so a server that lacks it refuses every request."""

    def __init__(self, control: ServerControl, name: str) -> None:
        super().__init__(control)
        self.name = name

    async def send(self, snapshot: Path, label: Label) -> None:
        await self.control.post(
            "/v1/load_lora_adapter", lora_name=self.name, lora_path=str(snapshot), load_inplace=True
        )
        await self.control.post("/update_weight_version", new_version=str(label))


class IpcDelivery:
    def __init__(self, control: ServerControl, staging: "Staging") -> None:
        self.control = control
        self.staging = staging

    async def connect(self) -> None:
        await _end_open_update(self.control)
        await self.control.post("/init_weight_transfer_engine", init_info={"packed": False})

    async def send(self, snapshot: Path, label: Label) -> None:
        await self.control.post("/start_weight_update")
        await self.control.post("/update_weights", update_info=self.staging.ipc_update_info())
        await self.control.post("/finish_weight_update", weight_version=str(label))

    async def is_stuck(self) -> bool:
        return False


class BroadcastDelivery:
    """NCCL, or gloo to the embedded server, with a group for this server alone."""

    def __init__(
        self, control: ServerControl, staging: "Staging", backend: str, timeout: float
    ) -> None:
        self.control = control
        self.staging = staging
        self.backend = backend
        self.timeout = timeout
        self._group: BroadcastGroup | None = None
        self._collective: Future[Any] | None = None

    async def connect(self) -> None:
        from learner.transports import BroadcastGroup

        await _end_open_update(self.control)
        if self._group:
            await self._blocking(self._group.close)
        workers, host = await self.control.world_size(), address_towards(self.control.url)
        group = self._group = await self._blocking(
            lambda: BroadcastGroup(self.backend, host, workers, self.timeout)
        )
        call = self.control.post("/init_weight_transfer_engine", init_info=group.init_info)
        await self._together(call, group.join)

    async def send(self, snapshot: Path, label: Label) -> None:
        group = self._group
        assert group
        await self.control.post("/start_weight_update")
        call = self.control.post("/update_weights", update_info=self.staging.update_info())
        await self._together(call, lambda: group.send(self.staging.tensors))
        await self.control.post("/finish_weight_update", weight_version=str(label))

    async def is_stuck(self) -> bool:
        if self._collective and not self._collective.done():
            await asyncio.sleep(1)
        return bool(self._collective and not self._collective.done())

    async def _together(
        self, call: Coroutine[Any, Any, None], collective: Callable[[], None]
    ) -> None:
        """Watches both: a server that fails says why over HTTP, and leaves the sender waiting."""
        sending = asyncio.ensure_future(self._blocking(collective))
        try:
            await call
            await sending
        finally:
            if not sending.cancel():
                sending.exception()

    async def _blocking(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(ControlError(f"{self.backend}: {error}"))

        self._collective = future
        # Not the loop's executor, which would wait for a stuck thread at exit.
        threading.Thread(target=work, daemon=True).start()
        return await asyncio.wrap_future(future)


async def _end_open_update(control: ServerControl) -> None:
    # This fails if no update is open, or a partial one is. Either way none is open afterwards.
    with suppress(ControlError):
        await control.post("/finish_weight_update")


def address_towards(url: str) -> str:
    """This machine's address on the route to the URL's host. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname or "127.0.0.1", 9))
        return str(probe.getsockname()[0])
