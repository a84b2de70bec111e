"""Lets no more episodes use a server at once than its KV cache holds.

vLLM evicts the least recently used prefix. With more episodes than fit, each would lose its context
just before its next turn. So an episode gets room on one server, and keeps it while its tools run.
The others wait before their next turn, the oldest first. As in ThunderAgent (arXiv 2602.13692).
"""

import asyncio
import itertools
import logging
import zlib
from array import array
from bisect import insort
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from rollstream.rollout.protocol import Completion
from rollstream.rollout.router import Router

# Episodes are let in up to the first share of a cache, and the youngest are sent out above the
# second. The rest is for ended episodes, which vLLM cannot be told to evict first.
ADMIT_SHARE, EVICT_SHARE = 0.7, 0.85
# About as long as a GPU takes to fill its cache. To keep room idle for longer would cost more than
# to compute its context again.
HOLD_SECONDS = 10.0
# Contexts are compared in blocks of this many tokens, so that a shared prefix counts once.
BLOCK = 128
# A block counts for this many turns after its last use, since an episode's agents take turns.
BLOCK_TURNS = 4
# The weight of the newest value in a running mean.
SMOOTHING = 0.02

_AGE = attrgetter("number")

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Room:
    """What one episode takes of a cache."""

    number: int
    affinity: str
    group_affinity: str
    blocks: dict[int, int] = field(default_factory=dict)
    """The hash of each whole block's prefix, with the turn that last used it."""
    rest: int = 0
    """Tokens in no block: the context's end, its images, and the reply."""
    image_tokens: int = 0
    turns: int = 0
    requests: int = 0
    cache: "ServerCache | None" = None
    is_admitted: asyncio.Event = field(default_factory=asyncio.Event)
    idle_since: float | None = None
    expiry: asyncio.TimerHandle | None = None


@dataclass
class ServerCache:
    url: str
    rooms: set[Room] = field(default_factory=set)
    users: Counter[int] = field(default_factory=Counter)
    """How many rooms have each block."""
    rest: int = 0

    @property
    def used(self) -> int:
        return BLOCK * len(self.users) + self.rest

    def used_with(self, room: Room) -> int:
        new_blocks = sum(block not in self.users for block in room.blocks)
        return self.used + BLOCK * new_blocks + room.rest

    def add(self, room: Room) -> None:
        self.rooms.add(room)
        self.users.update(room.blocks.keys())
        self.rest += room.rest

    def remove(self, room: Room) -> None:
        self.rooms.remove(room)
        self.rest -= room.rest
        for block in room.blocks:
            if others := self.users.pop(block) - 1:
                self.users[block] = others


