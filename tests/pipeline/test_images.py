"""Where a run's images are kept, and for how long."""

import asyncio
from pathlib import Path

from rollstream.common.limits import for_the_log
from rollstream.common.media import digest, save_images
from rollstream.pipeline.blobs import with_images
from rollstream.pipeline.sources import to_rows
from rollstream.schemas.config.rollout import DataConfig
from rollstream.schemas.messages import Failure, Media
from rollstream.schemas.run_folder import RunFolder
from tests.support.queues import group
from tests.support.vision import as_file, picture

RED, GREEN, BLUE = (as_file(picture(colour)) for colour in ("red", "green", "blue"))


async def start(queue, *images):
    records = [{"prompt": f"p{number}", "image": each} for number, each in enumerate(images)]
    await queue.add(to_rows(records, DataConfig()))
    await queue.start_learner()
    await queue.serve(0, 0, 100)
    return await queue.claim()


async def commit(queue, lease, *shown):
    entry = group(lease.task)
    entry.row = for_the_log(entry.row)
    media = [Media(digest(each), offset, 1, each) for offset, each in enumerate(shown)]
    entry.trajectories[0].segments[0].media = media
    await queue.worker.commit(lease, entry)
    # Entries are told apart by their millisecond.
    await asyncio.sleep(0.002)


async def kept(queue):
    return set(await queue.store.redis.hvals(queue.store.key("images")))


async def test_an_image_is_stored_once_and_rows_and_the_log_only_refer_to_it(queue):
    leases = await start(queue, RED, RED, GREEN)
    redis, key = queue.store.redis, queue.store.key
    assert await redis.hlen(key("images")) == 2
    rows = [await with_images(queue.store, each.task.row) for each in leases]
    assert [row.images for row in rows] == [{digest(each): each} for each in (RED, RED, GREEN)]

    await commit(queue, leases[0], RED, BLUE)
    [(_, logged)] = await redis.xrange(key("trajectories"))
    assert max(map(len, [logged[b"entry"], *await redis.hvals(key("rows"))])) < len(RED) / 3
    [read] = await queue.log.read("0-0")
    assert [each.data for each in read.entry.trajectories[0].segments[0].media] == [RED, BLUE]
    assert read.entry.row.images == {digest(RED): RED, digest(BLUE): BLUE}
    # `learner.max_log_mib` counts the image that only this entry keeps in Redis.
    assert read.size == len(logged[b"entry"]) + len(BLUE)


async def test_an_episodes_image_goes_with_the_last_entry_that_shows_it(queue):
    leases = await start(queue, RED, RED, RED, RED)
    for lease, shown in zip(leases, [(RED, GREEN, BLUE), (RED,), (BLUE,), (RED,)], strict=True):
        await commit(queue, lease, *shown)
    ids = [id.decode() for id, _ in await queue.store.redis.xrange(queue.store.key("trajectories"))]
    await queue.log.trim("a", ids[1])
    assert await kept(queue) == {RED, BLUE}
    await queue.log.trim("b", ids[3])
    assert await kept(queue) == {RED}


async def test_an_episodes_image_stays_once_a_row_has_it_too(queue):
    first, second = await start(queue, RED, RED)
    await commit(queue, first, GREEN)
    await commit(queue, second)
    await queue.add(to_rows([{"prompt": "later", "image": GREEN}], DataConfig()))
    await queue.log.trim("a", await queue.log.tail())
    assert await kept(queue) == {RED, GREEN}


async def test_an_entry_whose_image_is_gone_fails_its_task_and_not_the_learner(queue):
    [lease] = await start(queue, RED)
    await commit(queue, lease, RED)
    await queue.store.redis.delete(queue.store.key("images"))
    [read] = await queue.log.read("0-0")
    assert isinstance(read.entry, Failure) and digest(RED) in read.entry.reason


def test_two_writers_of_one_image_do_not_disturb_each_other(tmp_path, monkeypatch):
    run, write = RunFolder(tmp_path), Path.write_bytes

    def overtaken(path, data):
        write(path, data)
        monkeypatch.undo()
        save_images(run.images, {digest(RED): RED})

    monkeypatch.setattr(Path, "write_bytes", overtaken)
    save_images(run.images, {digest(RED): RED})
    assert [file.read_bytes() for file in run.images.iterdir()] == [RED]


async def test_a_postponed_group_keeps_its_episodes_images(queue):
    leases = await start(queue, RED, RED)
    await commit(queue, leases[0], RED, BLUE)
    await commit(queue, leases[1], RED)
    [first] = await queue.log.read("0-0")
    [second] = await queue.log.read(first.id)
    await queue.log.postpone(first.id, first.entry.row.images)
    await queue.log.trim(await queue.log.new_checkpoint_id(), second.id)
    assert [each.entry for each in await queue.log.read(second.id)] == [first.entry]
