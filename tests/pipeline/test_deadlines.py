"""`max_staleness` is kept by waiting and by training the oldest groups first."""

import random

import pytest

from rollstream.pipeline.tasks import Leases
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.messages import Failure, Label, Server, Weights
from tests.support.queues import group, rows


def ids(batch):
    return [each.task_id for each in batch.groups]


async def at_the_bound(queue):
    """Batches of 2 and a bound of 1. At version 1, one task is due, and three younger are done."""
    await queue.open(tasks=12, window=4)
    [slow] = await queue.claim(1)
    assert len(await queue.work()) == 3
    assert len(ids(await queue.batch(2, 0, 1))) == 2
    await queue.serve(1, 2, 4)
    young = await queue.work(version=1)
    assert await queue.batch(2, 1, 1) is None
    assert queue.reader.awaited_tasks() == [slow.task.id]
    return slow, young


async def test_without_a_bound_a_slow_group_holds_nothing_up_and_is_trained(queue):
    await queue.open(tasks=40, window=2)
    [slow] = await queue.claim(1)
    for version in range(30):
        assert await queue.work(version) == ids(await queue.batch(1, version))
        await queue.serve(version + 1, version + 1, 2)
    await queue.worker.commit(slow, group(slow.task, 0))
    assert ids(await queue.batch(1, 30)) == [slow.task.id]


async def test_a_due_group_is_awaited_and_goes_before_younger_ones(queue):
    slow, young = await at_the_bound(queue)
    assert [task for _, task in queue.judged[-2:]] == young, "observers see them meanwhile"
    await queue.worker.commit(slow, group(slow.task, 0))
    batch = await queue.batch(2, 1, 1)
    assert (ids(batch)[-1], len(batch.groups), batch.postponed) == (slow.task.id, 2, 2)
    assert ids(await queue.batch(2, 2, 1)) == young
    assert len(queue.judged) == len(set(queue.judged)) == 6


@pytest.mark.parametrize("outcome", ["filtered", "failed"])
async def test_a_due_task_that_gives_no_group_frees_its_place(queue, outcome):
    slow, young = await at_the_bound(queue)
    entries = {"filtered": group(slow.task, 0, True), "failed": Failure(slow.task.id, *rows(1), "")}
    await queue.worker.commit(slow, entries[outcome])
    batch = await queue.batch(2, 1, 1)
    assert [each for each, _ in batch.entries] == ["trained", outcome, "trained"]
    assert ids(batch)[-1] == young[0]


async def test_a_task_keeps_its_age_through_new_workers_and_learners(queue):
    slow, _ = await at_the_bound(queue)
    await queue.start_learner()
    await queue.batch(2, 0, 1, is_replay=True)
    await queue.serve(1, 2, 4)
    [again] = (await Leases(queue.store, 0).claim(10)).leases
    assert await queue.batch(2, 1, 1) is None
    assert queue.reader.awaited_tasks() == [again.task.id] == [slow.task.id]


async def test_a_server_that_lags_makes_the_tasks_in_flight_older(queue):
    await queue.open(tasks=1, window=4)
    await queue.serve(3, 3, 4)
    [lease] = await queue.claim()
    assert (await queue.log.in_flight())[1] == {lease.task.id: 3}
    late = Server("http://127.0.0.1:2", "ready", Weights(Label(queue.log.incarnation, 2), 2))
    await queue.registry.set_server(late)
    assert (await queue.log.in_flight())[1] == {lease.task.id: 2}


async def test_groups_that_are_scored_again_are_awaited_even_in_a_smaller_window(queue):
    await queue.open(tasks=9, window=3)
    [filtered, old] = await queue.claim(2)
    await queue.worker.commit(filtered, group(filtered.task, 0, filtered=True))
    await queue.serve(1, 0, 3)
    young = await queue.work(version=1, most=1)
    await queue.worker.commit(old, group(old.task, 0))
    await queue.start_learner()
    assert await queue.log.take_back("scoring") == (2, 1, 0)
    await queue.serve(1, 0, 1)
    first, second = await queue.claim()
    assert first.earlier_group and second.earlier_group and not first.lost_attempts
    await queue.worker.commit(first, group(first.task, 1))
    assert await queue.batch(1, 1, 1) is None
    await queue.worker.commit(second, group(second.task, 0))
    assert ids(await queue.batch(1, 1, 1)) == [old.task.id]
    assert ids(await queue.batch(1, 2, 1)) == young


async def test_a_lowered_bound_trains_what_it_can_and_samples_the_rest_again(queue):
    await queue.open(tasks=3, window=3)
    first, *rest = await queue.work()
    assert ids(await queue.batch(1, 0, 0)) == [first]
    await queue.serve(1, 1, 1)
    for version, task in enumerate(rest, 1):
        assert await queue.batch(1, version, 0) is None
        assert await queue.work(version) == [task]
        assert ids(await queue.batch(1, version, 0)) == [task]
        await queue.serve(version + 1, version + 1, 1)


@pytest.mark.parametrize(("run_ahead", "bound"), [(0, 0), (4, 0), (4, 1), (2, 2), (1, 3), (3, 5)])
async def test_any_durations_give_full_batches_in_time_that_a_replay_repeats(
    queue, run_ahead, bound
):
    size, tasks, dice = 3, 70, random.Random(f"{run_ahead} {bound}")
    window = LearnerConfig(groups_per_step=size, run_ahead=run_ahead, max_staleness=bound).window
    await queue.open(tasks, window)
    await queue.backlog.close()
    running, sampled_at, batches, served = [], {}, [], 0
    for now in range(5000):
        for lease in await queue.claim(dice.randrange(8)):
            running.append((now + dice.choice([0, 0, 1, 1, 2, 3, 20]), lease))
            sampled_at[lease.task.id] = served
        for _, lease in [each for each in running if each[0] == now]:
            entry = group(lease.task, sampled_at[lease.task.id], filtered=dice.random() < 0.2)
            await queue.worker.commit(lease, entry)
        if batch := await queue.batch(size, len(batches), bound):
            if not batch.entries:
                break
            assert all(len(batches) - sampled_at[task] <= bound for task in ids(batch))
            batches.append(batch)
        if dice.random() < 0.7:
            served = len(batches)
            await queue.serve(served, sum(len(each.groups) for each in batches), window)
    entries = [(outcome, entry.task_id) for batch in batches for outcome, entry in batch.entries]
    assert len(entries) == len(dict(map(reversed, entries))) == tasks
    assert {outcome for outcome, _ in entries} == {"trained", "filtered"}
    assert {len(each.groups) for each in batches[:-1]} == {size}
    assert any(each.postponed for each in batches) == bool(bound)
    await queue.start_learner()
    for version, batch in enumerate(batches):
        replayed = await queue.batch(size, version, bound, is_replay=True)
        assert (replayed.entries, replayed.position) == (batch.entries, batch.position)
