"""Chooses a server for each session, and calls requests back from servers that went down."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from schemas.messages import Server

# A server is back from an update in a moment. Passing it over at once would send each newly
# admitted batch to whichever server happened to finish first.
UPDATE_PATIENCE = 5.0


class Router:
    def __init__(self) -> None:
        self.servers: dict[str, Server] = {}
        self._homes: dict[str, str] = {}
        self._load: Counter[str] = Counter()
        self._deadlines: dict[str, set[asyncio.Timeout]] = defaultdict(set)
        self._changed = asyncio.Event()

    def update(self, servers: Iterable[Server]) -> None:
        latest = {server.url: server for server in servers}
        if latest == self.servers:
            return
        self.servers = latest
        for url, deadlines in self._deadlines.items():
            if url not in latest or latest[url].state == "down":
                for deadline in deadlines:
                    if not deadline.expired():
                        deadline.reschedule(0)
        self._changed.set()
        self._changed = asyncio.Event()

    def is_ready(self, url: str) -> bool:
        return url in self.servers and self.servers[url].state == "ready"

    async def ready_servers(self) -> list[Server]:
        while not (ready := [each for each in self.servers.values() if each.state == "ready"]):
            await self._changed.wait()
        return ready

    def finish_session(self, session: str) -> None:
        self._homes.pop(session, None)

    @asynccontextmanager
    async def route(
        self, session: str, load: int, timeout: float, avoid: str = ""
    ) -> AsyncIterator[Server]:
        """A ready server, once there is one. TimeoutError if it goes down or takes too long."""
        url = await self._choose(session, load, avoid)
        try:
            async with asyncio.timeout(timeout) as deadline:
                self._deadlines[url].add(deadline)
                try:
                    yield self.servers[url]
                finally:
                    self._deadlines[url].discard(deadline)
        finally:
            self._load[url] -= load

    async def _choose(self, session: str, load: int, avoid: str) -> str:
        """Returns a ready server's URL, with the request counted in its load."""
        states = {"ready", "updating"}
        while True:
            urls = [url for url, server in self.servers.items() if server.state in states]
            if not urls:
                await self._changed.wait()
                continue
            urls = [url for url in urls if url != avoid] or urls
            url = self._homes.get(session, "")
            if url not in urls:
                url = min(urls, key=lambda url: (self._load[url], random.random()))
                self._homes[session] = url
            self._load[url] += load
            try:
                await self._outwait_update(url)
            except asyncio.CancelledError:
                self._load[url] -= load
                raise
            if self.is_ready(url):
                return url
            self._load[url] -= load
            states = {"ready"}

    async def _outwait_update(self, url: str) -> None:
        if self.is_ready(url):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(UPDATE_PATIENCE):
                while url in self.servers and self.servers[url].state == "updating":
                    await self._changed.wait()
