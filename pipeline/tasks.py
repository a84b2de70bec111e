"""A run's tasks in Redis, from the backlog to their entry in the log.

`Backlog` adds tasks. Through `Leases`, a rollout worker claims a task, holds it and commits its one
log entry. `count_tasks` and `list_tasks` tell `status` and `audit` where the tasks are.
"""

import random
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from rollstream.common.limits import for_the_log
from rollstream.common.media import hashes_in
from rollstream.pipeline.blobs import attach, detach, store_images, with_images
from rollstream.pipeline.spool import CHUNK_ROWS, Spool
from rollstream.pipeline.steering import row_of, withdrawn_rows
from rollstream.pipeline.store import Store, TooLargeError, refuse_too_large
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import (
    Failure,
    Group,
    Row,
    Server,
    Task,
    all_wasted,
    decode,
    encode,
)

CLOSED = "This run is closed and takes no more prompts. Start a new one with `train --fresh`."

# When a worker dies, nobody knows which of its tasks crashed it, so each becomes a suspect. The
# more workers a task was lost with, the fewer other suspects may run beside it. It is marked failed
# after six, the last two while it was the worker's only suspect. The evaluator does the same.
SUSPECT_ROOM = 16
ROOM_NEEDED = (0, 1, 4, 16)  # after 1, 2, 3 and 4 or more lost attempts
MAX_LOST_ATTEMPTS = len(ROOM_NEEDED) + 2


class Enqueued(NamedTuple):
    added: int
    known: int
    """Tasks that the run had already."""


