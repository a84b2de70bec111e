"""An idle scorer waits in Redis, and does not poll."""

import asyncio

from rollstream.pipeline import scoring
from rollstream.pipeline.scoring import ScoringClient, ScoringServer
from rollstream.pipeline.store import connect
from rollstream.processes.process import background
from rollstream.schemas.messages import Reply, Row, Score


async def until_waiting(store, count):
    while (await store.redis.info("clients"))["blocked_clients"] < count:
        await asyncio.sleep(0.01)


async def test_each_job_wakes_an_idle_scorer(redis_server, monkeypatch):
    # To Redis that is no timeout, so only a job can end the wait.
    monkeypatch.setattr(scoring, "IDLE_SECONDS", 0)
    both_at_work = asyncio.Barrier(2)

    async def length(row, replies):
        await both_at_work.wait()
        return [Score(len(row.prompt))]

    async with connect(redis_server.url, "run") as store, asyncio.timeout(60):
        client = ScoringClient(store, 60)
        servers = [ScoringServer(store, length, 1, 60) for _ in range(2)]
        async with background(client.collect(), *(each.serve() for each in servers)):
            for prompts in (["a", "bb"], ["ccc", "dddd"]):
                await until_waiting(store, 3)
                scores = [client.score(Row(each), [Reply("")]) for each in prompts]
                assert await asyncio.gather(*scores) == [[Score(len(each))] for each in prompts]


async def test_jobs_without_a_scorer_leave_one_entry_to_wake_it(redis_server):
    async with connect(redis_server.url, "run") as store:
        for job in "abc":
            await scoring.submit(store, "score", job, b"")
        assert await store.redis.zcard(store.key("scoring")) == 3
        assert await store.redis.llen(store.key("submitted")) == 1
