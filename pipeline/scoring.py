"""The arq queue between rollout workers and scorers: one job for each group."""

import asyncio
import logging
import uuid
from typing import Any

import arq.worker
from arq import ArqRedis
from arq.constants import in_progress_key_prefix, job_key_prefix
from arq.jobs import serialize_job
from msgspec import Struct

from pipeline.store import DISCONNECTED, Store
from schemas import stats
from schemas.errors import TaskError
from schemas.messages import Reply, Row, Score, Scoring, decode, encode

JOB_SECONDS = 24 * 3600
RESULT_SECONDS = 60

log = logging.getLogger(__name__)


class Request(Struct):
    caller: str
    row: Row
    replies: list[Reply]


class Result(Struct):
    job: str
    scores: list[Score] = []
    error: str = ""
    noted: stats.Stats = {}


class ScoringClient:
    """Results come back on a list of the caller's own, since arq's way is to poll for each job."""

    def __init__(self, store: Store, lease: float) -> None:
        self.store = store
        self.lease = lease
        self.caller = uuid.uuid4().hex
        self._waiting: dict[str, asyncio.Future[Result]] = {}

    async def score(self, row: Row, replies: list[Reply]) -> list[Score]:
        """Waits for as long as there is no scorer. `collect` must be running."""
        job_id = uuid.uuid4().hex
        request = encode(Request(self.caller, row, replies))
        job = serialize_job("score", (request,), {}, None, 0, serializer=encode)
        future = self._waiting[job_id] = asyncio.get_running_loop().create_future()
        try:
            # Submitting again does nothing, unless Redis has lost the job or its result.
            while not future.done():
                key = job_key_prefix + job_id
                await self.store.run("submit", key, job_id, job, JOB_SECONDS * 1000)
                await asyncio.wait([future], timeout=self.lease)
        finally:
            del self._waiting[job_id]
        if (result := future.result()).error:
            raise TaskError(result.error)
        stats.add(result.noted)
        return result.scores

    async def collect(self) -> None:
        while True:
            if popped := await self.store.redis.blpop(self.store.key(f"scores:{self.caller}"), 1):
                result: Result = decode(popped[1], Result)
                future = self._waiting.get(result.job)
                if future and not future.done():
                    future.set_result(result)


class _Worker(arq.worker.Worker):
    store: Store

    async def start_jobs(self, job_ids: list[bytes]) -> None:
        # A job stays on the queue while it runs, and arq would ask Redis about it at every poll.
        if not (new := [id for id in job_ids if id.decode() not in self.tasks]):
            return
        lifetime, room = int(self.in_progress_timeout_s * 1000), self.max_jobs - self.job_counter
        locked = await self.store.run("lock_jobs", in_progress_key_prefix, lifetime, room, *new)
        for id, score in locked:
            self.job_counter += 1
            task = self.tasks[id.decode()] = asyncio.create_task(self.run_job(id.decode(), score))
            task.add_done_callback(self._make_room)

    def _make_room(self, _: object) -> None:
        self.job_counter -= 1


def _decode_job(data: bytes) -> dict[str, Any]:
    job: dict[str, Any] = decode(data, dict)
    # arq takes the repr of every argument for a log line, whether or not that is written.
    return job | {"a": [memoryview(each) for each in job["a"]]}


async def _skip_server_info(*_: Any) -> None:
    """arq logs the reply to INFO as it starts, and fakeredis has no INFO."""


class ScoringServer:
    def __init__(self, store: Store, scoring: Scoring, capacity: int, lease: float) -> None:
        self.store = store
        self.scoring = scoring
        self.capacity = capacity
        self.lease = lease
        self._worker = self._new_worker()
        self._broken: asyncio.Future[None] = asyncio.Future()

    def _new_worker(self) -> _Worker:
        arq.worker.log_redis_info = _skip_server_info  # type: ignore[assignment]
        worker = _Worker(
            [arq.worker.func(self._score, name="score")],
            queue_name=self.store.key("scoring"),
            redis_pool=ArqRedis(self.store.redis.connection_pool),
            job_serializer=encode,
            job_deserializer=_decode_job,
            max_jobs=self.capacity,
            # Other scorers' running jobs stay at the head of the queue.
            queue_read_limit=4096,
            job_timeout=JOB_SECONDS,
            max_tries=2**31,
            keep_result=0,
            poll_delay=0.02,
            handle_signals=False,
            log_results=False,
        )
        # arq would lock a job for its whole timeout. A short lock that we renew lets another
        # scorer take a dead one's jobs after one lease.
        worker.in_progress_timeout_s = self.lease
        worker.store = self.store
        return worker

    async def serve(self) -> None:
        while True:
            try:
                await self._worker.main()
            except DISCONNECTED:
                log.info("Lost the connection to Redis; reconnecting.")
                await self.store.redis.ping()
                self._worker = self._new_worker()

    async def watch_jobs(self) -> None:
        """Renews the running jobs' locks, and raises what went wrong in one."""
        while True:
            for job_id in list(self._worker.job_tasks):
                key = in_progress_key_prefix + job_id
                await self.store.redis.pexpire(key, int(self.lease * 1000))
            if (await asyncio.wait([self._broken], timeout=self.lease / 4))[0]:
                self._broken.result()

    async def drain(self, timeout: float) -> None:
        self._worker.allow_pick_jobs = False
        if running := list(self._worker.tasks.values()):
            await asyncio.wait(running, timeout=timeout)

    async def abandon(self) -> None:
        """arq unlocks a cancelled job, so another scorer takes it at once."""
        for task in self._worker.job_tasks.values():
            task.cancel()
        await self.drain(timeout=2)

    async def _score(self, ctx: dict[str, Any], *args: Any, **_: Any) -> None:
        request: Request = decode(args[0], Request)
        try:
            with stats.collecting() as noted:
                scores = await self.scoring(request.row, request.replies)
            result = Result(ctx["job_id"], scores, noted=noted)
        except TaskError as error:
            result = Result(ctx["job_id"], error=str(error))
        except Exception as error:
            # arq would log it and drop the job. The fault is this scorer's, so another takes over.
            if not self._broken.done():
                self._broken.set_exception(error)
            raise arq.Retry from error
        key = self.store.key(f"scores:{request.caller}")
        async with self.store.redis.pipeline(transaction=False) as pipe:
            await pipe.rpush(key, encode(result)).expire(key, RESULT_SECONDS).execute()
