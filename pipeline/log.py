"""The trajectory log as the learner reads it, and the stream in which it publishes its weights.

`LearnerQueue` makes the learner's calls to Redis. `BatchReader` divides the log into batches, and
what a batch holds depends on the log alone, never on timing. Where `max_staleness` needs an older
group trained first, the younger ones move to the log's end before the batch is trained. So a replay
finds them in the order in which they were trained, and has nothing to decide.
"""

import asyncio
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from rollstream.common.limits import fault_of
from rollstream.pipeline import steering
from rollstream.pipeline.blobs import attach, bytes_kept_for
from rollstream.pipeline.deadlines import AgeBound, Deadlines
from rollstream.pipeline.spool import CHUNK_ROWS
from rollstream.pipeline.store import Store
from rollstream.pipeline.tasks import Backlog, enqueued_tasks, list_tasks, tasks_to_retry
from rollstream.schemas.errors import InputError, RestartError, RollstreamError, TaskError
from rollstream.schemas.messages import (
    End,
    Entry,
    Failure,
    Group,
    Label,
    Row,
    Weights,
    decode,
    encode,
)

START = "0-0"
# A read keeps Redis from its other clients.
READ_BYTES = 2 << 20

Redo = Literal["nothing", "scoring", "sampling"]
"""What must be done again for untrained groups. With "nothing", only those of removed rows go."""

Outcome = Literal["trained", "filtered", "requeued", "failed"]


class StoredEntry(NamedTuple):
    id: str
    entry: Entry
    size: int


def entry_order(entry_id: str) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split("-")))


