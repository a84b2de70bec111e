"""The arq queue between rollout workers and scorers: one job for each group.

arq's own calls take three round trips to submit a job and five to start one, and lock a job for its
whole timeout. So `submit` and `LeasingWorker` reach past its public API. constraints.txt pins the
version of arq that they fit.
"""

import asyncio
import logging
import uuid
from typing import Any

import arq
import arq.worker
from arq.constants import in_progress_key_prefix, job_key_prefix
from arq.jobs import serialize_job
from msgspec import Struct

from rollstream.common import stats
from rollstream.pipeline.store import Store, is_outage, refuse_too_large
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Reply, Row, Score, Scoring, decode, encode

# How long Redis keeps a job. A caller that still waits then submits it again.
JOB_SECONDS = 24 * 3600
RESULT_SECONDS = 60
# While the queue is empty, a scorer waits for a new job to wake it, but no longer than this.
IDLE_SECONDS = 0.5
MAX_ERROR = 100_000

log = logging.getLogger(__name__)


async def submit(store: Store, function: str, job_id: str, argument: bytes) -> None:
    """Puts a job into arq's queue, unless Redis has that job already."""
    job = serialize_job(function, (argument,), {}, None, 0, serializer=encode)
    await store.run("submit", job_key_prefix + job_id, job_id, job, JOB_SECONDS * 1000)


class LeasingWorker(arq.worker.Worker):
    """Holds short locks and renews them, so that others take its jobs one lease after it dies."""

    def __init__(self, store: Store, lease: float, **options: Any) -> None:
        arq.worker.log_redis_info = _skip_server_info  # type: ignore[assignment]
        super().__init__(job_serializer=encode, job_deserializer=_decode_job, **options)
        self.store, self.lease_ms = store, int(lease * 1000)

    async def start_jobs(self, job_ids: list[bytes]) -> None:
        if not job_ids:
            await self.store.redis.blpop(self.store.key("submitted"), IDLE_SECONDS)
        # A job stays on the queue while it runs, and arq would ask Redis about it at every poll.
        new = [id for id in job_ids if id.decode() not in self.tasks]
        if not new:
            return
        room = self.max_jobs - self.job_counter
        locked = await self.store.run(
            "lock_jobs", in_progress_key_prefix, self.lease_ms, room, *new
        )
        for id, score in locked:
            self.job_counter += 1
            task = self.tasks[id.decode()] = asyncio.create_task(self.run_job(id.decode(), score))
            task.add_done_callback(self._make_room)

    def _make_room(self, _: object) -> None:
        self.job_counter -= 1

    async def renew_locks(self) -> None:
        for job_id in list(self.job_tasks):
            await self.store.redis.pexpire(in_progress_key_prefix + job_id, self.lease_ms)

    async def drain(self, timeout: float) -> None:
        self.allow_pick_jobs = False
        if running := list(self.tasks.values()):
            await asyncio.wait(running, timeout=timeout)

    async def abandon(self) -> None:
        """Cancels the running jobs. arq then unlocks them, so another worker takes them at once."""
        for task in self.job_tasks.values():
            task.cancel()
        await self.drain(timeout=2)


def _decode_job(data: bytes) -> dict[str, Any]:
    job: dict[str, Any] = decode(data, dict)
    # arq takes the repr of every argument for a log line, whether or not that is written.
    return job | {"a": [memoryview(each) for each in job["a"]]}


async def _skip_server_info(*_: Any) -> None:
    """arq logs the reply to INFO as it starts, and the embedded queue has no INFO."""


class ScoringRequest(Struct):
    caller: str
    row: Row
    replies: list[Reply]


class ScoringResult(Struct):
    job: str
    scores: list[Score] = []
    error: str = ""
    noted: stats.Stats = {}


class ScoringClient:
    """Sends groups to the scorers, and waits for their scores.

    Results come back on a list of the caller's own, since arq would poll for each job.
    """

    def __init__(self, store: Store, lease: float) -> None:
        self.store = store
        self.lease = lease
        self.caller = uuid.uuid4().hex
        self._waiting: dict[str, asyncio.Future[ScoringResult]] = {}

    async def score(self, row: Row, replies: list[Reply]) -> list[Score]:
        """Has a group scored, and waits for as long as there is no scorer. `collect` must run."""
        job_id = uuid.uuid4().hex
        request = encode(ScoringRequest(self.caller, row, replies))
        await refuse_too_large(self.store.redis, "The row with its replies", len(request))
        future = self._waiting[job_id] = asyncio.get_running_loop().create_future()
        try:
            # Submitting again does nothing, unless Redis has lost the job or its result.
            while not future.done():
                await submit(self.store, "score", job_id, request)
                await asyncio.wait([future], timeout=self.lease)
        finally:
            del self._waiting[job_id]
        result = future.result()
        if result.error:
            raise TaskError(result.error)
        stats.add(result.noted)
        return result.scores

    async def collect(self) -> None:
        while True:
            if popped := await self.store.redis.blpop(self.store.key(f"scores:{self.caller}"), 1):
                result: ScoringResult = decode(popped[1], ScoringResult)
                future = self._waiting.get(result.job)
                if future and not future.done():
                    future.set_result(result)


class ScoringServer:
    def __init__(self, store: Store, scoring: Scoring, capacity: int, lease: float) -> None:
        self.store = store
        self.scoring = scoring
        self.capacity = capacity
        self.lease = lease
        self.worker = self._new_worker()
        self._broken: asyncio.Future[None] = asyncio.Future()

    def _new_worker(self) -> LeasingWorker:
        return LeasingWorker(
            self.store,
            self.lease,
            functions=[arq.func(self._score, name="score")],
            queue_name=self.store.key("scoring"),
            redis_pool=arq.ArqRedis(self.store.redis.connection_pool),
            max_jobs=self.capacity,
            # Other scorers' running jobs stay at the head of the queue.
            queue_read_limit=4096,
            # The pool times each call, and a judge's outage may last any time.
            job_timeout=None,
            max_tries=2**31,
            keep_result=0,
            poll_delay=0.02,
            handle_signals=False,
            log_results=False,
        )

    async def serve(self) -> None:
        while True:
            try:
                await self.worker.main()
            except Exception as error:
                if not is_outage(error):
                    raise
                log.info("Redis does not answer; reconnecting.")
                await self.store.redis.ping()
                self.worker = self._new_worker()

    async def watch_jobs(self) -> None:
        """Renews the running jobs' locks, and raises what went wrong in one."""
        while True:
            await self.worker.renew_locks()
            await asyncio.wait([self._broken], timeout=self.lease / 4)
            if self._broken.done():
                self._broken.result()

    async def _score(self, ctx: dict[str, Any], *args: Any, **_: Any) -> None:
        request: ScoringRequest = decode(args[0], ScoringRequest)
        try:
            with stats.collecting() as noted:
                scores = await self.scoring(request.row, request.replies)
            result = encode(ScoringResult(ctx["job_id"], scores, noted=noted))
            await refuse_too_large(self.store.redis, "What the reward gave", len(result))
        except TaskError as error:
            result = encode(ScoringResult(ctx["job_id"], error=str(error)[:MAX_ERROR]))
        except Exception as error:
            # arq would log it and drop the job. The fault is this scorer's, so another takes over.
            if not self._broken.done():
                self._broken.set_exception(error)
            raise arq.Retry from error
        key = self.store.key(f"scores:{request.caller}")
        await self.store.at_once(lambda redis: redis.rpush(key, result).expire(key, RESULT_SECONDS))
