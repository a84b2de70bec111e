"""The syncer: finds the run's servers and gives each published version to all of them."""

import asyncio
import logging
import signal
import socket
import time
from urllib.parse import urlsplit

import aiohttp

from learner.snapshots import snapshot_folder
from pipeline.log import newest_weights
from pipeline.registry import Registry
from pipeline.store import Store
from rollout.control import ServerControl, base_url, control_session
from schemas.config import Config
from schemas.errors import RollstreamError
from workers.process import Heartbeat, background, cancel, join, on_signal, race
from workers.supervision.locks import only_one
from workers.syncing.deliveries import (
    AdapterDelivery,
    BroadcastDelivery,
    Delivery,
    DiskDelivery,
    IpcDelivery,
)
from workers.syncing.links import POLL_SECONDS, Link, Outgoing

log = logging.getLogger(__name__)


class Syncer:
    def __init__(self, config: Config, store: Store, http: aiohttp.ClientSession) -> None:
        self.config = config
        self.store = store
        self.http = http
        self.registry = Registry(store)
        self.transport = config.inference.transport
        self.staging = None
        if self.transport != "disk":
            from learner.transports import Staging

            self.staging = Staging.for_transport(self.transport)
        self.outgoing = Outgoing(
            store, snapshot_folder(config.folder, self.transport), self.staging
        )
        self._links: dict[str, tuple[Link, asyncio.Task[None]]] = {}
        self._resolved: dict[str, set[str]] = {}
        self._last_served = time.monotonic()

    async def run(self) -> None:
        event, wanted = b"0", None
        await self._resolve_urls()
        async with asyncio.TaskGroup() as self._tasks, background(self._keep_resolving()):
            while True:
                await self._follow_servers()
                counters = await self.store.counters()
                latest = await newest_weights(self.store), counters.get("sleep")
                if latest != wanted:
                    wanted = latest
                    for link, _ in self._links.values():
                        link.wake.set()
                event = await self.store.next_event(event, POLL_SECONDS)

    async def _follow_servers(self) -> None:
        draining = {url: False for urls in self._resolved.values() for url in urls}
        draining |= {
            each.url: each.draining for each in await self.registry.processes() if each.url
        }
        records = await self.registry.servers()
        for url in ({each.url for each in records} | set(self._links)) - set(draining):
            # Its heartbeat may only be late, as after an outage of Redis. A server that answers
            # keeps its requests.
            link, task = self._links.get(url, (None, None))
            if link and task:
                if not link.is_gone:
                    continue
                await cancel(task)
                del self._links[url]
            await self.registry.forget_server(url)
        for url in draining:
            if url not in self._links:
                control = ServerControl(self.http, url)
                link = Link(self.config, control, self._delivery(control), self.outgoing)
                self._links[url] = link, self._tasks.create_task(link.run())
            self._links[url][0].draining = draining[url]
        if not records or any(each.state != "down" or not each.failures for each in records):
            self._last_served = time.monotonic()
        elif time.monotonic() - self._last_served > self.config.inference.start_timeout:
            reasons = "; ".join(f"{each.url}: {each.reason}" for each in records)
            raise RollstreamError(f"No server came back within inference.start_timeout. {reasons}")

    def _delivery(self, control: ServerControl) -> Delivery:
        if self.config.adapter_name:
            return AdapterDelivery(control, self.config.adapter_name)
        if self.staging is None:
            return DiskDelivery(control)
        if self.transport == "ipc":
            return IpcDelivery(control, self.staging)
        timeout = self.config.inference.sync_timeout
        return BroadcastDelivery(control, self.staging, self.transport, timeout)

    async def _resolve_urls(self) -> None:
        for url in self.config.inference.urls:
            try:
                self._resolved[url] = await addresses(url)
            except OSError as error:
                # Earlier addresses stay. A link to the bare name would be a second to one server.
                if url not in self._resolved:
                    log.warning("Cannot resolve %s yet: %s", url, error)
                    self._resolved[url] = set()

    async def _keep_resolving(self) -> None:
        while True:
            await asyncio.sleep(2 * POLL_SECONDS)
            await self._resolve_urls()


async def addresses(url: str) -> set[str]:
    """A URL for each address of the host. With TLS the name stays, as the certificate needs it."""
    url = base_url(url)
    parts = urlsplit(url)
    if parts.scheme == "https":
        return {url}
    found = await asyncio.get_running_loop().getaddrinfo(
        parts.hostname, parts.port or 80, family=socket.AF_INET, type=socket.SOCK_STREAM
    )
    login = "".join(parts.netloc.rpartition("@")[:2])
    places = {f"{login}{each[4][0]!s}:{each[4][1]!s}" for each in found}
    return {parts._replace(netloc=place).geturl() for place in places}


async def main(config: Config) -> None:
    stop = on_signal(signal.SIGTERM, signal.SIGINT)
    async with (
        only_one(config.folder, "syncer"),
        join(config) as store,
        control_session() as http,
    ):
        syncer = Syncer(config, store, http)
        await race(syncer.run(), Heartbeat(store, config.run.lease, "syncer").run(), stop.wait())