class CacheAdmission:
    """It holds nothing back unless every server has said how large its cache is."""

    def __init__(self, router: Router) -> None:
        self._share = 1.0
        self.waiting: list[Room] = []
        self._router = router
        self._caches: dict[str, ServerCache] = {}
        self._unsized: set[str] = set()
        """The live servers that have not said how large their cache is."""
        self._told_of: set[str] = set()
        self._numbers = itertools.count()
        self._reply_tokens = self._reply_squares = 0.0
        """Running means of a reply's length, and of its square."""
        self._quick_tools = 1.0
        """A running mean of whether a tool ended within the hold."""
        router.on_change = self._follow_servers

    def set_share(self, share: float) -> None:
        """Leaves the rest of each cache to other processes that play episodes."""
        self._share = share
        self._admit()

    @contextmanager
    def room(self, group_affinity: str) -> Iterator[Room]:
        """An episode's place in line. Its room is free again when the block ends."""
        with self._router.affinity() as affinity:
            room = Room(next(self._numbers), affinity, group_affinity)
            try:
                yield room
            finally:
                self._release(room)

    @asynccontextmanager
    async def turn(self, room: Room, context: "array[int]") -> AsyncIterator[str]:
        """Waits for room for these ids, and yields the affinity to send them with."""
        if not self._caches:
            self._tell_of_unsized()
            yield room.group_affinity
            return
        self._end_idling(room)
        room.requests += 1
        try:
            self._grow(room, context)
            if not room.cache:
                if room not in self.waiting:
                    room.is_admitted.clear()
                    insort(self.waiting, room, key=_AGE)
                self._admit()
                await room.is_admitted.wait()
            yield room.affinity
        finally:
            room.requests -= 1
            if not room.requests:
                self._begin_idling(room)

    def note_reply(self, room: Room, context: "array[int]", reply: Completion) -> None:
        room.image_tokens = max(len(reply.expanded_prompt) // 4 - len(context), 0)
        tokens = len(reply.token_ids)
        self._reply_tokens += SMOOTHING * (tokens - self._reply_tokens)
        self._reply_squares += SMOOTHING * (tokens**2 - self._reply_squares)

    def _tell_of_unsized(self) -> None:
        for url in self._unsized - self._told_of:
            self._told_of.add(url)
            log.info(
                "%s gives no size of a prefix cache at /metrics, so no episode waits for room on "
                "any server. If contexts are evicted between turns, lower rollout.concurrency.",
                url,
            )

    @property
    def _reply_room(self) -> int:
        """How long a reply is while it is sampled, on average over time. Long ones last longer."""
        return round(self._reply_squares / (2 * self._reply_tokens)) if self._reply_tokens else 0

    def _size(self, cache: ServerCache) -> float:
        return self._share * self._router.servers[cache.url].cache_tokens

    def _grow(self, room: Room, context: "array[int]") -> None:
        cache, view, digest = room.cache, memoryview(context), 0
        if cache:
            cache.remove(room)
        room.turns += 1
        for end in range(BLOCK, len(context) + 1, BLOCK):
            digest = zlib.crc32(view[end - BLOCK : end], digest)
            room.blocks[digest] = room.turns
        room.blocks = {b: t for b, t in room.blocks.items() if room.turns - t < BLOCK_TURNS}
        room.rest = len(context) % BLOCK + room.image_tokens + self._reply_room
        if cache:
            cache.add(room)
            while cache.used > EVICT_SHARE * self._size(cache) and len(cache.rooms) > 1:
                self._vacate(max(cache.rooms, key=_AGE))

    def _admit(self) -> None:
        homes = self._router.homes
        while self.waiting:
            room = self.waiting[0]
            # One that is larger than any cache runs alone.
            fitting = {
                url: cache
                for url, cache in self._caches.items()
                if not cache.rooms or cache.used_with(room) <= ADMIT_SHARE * self._size(cache)
            }
            if self._caches and not fitting:
                return
            del self.waiting[0]
            room.is_admitted.set()
            if fitting:
                emptiest = min(fitting.values(), key=lambda each: each.used / self._size(each))
                known = (homes.get(room.affinity, ""), homes.get(room.group_affinity, ""))
                room.cache = next(filter(None, map(fitting.get, known)), emptiest)
                room.cache.add(room)
                homes[room.affinity] = homes[room.group_affinity] = room.cache.url

    def _begin_idling(self, room: Room) -> None:
        loop, home = asyncio.get_running_loop(), self._router.homes.get(room.affinity)
        room.idle_since = loop.time()
        # After a fault, the router may have sent the request elsewhere.
        if room.cache and room.cache.url == home and self._quick_tools > 0.5:
            room.expiry = loop.call_later(HOLD_SECONDS, self._release, room)
        else:
            self._release(room)

    def _end_idling(self, room: Room) -> None:
        if room.expiry:
            room.expiry.cancel()
        if room.idle_since is not None:
            was_quick = asyncio.get_running_loop().time() - room.idle_since < HOLD_SECONDS
            self._quick_tools += SMOOTHING * (was_quick - self._quick_tools)
            room.idle_since = None

    def _release(self, room: Room) -> None:
        if room.expiry:
            room.expiry.cancel()
        if not room.cache and room in self.waiting:
            self.waiting.remove(room)
        self._vacate(room)
        self._admit()

    def _vacate(self, room: Room) -> None:
        if room.cache:
            room.cache.remove(room)
            room.cache = None

    def _follow_servers(self) -> None:
        live = [s for s in self._router.servers.values() if s.state not in ("down", "draining")]
        self._unsized = {each.url for each in live if not each.cache_tokens}
        urls = [] if self._unsized else [each.url for each in live]
        for url in self._caches.keys() - urls:
            for room in self._caches[url].rooms:
                room.cache = None
        self._caches = {url: self._caches.get(url) or ServerCache(url) for url in urls}
        self._admit()
