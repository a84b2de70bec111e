import asyncio
from array import array

import pytest
from aiohttp import web

from rollstream.common.model_files import with_context_length
from rollstream.rollout.sampler import open_sampler
from rollstream.rollout.trajectory import reply_of
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.config.rollout import RolloutConfig
from rollstream.schemas.messages import Row, Score
from rollstream.workers.rollout import RolloutWorker
from tests.support.faults import ready, reply, serving
from tests.support.queues import SERVER
from tests.support.waiting import until


async def test_a_request_that_never_returns_frees_its_slot_and_the_batch_fills(queue, tiny_model):
    config = Config(
        model=ModelConfig(path=str(tiny_model)),
        rollout=RolloutConfig(group_size=1, request_timeout=2, retries=0),
        learner=LearnerConfig(filter_zero_variance=False),
    )

    async def swallow_zeros(request):
        if request.path == "/is_paused":
            return web.json_response({"is_paused": False})
        if (await request.json())["token_ids"] == [2]:
            await asyncio.Future()
        return reply([5])

    async def score(row, replies):
        return [Score(1.0)]

    await queue.add([Row(digit) for digit in "012"])
    await queue.open(tasks=0, window=2)
    await queue.registry.forget_server(SERVER)
    async with (
        serving(swallow_zeros) as url,
        open_sampler(with_context_length(config), score) as sampler,
    ):
        await queue.registry.set_server(ready(url))
        worker = RolloutWorker(config, queue.store, sampler)
        stop = asyncio.Event()
        running = asyncio.create_task(worker.run(asyncio.Event(), stop))
        cut = await until(lambda: queue.batch(2))
        stop.set()
        await running
    assert [group.row.prompt for group in cut.groups] == ["1", "2"]
    [reason] = (await queue.backlog.failures()).values()
    assert "rollout.request_timeout" in reason


# Each row's answer is Python code for the workflow to run.
WORKFLOW = """\
import functools, sys
from rollstream import stats
from rollstream.schemas.errors import TaskError

class Unprintable(Exception):
    def __str__(self):
        raise ValueError

def throw(error):
    raise error

async def play(episode, row):
    await episode.generate([2])
    messages = episode.builder.trajectory.messages
    return eval(row["answer"]) or 1
"""
FAULTS = {
    "-sys.float_info.max": "not within ±1e+15",
    "1e39": "not within ±1e+15",
    r"stats.scalar('a\ud800', 1)": "not valid Unicode",
    "stats.scalar('a' * 10**6, 1)": "over 1,000 characters",
    "stats.scalar('a', 1e308) or stats.scalar('a', 1e308)": "'a' is inf",
    "any(stats.scalar(str(n), 1) for n in range(10_001))": "10,001 stats",
    r"messages.append({'content': '\ud800'})": "cannot be written",
    "messages.append({'a': {(1, 2): 3}})": "cannot be written",
    "messages.append(functools.reduce(lambda a, _: {'a': a}, range(900), 1))": "nested deeper",
    r"throw(TaskError('\ud800' * 10**6))": r"\ud800",
    r"throw(ValueError('\ud800'))": r"ValueError: \ud800",
    "throw(Unprintable())": "raised Unprintable",
    "throw(KeyboardInterrupt())": "raised KeyboardInterrupt",
}


@pytest.mark.parametrize("queue", ["redis"], indirect=True)
async def test_a_value_that_cannot_be_recorded_fails_only_its_task(queue, tiny_model, tmp_path):
    (tmp_path / "flow.py").write_text(WORKFLOW)
    config = Config(
        model=ModelConfig(path=str(tiny_model)),
        rollout=RolloutConfig(group_size=1, workflow=f"{tmp_path}/flow.py:play"),
        learner=LearnerConfig(filter_zero_variance=False),
    )
    sound = "stats.scalar('flops', 1e20) or -1e15 #" + "long " * 20_000

    async def answer(request):
        return reply([5])

    await queue.add([Row("1", code) for code in [*FAULTS, sound]])
    await queue.open(tasks=0, window=1)
    await queue.registry.forget_server(SERVER)
    async with serving(answer) as url, open_sampler(with_context_length(config), None) as sampler:
        await queue.registry.set_server(ready(url))
        stop = asyncio.Event()
        worker = RolloutWorker(config, queue.store, sampler)
        running = asyncio.create_task(worker.run(asyncio.Event(), stop))
        batch = await until(lambda: queue.batch(1))
        stop.set()
        await running
    *failures, group = (entry for _, entry in batch.entries)
    for failure, (code, reason) in zip(failures, FAULTS.items(), strict=True):
        assert failure.row.answer == code and reason in failure.reason
        assert len(failure.reason) < 30_000
    assert (group.trajectories[0].reward, group.stats) == (-1e15, {"flops": (1e20, 1)})
    assert group.row.answer == f"{sound[:1000]}… (100,038 bytes in all)"


TWO_TURNS = """\
async def play(episode, row):
    await episode.generate([2])
    await episode.generate([2, 5, 6, 7])
    await episode.generate([9])
    return 0.25 if row["answer"] == "own" else None

def first(rewards): return [1.0]
def second(rewards, row): return [rewards[0] + row["bonus"]]
"""


@pytest.mark.parametrize("queue", ["redis"], indirect=True)
async def test_replies_that_are_scored_again_are_not_sampled_again(queue, tiny_model, tmp_path):
    (tmp_path / "again.py").write_text(TWO_TURNS)
    requests, scored = [], []

    async def answer(request):
        requests.append(request)
        return reply([5, 6])

    async def work(url, reward, advantage):
        async def score(row, replies):
            scored.append((row, replies))
            return [Score(reward, {f"part {reward}": reward})]

        config = Config(
            model=ModelConfig(path=str(tiny_model)),
            rollout=RolloutConfig(group_size=1, workflow=f"{tmp_path}/again.py:play"),
            learner=LearnerConfig(advantage=f"{tmp_path}/again.py:{advantage}"),
        )
        async with open_sampler(with_context_length(config), score) as sampler:
            await queue.registry.set_server(ready(url))
            stop = asyncio.Event()
            worker = RolloutWorker(config, queue.store, sampler)
            running = asyncio.create_task(worker.run(asyncio.Event(), stop))
            batch = await until(lambda: queue.batch(2))
            stop.set()
            await running
        return {group.row.answer: group.trajectories[0] for group in batch.groups}

    await queue.add([Row("1", each, {"bonus": 10}) for each in ("own", "scorers")])
    await queue.open(tasks=0, window=2)
    await queue.registry.forget_server(SERVER)
    async with serving(answer) as url:
        before = await work(url, 1.0, "first")
        assert await queue.log.take_back("scoring") == (2, 0, 0)
        after = await work(url, 2.0, "second")
    assert len(requests) == 6 and scored[1:] == scored[:1]
    assert list(array("i", scored[1][1][0].token_ids)) == [5, 6] * 3
    assert all(after[name].segments == before[name].segments for name in before)
    assert {name: (each.rewards, each.advantages) for name, each in after.items()} == {
        "own": ({"workflow": 0.25}, [10.25]),
        "scorers": ({"part 2.0": 2.0}, [12.0]),
    }
    after["scorers"].turns = []  # As the first release stored it.
    assert reply_of(after["scorers"]) == scored[0][1][0]