class Backlog:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def add(
        self,
        spool: Spool,
        epochs: int,
        seed: int | None,
        *,
        even_if_closed: bool = False,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Enqueued:
        """Add the tasks of epochs 0 to `epochs` - 1 that are missing. No seed: keep the order."""
        store = self.store
        if not even_if_closed and (await store.counters()).get("closed"):
            raise InputError(CLOSED)
        size, largest = spool.largest
        await refuse_too_large(store.redis, largest, size)
        if spool.id_scheme:
            await store.redis.hset(store.key("state"), "id_scheme", int(spool.id_scheme))
        sources = spool.ids_by_source()
        rows = sum(map(len, sources.values()))
        work = rows * (epochs + 1)  # Each row is stored, and then queued once for each epoch.
        done = added = 0
        for chunk in spool.contents():
            if isinstance(chunk, dict):
                await store_images(store, chunk)
                continue
            await store.redis.hset(store.key("rows"), mapping={id: row for id, _, row in chunk})
            done += len(chunk)
            progress(done, work)
        for epoch in range(epochs):
            for source, ids in sources.items():
                if seed is not None:
                    random.Random(f"{seed} {epoch} {source}").shuffle(ids)
                for start in range(0, len(ids), CHUNK_ROWS):
                    part = ids[start : start + CHUNK_ROWS]
                    new = await store.run(
                        "enqueue", source, epoch, " ".join(part), int(even_if_closed)
                    )
                    if new < 0:
                        raise InputError(CLOSED)
                    added += new
                    done += len(part)
                    progress(done, work)
        return Enqueued(added, rows * epochs - added)

    async def close(self) -> None:
        await self.store.redis.hset(self.store.key("state"), "closed", 1)

    async def reopen(self) -> None:
        await self.store.redis.hdel(self.store.key("state"), "finished")

    async def close_when_empty(self, finite: bool) -> None:
        await self.store.redis.hset(self.store.key("state"), "finite", int(finite))

    async def set_weights(self, weights: Mapping[str, float]) -> None:
        await self.store.run("set_mix", *(each for pair in weights.items() for each in pair))

    async def sizes(self) -> dict[str, int]:
        """Tasks that no worker has seen yet, by source."""
        redis, key = self.store.redis, self.store.key
        names = [name.decode() for name in await redis.hkeys(key("sources"))]
        return {name: await redis.llen(key(f"backlog:{name}")) for name in names}

    async def failures(self) -> dict[str, str]:
        failed = self.store.redis.hscan_iter(self.store.key("failed"), count=CHUNK_ROWS)
        return {task.decode(): reason.decode() async for task, reason in failed}

    async def retry_failed(self, task_ids: Sequence[str] = ()) -> list[str]:
        """Queue these failed tasks again, or all of them. Returns those that were queued."""
        tasks, queued = task_ids or list(await self.failures()), []
        for start in range(0, len(tasks), CHUNK_ROWS):
            queued += await self.store.run("retry_failed", *tasks[start : start + CHUNK_ROWS])
        return [task.decode() for task in queued]

    async def retry_once_rebuilt(self, task_ids: Sequence[str]) -> None:
        """Notes failed tasks that the next learner is to queue again when it rebuilds the queue.

        This is for a Redis that is behind the checkpoint.
        """
        for start in range(0, len(task_ids), CHUNK_ROWS):
            part = task_ids[start : start + CHUNK_ROWS]
            await self.store.redis.sadd(self.store.key("retry"), *part)


def room_needed(lost_attempts: int) -> int:
    """How much of a worker's `SUSPECT_ROOM` a task takes, after so many workers died with it."""
    return ROOM_NEEDED[min(lost_attempts, len(ROOM_NEEDED)) - 1] if lost_attempts else 0


def refuse_after_crashes(lost_attempts: int) -> None:
    """Raises TaskError for a task that is by now known to crash its worker."""
    if lost_attempts >= MAX_LOST_ATTEMPTS:
        raise TaskError(f"Set aside: {lost_attempts} workers crashed or hung while they ran it.")


class Lease(NamedTuple):
    id: bytes
    task: Task
    lost_attempts: int
    earlier_group: bytes = b""
    """The task's log entry from before the reward changed, if its replies can be used again."""

    @property
    def room(self) -> int:
        return room_needed(self.lost_attempts)


class Claim(NamedTuple):
    leases: list[Lease]
    servers: list[Server]
    """As they were when these tasks were admitted."""
    is_cut_short: bool
    """It ended early, so as not to hold Redis up, and there may be more to claim."""


class Leases:
    def __init__(self, store: Store, seconds: float) -> None:
        self.store = store
        self.milliseconds = int(seconds * 1000)
        self.worker = uuid.uuid4().hex

    async def claim(self, most: int, held: Iterable[Lease] = ()) -> Claim:
        room = SUSPECT_ROOM - sum(lease.room for lease in held)
        servers, claimed, is_cut_short = await self.store.run(
            "claim", self.worker, most, self.milliseconds, room, *ROOM_NEEDED
        )
        leases = [
            Lease(id, Task(task.decode(), decode(row, Row)), lost, group)
            for id, task, row, lost, group in claimed
        ]
        return Claim(leases, [decode(server, Server) for server in servers], bool(is_cut_short))

    async def load_task(self, lease: Lease) -> Task:
        """The lease's task, with the images that its row refers to. Raises TaskError."""
        return Task(lease.task.id, await with_images(self.store, lease.task.row))

    async def load_earlier_group(self, lease: Lease) -> Group | None:
        """The group that came with the task, unless it cannot be read or its images are gone."""
        if not lease.earlier_group:
            return None
        try:
            group: Group = decode(lease.earlier_group, Group)
            await attach(self.store, group)
        except (msgspec.DecodeError, UnicodeError, RecursionError, TaskError):
            return None
        return group

    async def renew(self, ids: Collection[bytes]) -> list[bytes]:
        """Renews leases. Returns the ids of those that were committed or went to another worker."""
        return list(await self.store.run("renew", self.worker, "renew", *ids))

    async def release(self, ids: Collection[bytes]) -> None:
        await self.store.run("renew", self.worker, "release", *ids)

    async def commit(self, lease: Lease, entry: Group | Failure) -> bool:
        """Logs the entry and ends the lease. False if another attempt was logged first.

        A group that is too large for Redis is logged as its task's failure.
        """
        images = detach(entry)
        if images:
            # Redis has the row's own images already.
            for name in hashes_in(lease.task.row.prompt):
                images.pop(name, None)
        data = encode(entry)
        try:
            await refuse_too_large(self.store.redis, "The group", len(data))
            for image in images.values():
                await refuse_too_large(self.store.redis, "An episode's image", len(image))
        except TooLargeError as error:
            row = for_the_log(lease.task.row, failed=True)
            entry = Failure(lease.task.id, row, str(error), wasted=all_wasted(entry))
            data, images = encode(entry), {}
        outcome, reason = "usable", ""
        if isinstance(entry, Failure):
            outcome, reason = "failed", entry.reason
        elif entry.filtered:
            outcome = "filtered"
        logged = lease.id, lease.task.id, data, outcome, reason
        return bool(await self.store.run("commit", *logged, *chain.from_iterable(images.items())))


class QueueCounts(Struct):
    """Tasks by where they are."""

    enqueued: int = 0
    waiting: int = 0
    leased: int = 0
    scoring: int = 0
    logged: int = 0
    """In the trajectory log, which is trimmed at each checkpoint."""
    failed: int = 0
    closed: bool = False
    withdrawn: int = 0
    """A withdrawn row's tasks count as waiting until their turn comes."""


class QueueContents(Struct):
    """The ids of the tasks in each part of the queue, all read at one instant."""

    intact: bool
    """Whether Redis has all that came after the checkpoint."""
    queued: list[str]
    """Waiting or leased."""
    logged: list[tuple[str, str]]
    """Past the checkpoint and not requeued, each with "usable", "filtered" or "failed"."""
    withdrawn: list[str]


async def count_tasks(store: Store, counters: dict[str, int]) -> QueueCounts:
    redis, key = store.redis, store.key
    offered = await redis.xlen(key("prompts"))
    leased = (await redis.xpending(key("prompts"), "workers"))["pending"] if offered else 0
    return QueueCounts(
        enqueued=counters.get("enqueued", 0),
        waiting=sum((await Backlog(store).sizes()).values()) + max(0, offered - leased),
        leased=leased,
        scoring=await redis.zcard(key("scoring")),
        logged=await redis.xlen(key("trajectories")),
        failed=await redis.hlen(key("failed")),
        closed=bool(counters.get("closed")),
        withdrawn=await redis.scard(key("withdrawn")),
    )


async def enqueued_tasks(store: Store) -> set[str]:
    """The ids of all tasks that were enqueued before the call, and perhaps of later ones."""
    rows = store.redis.hscan_iter(store.key("epochs"), count=CHUNK_ROWS)
    return {f"{row.decode()}.{epoch}" async for row, count in rows for epoch in range(int(count))}


async def tasks_to_retry(store: Store) -> set[str]:
    """Failed tasks that were requeued while Redis was behind the checkpoint."""
    tasks = store.redis.sscan_iter(store.key("retry"), count=CHUNK_ROWS)
    return {task.decode() async for task in tasks}


async def list_tasks(store: Store, checkpoint_id: str, position: str) -> QueueContents:
    """Lists where every task is.

    The log only grows, so it is read in parts. The rest, and its end, are read at one instant.

    That takes a transaction of plain reads, which is many times quicker than a script.
    """
    redis, key = store.redis, store.key
    leaving_rows = await withdrawn_rows(store)

    async def read_all(sources: list[bytes], after: bytes | str, transaction: Any) -> None:
        await store.run("list_log", after, transaction=transaction)
        transaction.hget(key("state"), "log_resets").hkeys(key("sources"))
        transaction.sismember(key("stamps"), checkpoint_id).xrange(key("prompts"))
        for name in ("requeued", "rejected", "withdrawn"):
            transaction.smembers(key(name))
        for source in sources:
            transaction.lrange(key(f"backlog:{source.decode()}"), 0, -1)

    entries: list[list[bytes]] = []
    resets = await redis.hget(key("state"), "log_resets")
    while True:
        more, is_at_end = await store.run("list_log", entries[-1][0] if entries else position)
        entries += more
        if not is_at_end:
            continue
        sources, after = await redis.hkeys(key("sources")), entries[-1][0] if entries else position
        (more, is_at_end), resets_now, sources_now, *found = await store.at_once(
            partial(read_all, sources, after)
        )
        entries += more
        if resets_now != resets:
            entries, resets = [], resets_now
        elif is_at_end and set(sources_now) <= set(sources):
            break

    intact, offered, requeued, rejected, withdrawn, *backlogs = found
    contents = QueueContents(
        intact=bool(intact),
        queued=[fields[b"task"].decode() for _, fields in offered],
        logged=[
            (task.decode(), "failed" if entry_id in rejected else outcome.decode())
            for entry_id, task, outcome in entries
            if task and entry_id not in requeued
        ],
        withdrawn=[task.decode() for task in withdrawn],
    )
    for task in (task.decode() for backlog in backlogs for task in backlog):
        (contents.withdrawn if row_of(task) in leaving_rows else contents.queued).append(task)
    return contents
