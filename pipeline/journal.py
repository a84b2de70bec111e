"""Keeps the records of a leased task's episodes in Redis, until the task's entry is logged."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollstream.pipeline.blobs import compacted, restore
from rollstream.pipeline.store import Store, TooLargeError, refuse_too_large
from rollstream.pipeline.tasks import ROOM_NEEDED, Lease
from rollstream.schemas.journal import EpisodeRecord, JournalKey, JournalRecord
from rollstream.schemas.messages import decode, encode

# A task that has crashed so many workers, each time without getting further, starts from nothing.
MOST_CRASHES = len(ROOM_NEEDED)
# Seconds between two saves of the journals. A crash loses the turns of about that long.
SAVE_INTERVAL = 0.25


class _Stored(Struct, array_like=True):
    record: JournalRecord
    images: dict[str, bytes] = {}


def encode_record(record: JournalRecord | None) -> bytes:
    """A record that is to be deleted gives no bytes."""
    images: dict[str, bytes] = {}
    if isinstance(record, EpisodeRecord) and record.trajectory:
        record = replace(record, trajectory=compacted(record.trajectory, images))
    return encode(_Stored(record, images)) if record else b""


def decode_records(stored: Mapping[JournalKey, bytes]) -> dict[JournalKey, JournalRecord]:
    """A record that cannot be read is left out, and so is sampled again."""
    records = {}
    for key, data in stored.items():
        if not data:
            continue
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            found: _Stored = decode(data, _Stored)
            if isinstance(found.record, EpisodeRecord) and found.record.trajectory:
                restore(found.record.trajectory, found.images)
            records[key] = found.record
    return records


async def load(store: Store, lease: Lease) -> dict[JournalKey, JournalRecord]:
    name = store.key(f"episodes:{lease.task.id}")
    if lease.lost_attempts >= MOST_CRASHES:
        await store.redis.unlink(name)
    fields = await store.redis.hgetall(name)
    return decode_records(
        {JournalKey(*map(int, key.split())): data for key, data in fields.items()}
    )


class Changes(NamedTuple):
    lease: Lease
    records: Mapping[JournalKey, JournalRecord | None]
    forgives: bool
    """Whether the workers that were lost with the task no longer count against it."""


async def save(store: Store, worker: str, tasks: Iterable[Changes]) -> None:
    """All go in one round trip, since a busy worker has few."""
    calls = []
    for lease, records, forgives in tasks:
        fields = [(f"{k.episode} {k.turn}", encode_record(each)) for k, each in records.items()]
        # Its group will not fit either, and then fails with that reason.
        with suppress(TooLargeError):
            await refuse_too_large(store.redis, "", sum(len(data) for _, data in fields))
            calls.append((worker, lease.id, lease.task.id, int(forgives), *chain(*fields)))

    async def record(transaction: Any) -> None:
        for arguments in calls:
            await store.run("record_episodes", *arguments, transaction=transaction)

    if calls:
        await store.at_once(record)
