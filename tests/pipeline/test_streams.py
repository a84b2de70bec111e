import pytest

from rollstream.pipeline.log import LearnerQueue
from rollstream.pipeline.store import connect
from rollstream.schemas.errors import InputError, RestartError, RollstreamError
from rollstream.schemas.messages import Row, decode, encode
from tests.support.queues import Queue, group, rows


def ids(cut):
    return [each.task_id for each in cut.groups]


async def test_ten_prompts_in_batches_of_four_end_in_three_steps_once_closed(queue):
    await queue.open(tasks=10, window=12)
    await queue.work()
    assert [len((await queue.batch(4)).groups) for _ in range(2)] == [4, 4]
    assert await queue.batch(4) is None, "open: more prompts may come"
    await queue.backlog.close()
    assert len((await queue.batch(4)).groups) == 2
    assert (await queue.batch(4)).entries == []


async def test_the_data_does_not_end_while_a_task_is_leased(queue):
    await queue.open(tasks=2, window=4)
    await queue.backlog.close()
    await queue.work(most=1)
    [lease] = await queue.claim()
    assert await queue.batch(4) is None
    await queue.worker.commit(lease, group(lease.task))
    assert len((await queue.batch(4)).groups) == 2


async def test_batches_are_full_when_nine_groups_in_ten_are_filtered(queue):
    await queue.open(tasks=100, window=4)
    count = 0
    while (cut := await queue.batch(4)) is None:
        for lease in await queue.claim():
            count += 1
            await queue.worker.commit(lease, group(lease.task, filtered=count % 10 != 0))
    assert (len(cut.groups), len(cut.entries)) == (4, 40)


@pytest.mark.parametrize("sampled", [1, 11], ids=["too old", "newer than the learner"])
async def test_an_unusable_group_is_requeued_once_however_often_it_is_replayed(queue, sampled):
    await queue.open(tasks=1, window=1)
    stamp = await queue.log.new_checkpoint_id()
    [task] = await queue.work(version=sampled)
    assert await queue.batch(1, version=10, max_staleness=8) is None
    await queue.start_learner(stamp)
    # Judged at a version that would now accept it, it stays requeued.
    assert await queue.batch(1, version=sampled) is None
    assert await queue.work(version=sampled) == [task]
    cut = await queue.batch(1, version=sampled)
    assert [outcome for outcome, _ in cut.entries] == ["requeued", "trained"]


async def test_a_replay_cuts_the_same_batches_and_trimming_keeps_them(queue):
    await queue.open(tasks=11, window=11)
    await queue.backlog.close()
    await queue.work()
    first = await queue.batch(4)
    stamp = await queue.log.new_checkpoint_id()
    await queue.log.trim(stamp, first.position)
    later = [ids(await queue.batch(4)) for _ in range(2)]
    assert await queue.store.redis.xlen(queue.store.key("trajectories")) == 7 + 1
    assert await queue.start_learner(stamp, first.position) == "intact"
    assert [ids(await queue.batch(4)) for _ in range(2)] == later


async def test_resuming_at_step_100_admits_only_the_window(queue):
    await queue.add(rows(500))
    await queue.start_learner()
    await queue.log.rebuild({}, trained=400)
    await queue.serve(100, 400, window=8)
    assert len(await queue.claim()) == 8


async def test_a_rebuilt_queue_has_every_unfinished_task_once(queue):
    await queue.open(tasks=12, window=9)
    logged = await queue.work(most=6)
    [stale, *_] = await queue.claim()
    assert await queue.start_learner("a stamp that Redis lost") == "behind"
    await queue.log.rebuild({logged[0]: "", logged[1]: "it broke"}, trained=1)
    assert await queue.claim() == [], "no server is known to be ready"
    assert not await queue.worker.commit(stale, group(stale.task))
    await queue.serve(1, 1, window=100)
    again = await queue.work()
    assert len(again) == len(set(again)) == 10 and not set(again) & set(logged[:2])
    assert await queue.backlog.failures() == {logged[1]: "it broke"}


async def test_after_all_data_is_lost_the_same_rows_continue_with_the_rest(queue):
    await queue.open(tasks=10, window=4)
    finished = await queue.work()
    await queue.store.redis.delete(*await queue.store.redis.keys(queue.store.prefix + "*"))
    with pytest.raises(RestartError, match="lost"):
        await queue.batch(4)
    await queue.start_learner("stamp")
    await queue.log.rebuild(dict.fromkeys(finished, ""), trained=4)
    assert await queue.add(rows(10)) == (6, 4)


async def test_an_older_learner_is_fenced_out(queue):
    await queue.open(tasks=1, window=1)
    older = queue.log
    await queue.start_learner()
    with pytest.raises(RollstreamError, match="taken over"):
        await older.publish(1, 1, 1)


async def test_another_folders_run_of_the_same_name_is_refused(queue):
    await queue.start_learner()
    with pytest.raises(InputError, match="another run folder"):
        await LearnerQueue(queue.store, 5).begin("another run", "")


async def test_the_learner_notices_a_cut_off_append_only_file(redis_server):
    async with connect(redis_server.url, "run") as store:
        queue = Queue(store)
        await queue.open(tasks=4, window=4)
        [file] = redis_server.folder.glob("appendonlydir/*.incr.aof")
        size = file.stat().st_size
        await queue.work()
        assert await queue.batch(4)
        redis_server.kill()
        file.write_bytes(file.read_bytes()[: size + 10])
        redis_server.start()
        with pytest.raises(RestartError, match="lost"):
            await queue.log.publish(1, 4, 4)


def test_a_message_of_a_later_format_is_refused_by_name():
    assert decode(encode(Row("a")), Row) == Row("a")
    with pytest.raises(InputError, match="format 3"):
        decode(b"\x03" + encode(Row("a"))[1:], Row)