class LearnerQueue:
    """The learner's calls to Redis: it reads the log, requeues tasks and publishes versions.

    Every write checks that this learner still owns the run and that Redis has lost nothing.
    """

    def __init__(self, store: Store, incarnation: int) -> None:
        self.store = store
        self.incarnation = incarnation
        self.requeued: set[str] = set()
        """Entries whose task has had another attempt, and that must never be trained."""
        self._calls = 0
        self._turn = asyncio.Lock()
        self._read_count = 1

    async def begin(self, run_id: str, checkpoint_id: str) -> str:
        """Take over the run. Says how Redis stands to the checkpoint with this id.

        "intact": it has all that came after. "behind": it has not. "new": no learner has used it.
        """
        found = await self.store.run("begin", self.incarnation, run_id, checkpoint_id)
        if found == b"foreign":
            raise InputError(
                "Redis holds a run of this name that belongs to another run folder. Choose "
                "another run.name, or set the old run aside with `train --fresh`."
            )
        self._check(found)
        requeued = await self.store.redis.smembers(self.store.key("requeued"))
        self.requeued = {entry_id.decode() for entry_id in requeued}
        return str(found.decode())

    async def rebuild(self, finished: Mapping[str, str], trained: int) -> None:
        """Start the queue anew without the `finished` tasks, which map to why they failed.

        Redis stays behind the checkpoint until it has a new one's id. So if this is interrupted,
        the next learner begins it again.
        """
        await self._run("rebuild", trained)
        self.requeued.clear()
        retried = await tasks_to_retry(self.store)
        done = {task: why for task, why in finished.items() if not (why and task in retried)}
        await self._run_in_chunks("note_finished", list(chain.from_iterable(done.items())))
        # Before the backlogs are read, so that a task which is enqueued meanwhile is seen there.
        enqueued = await enqueued_tasks(self.store)
        for source in await Backlog(self.store).sizes():
            await steering.remove(self.store, source, done)
        queue = await list_tasks(self.store, "", START)
        in_flight = enqueued.difference(done, queue.queued, queue.withdrawn)
        by_epoch = sorted(in_flight, key=lambda task: (int(task.rpartition(".")[2]), task))
        await self._run_in_chunks("offer", by_epoch)

    async def read(self, after: str, wait: float = 0) -> list[StoredEntry]:
        read = await self.store.redis.xread(
            {self.store.key("trajectories"): after},
            count=self._read_count,
            block=int(wait * 1000) or None,
        )
        if not read:
            return []
        entries = []
        for entry_id, fields in read[0][1]:
            entry = await self._entry(entry_id, fields)
            size = len(fields[b"entry"]) + bytes_kept_for(entry)
            entries.append(StoredEntry(entry_id.decode(), entry, size))
        await self._run("confirm_read", entries[-1].id)
        self._read_count = max(1, min(32, READ_BYTES // max(each.size for each in entries)))
        return entries

    async def _entry(self, entry_id: bytes, fields: dict[bytes, bytes]) -> Entry:
        """Decodes an entry. One that would crash every learner is read as its task's failure."""
        try:
            entry: Entry = decode(fields[b"entry"], Entry)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            row, fault = Row(""), f"Its entry in the log cannot be read: {error!s:.200}."
        else:
            if isinstance(entry, End):
                return entry
            fault = await self._complete(entry)
            if not fault:
                return entry
            row = entry.row
        if entry_id.decode() in self.requeued:
            return Group(fields[b"task"].decode(), row, [])
        await self._run("reject", entry_id, fault)
        return Failure(fields[b"task"].decode(), row, fault)

    async def _complete(self, entry: Group | Failure) -> str:
        """Gives the entry its images. Returns why a group cannot be trained, or ""."""
        try:
            await attach(self.store, entry)
        except TaskError as error:
            return str(error) if isinstance(entry, Group) else ""
        return fault_of(entry) if isinstance(entry, Group) else ""

    async def tail(self) -> str:
        last = await self.store.redis.xrevrange(self.store.key("trajectories"), count=1)
        return last[0][0].decode() if last else START

    async def in_flight(self) -> tuple[str, dict[str, int]]:
        """The log's tail, and the oldest version that may have sampled each task then in flight."""
        tail, found = await self.store.run("in_flight")
        pairs = zip(found[::2], found[1::2], strict=True)
        return tail.decode(), {task.decode(): int(float(version)) for task, version in pairs}

    async def postpone(self, entry_id: str, images: Iterable[str]) -> None:
        await self._run("postpone", entry_id, *images)

    async def requeue(self, entry_id: str, task_id: str) -> None:
        await self._run("requeue", entry_id, task_id)
        self.requeued.add(entry_id)

    async def take_back(self, redo: Redo) -> tuple[int, int, int]:
        """Offers the tasks of untrained attempts again. Call it only right after a checkpoint.

        Returns how many groups will be scored again, sampled again, and not trained at all.
        """
        rescored, resampled, withdrawn = await self._run("take_back", redo)
        return rescored, resampled, withdrawn

    async def end(self, last_read: str, *, mark: bool) -> bool:
        """True if the data has ended. With `mark`, the log then gets an end marker."""
        return bool(await self._run("end", last_read, encode(End()) if mark else b""))

    async def publish(self, version: int, trained: int, window: int) -> None:
        weights = Weights(Label(self.incarnation, version), trained)
        await self._run("publish", version, encode(weights), window)

    async def ask_servers_to_sleep(self) -> None:
        """Asks the servers to free their GPU memory until the next version is published."""
        await self._run("flag", "sleep")

    async def finish(self) -> None:
        await self._run("flag", "finished")

    async def new_checkpoint_id(self) -> str:
        """Makes a random id for a checkpoint, and stores it in Redis too.

        If Redis later lacks the id, it has lost data since that checkpoint.
        """
        checkpoint_id = uuid.uuid4().hex
        await self._run("add_checkpoint", checkpoint_id)
        return checkpoint_id

    async def trim(self, checkpoint_id: str, position: str) -> None:
        behind = {id for id in self.requeued if entry_order(id) <= entry_order(position)}
        await self._run("trim", checkpoint_id, position, *behind)
        self.requeued -= behind

    async def _run(self, script: str, *args: Any) -> Any:
        async with self._turn:
            result = await self.store.run(script, self.incarnation, self._calls + 1, *args)
            self._check(result)
            self._calls += 1
            return result

    async def _run_in_chunks(self, script: str, args: list[str]) -> None:
        for start in range(0, len(args), 2 * CHUNK_ROWS):
            await self._run(script, *args[start : start + 2 * CHUNK_ROWS])

    @staticmethod
    def _check(result: object) -> None:
        if result == b"fenced":
            raise RollstreamError("Another learner has taken over this run.")
        if result == b"lost":
            raise RestartError("Redis has lost its latest writes; going back to the checkpoint.")


async def newest_weights(store: Store) -> Weights | None:
    last = await store.redis.xrevrange(store.key("weights"), count=1)
    return decode(last[0][1][b"weights"], Weights) if last else None


class GroupBatch(Struct):
    """A batch's groups, with the entries between them that were passed over."""

    position: str
    """The id of the last log entry that it covers."""
    entries: list[tuple[Outcome, Group | Failure]] = []
    groups: list[Group] = []
    size: int = 0
    postponed: int = 0
    """Finished groups that it left to later batches, to make room for older ones."""

    @property
    def requeued(self) -> list[Group]:
        groups = (entry for outcome, entry in self.entries if outcome == "requeued")
        return [each for each in groups if isinstance(each, Group)]


class BatchReader:
    def __init__(self, queue: LearnerQueue, position: str) -> None:
        self.queue = queue
        self._batch, self._is_whole = GroupBatch(position), False
        self._unjudged: deque[StoredEntry] = deque()
        self._deadlines = Deadlines(0, {}, {})
        self._oldest_versions: dict[str, int] = {}
        """Of the groups that have been read and are not yet in a batch, by entry."""
        self._held: dict[str, Group] = {}
        """The usable groups that this batch has passed over, by entry."""
        self._yielded: set[str] = set()
        """The tasks of held and postponed groups, which are yielded only when first read."""

    async def fill(
        self,
        groups: int,
        usable: Callable[[Group], bool],
        wait: float,
        bound: AgeBound | None = None,
    ) -> AsyncIterator[tuple[str, Outcome, Group | Failure]]:
        """Yields each entry as it is judged, until the batch is whole or the log quiet for `wait`.

        With a `bound`, it keeps places for the groups that would otherwise grow too old.
        """
        batch = self._batch
        await self._look_ahead(bound)
        while len(batch.groups) < groups:
            free = groups - len(batch.groups)
            if not self._unjudged:
                oldest = self._held_by_age()[:free]
                if oldest and self._deadlines.allows(oldest[0], free, groups):
                    # Their place was kept for a task that gave no usable group.
                    await self._postpone(oldest)
                self._unjudged.extend(await self.queue.read(batch.position, wait))
                await self._look_ahead(bound)
            if not self._unjudged:
                if not await self.queue.end(batch.position, mark=bool(batch.entries)):
                    return
                if not batch.entries:
                    break
                # The end marker that was just written closes this batch, in a replay too.
                continue
            batch.position, entry, size = self._unjudged.popleft()
            if isinstance(entry, End):
                if batch.entries:
                    break
                continue
            outcome = await self._judge(batch.position, entry, usable)
            is_new = outcome != "trained" or entry.task_id not in self._yielded
            if outcome != "trained" or not isinstance(entry, Group):
                self._add(outcome, entry, size)
            elif not bound or self._deadlines.allows(batch.position, free, groups):
                self._add(outcome, entry, size)
                batch.groups.append(entry)
            else:
                self._held[batch.position] = entry
                self._yielded.add(entry.task_id)
            if is_new:
                yield batch.position, outcome, entry
        batch.postponed = len(self._held)
        await self._postpone(self._held_by_age())
        self._is_whole = True

    def take(self) -> GroupBatch | None:
        """The batch, if it is whole. At the end of the data one comes short, and then one empty."""
        if not self._is_whole:
            return None
        batch, self._batch, self._is_whole = self._batch, GroupBatch(self._batch.position), False
        return batch

    def awaited_tasks(self) -> list[str]:
        """The oldest tasks in flight, if the batch that is being filled must wait for them."""
        tasks, steps_left = self._deadlines.most_urgent_tasks()
        return tasks if self._held or not steps_left else []

    def _add(self, outcome: Outcome, entry: Group | Failure, size: int) -> None:
        batch = self._batch
        batch.entries.append((outcome, entry))
        batch.size += size
        self._deadlines.remove(batch.position)
        self._yielded.discard(entry.task_id)

    async def _look_ahead(self, bound: AgeBound | None) -> None:
        """Finds the deadlines of all groups that are logged or in flight, at one instant.

        Tasks that are claimed later need none yet: admission leaves room for them.
        """
        if not bound:
            return
        tail, in_flight = await self.queue.in_flight()
        position = self._unjudged[-1].id if self._unjudged else self._batch.position
        while entry_order(position) < entry_order(tail):
            entries = await self.queue.read(position)
            self._unjudged.extend(e for e in entries if entry_order(e.id) <= entry_order(tail))
            position = entries[-1].id if entries else tail
        read = {id: entry for id, entry, _ in self._unjudged} | self._held
        known = self._oldest_versions
        self._oldest_versions = {
            id: known[id] if id in known else bound.oldest_version(entry)
            for id, entry in read.items()
            if isinstance(entry, Group) and not entry.filtered and id not in self.queue.requeued
        }
        self._deadlines = Deadlines(bound.floor, in_flight, self._oldest_versions)

    def _held_by_age(self) -> list[str]:
        return sorted(self._held, key=self._oldest_versions.__getitem__)

    async def _postpone(self, entry_ids: list[str]) -> None:
        for entry_id in entry_ids:
            await self.queue.postpone(entry_id, self._held.pop(entry_id).row.images or ())

    async def _judge(
        self, entry_id: str, entry: Group | Failure, usable: Callable[[Group], bool]
    ) -> Outcome:
        if isinstance(entry, Failure):
            return "failed"
        if entry.filtered:
            return "filtered"
        if entry_id not in self.queue.requeued and usable(entry):
            return "trained"
        await self.queue.requeue(entry_id, entry.task_id)
        return "requeued"
