"""Keeps the records of a leased task's episodes in Redis, until the task's entry is logged."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollstream.pipeline.blobs import compacted, restore
from rollstream.pipeline.store import Store, TooLargeError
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


async def save(
    store: Store,
    worker: str,
    lease: Lease,
    changes: Mapping[JournalKey, JournalRecord | None],
    forgives: bool,
) -> None:
    """With `forgives`, the workers that were lost with the task no longer count against it."""
    fields = [(f"{key.episode} {key.turn}", encode_record(each)) for key, each in changes.items()]
    # Its group will not fit either, and then fails with that reason.
    with suppress(TooLargeError):
        held = worker, lease.id, lease.task.id, int(forgives)
        await store.run("record_episodes", *held, *chain.from_iterable(fields))
