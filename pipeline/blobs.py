"""Stores once what would be repeated: each image under its hash, and an episode's prefixes."""

from collections.abc import Iterable, Mapping
from itertools import chain

from msgspec import UNSET
from msgspec.structs import replace

from rollstream.common.media import hashes_in
from rollstream.common.prefixes import restore_repeats, without_repeats
from rollstream.pipeline.store import Store
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import End, Entry, Failure, Group, Row, Trajectory


async def store_images(store: Store, images: Mapping[str, bytes]) -> None:
    """Stores rows' images for as long as the run lasts. `commit.lua` stores those of episodes."""
    await store.run("store_images", *chain.from_iterable(images.items()))


async def with_images(store: Store, row: Row) -> Row:
    hashes = hashes_in(row.prompt)
    return replace(row, images=await _fetch(store, hashes)) if hashes else row


def compacted(made: Trajectory, images: dict[str, bytes]) -> Trajectory:
    """A copy for storing, without repeated prefixes. Its images' bytes go into `images`."""
    segments = without_repeats(made.segments)
    for number, segment in enumerate(segments):
        if segment.media:
            images |= {each.hash: each.data for each in segment.media}
            segments[number] = replace(segment, media=[replace(m, data=b"") for m in segment.media])
    return replace(made, segments=segments)


def restore(made: Trajectory, images: Mapping[str, bytes]) -> None:
    """Undoes `compacted`, in place."""
    restore_repeats(made.segments)
    for segment in made.segments:
        if segment.media:
            segment.media = [replace(each, data=images[each.hash]) for each in segment.media]


def detach(entry: Group | Failure) -> dict[str, bytes]:
    """Compacts an entry for storing, and returns the images that it took out."""
    images = {name: data for each in entry.failed_episodes for name, data in each.images.items()}
    entry.failed_episodes = [replace(each, images={}) for each in entry.failed_episodes]
    if isinstance(entry, Group):
        entry.trajectories = [compacted(each, images) for each in entry.trajectories]
    return images


async def attach(store: Store, entry: Group | Failure) -> None:
    """Undoes `detach`, and gives the entry's row all of its images."""
    trained = entry.trajectories if isinstance(entry, Group) else []
    hashes = hashes_in(entry.row.prompt)
    for made in (*trained, *(each.trajectory for each in entry.failed_episodes)):
        hashes += [each.hash for segment in made.segments for each in segment.media]
        hashes += hashes_in(made.messages)
    images = await _fetch(store, hashes)
    entry.row.images = images or UNSET
    for made in trained:
        restore(made, images)


def bytes_kept_for(entry: Entry) -> int:
    """The bytes of an attached entry's images that Redis holds until the entry is trimmed."""
    if isinstance(entry, End) or not entry.row.images:
        return 0
    of_row = hashes_in(entry.row.prompt)
    return sum(len(data) for name, data in entry.row.images.items() if name not in of_row)


async def _fetch(store: Store, hashes: Iterable[str]) -> dict[str, bytes]:
    images = {}
    for each in dict.fromkeys(hashes):
        data = await store.redis.hget(store.key("images"), each)
        if data is None:
            raise TaskError(f"Redis no longer has the image {each}. Enqueue its row again.")
        images[each] = data
    return images
