"""Any order of claims, crashes, steps and lost writes still finishes each task exactly once."""

import asyncio
import uuid
from collections import Counter
from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import dataclass, field

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rollstream.launch.intake import spooled
from rollstream.pipeline.log import START, newest_weights
from rollstream.pipeline.store import connect
from rollstream.pipeline.tasks import Leases, count_tasks
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.errors import RestartError
from rollstream.schemas.messages import Failure
from tests.support.queues import Queue, group, rows

TASKS, BATCH = 24, 2


@dataclass
class Learned:
    """What a learner holds in memory, and a checkpoint on disk."""

    batches: list = field(default_factory=list)
    finished: list = field(default_factory=list)
    position: str = START
    stamp: str = ""

    @property
    def trained(self):
        return sum(map(len, self.batches))


class Protocol(RuleBasedStateMachine):
    url = ""

    @initialize(run_ahead=st.integers(0, 3), bound=st.sampled_from([None, 0, 1, 1, 2]))
    def start(self, run_ahead, bound):
        self.runner, self.stack = asyncio.Runner(), AsyncExitStack()
        self.run = self.runner.run
        store = self.run(self.stack.enter_async_context(connect(self.url, uuid.uuid4().hex)))
        learner = LearnerConfig(groups_per_step=BATCH, run_ahead=run_ahead, max_staleness=bound)
        self.queue, self.window, self.bound = Queue(store), learner.window, bound
        self.first_claims, self.has_lost_writes = {}, False
        self.held, self.backup, self.saved = [], None, Learned()
        self.run(self._restart_learner())

    def teardown(self):
        if not hasattr(self, "runner"):
            return
        try:
            self.run(self._run_to_the_end())
            assert len(self.learned.finished) == TASKS
            self.no_task_is_finished_twice()
        finally:
            self.run(self._wipe())
            self.run(self.stack.aclose())
            self.runner.close()

    @rule(most=st.integers(1, 8), reclaim=st.booleans())
    def claim(self, most, reclaim):
        """With `reclaim`, earlier holders may still be alive, and commit later."""
        claim = self.run(Leases(self.queue.store, 0 if reclaim else 3600).claim(most))
        for lease in claim.leases:
            version = claim.servers[0].weights.label.version
            self.held.append((lease, self.first_claims.setdefault(lease.id, version)))

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def commit(self, data):
        for _ in range(data.draw(st.integers(1, len(self.held)))):
            lease, version = self.held.pop(data.draw(st.integers(0, len(self.held) - 1)))
            kind = data.draw(st.sampled_from(["usable"] * 4 + ["filtered", "failed"]))
            entry = group(lease.task, version, filtered=kind == "filtered")
            if kind == "failed":
                entry = Failure(lease.task.id, lease.task.row, "broken")
            self.run(self.queue.worker.commit(lease, entry))
            assert not self.run(self.queue.worker.commit(lease, entry))

    @rule()
    def crash_workers(self):
        self.held.clear()

    @rule(publish=st.sampled_from([True, True, True, False]))
    def train(self, publish):
        self._as_learner(self._train(publish))
        if not publish:
            self.crash_learner()

    @rule(trim=st.booleans())
    def checkpoint(self, trim):
        self._as_learner(self._checkpoint(trim))

    @rule()
    def crash_learner(self):
        published = self.run(newest_weights(self.queue.store))
        before, intact = self.learned, self.backup != "restored"
        self.run(self._restart_learner())
        if intact and published:
            assert self.learned.batches == before.batches[: len(self.learned.batches)]
            assert len(self.learned.batches) >= published.label.version

    @rule()
    def note_what_redis_has_on_disk(self):
        if self.backup != "restored":
            self.backup = self.run(self._dump())

    @precondition(lambda self: isinstance(self.backup, dict))
    @rule(everything=st.booleans())
    def lose_redis_writes(self, everything):
        self.run(self._wipe())
        for key, value in {} if everything else self.backup.items():
            self.run(self.queue.store.redis.restore(key, 0, value))
        self.backup, self.has_lost_writes = "restored", True

    @invariant()
    def no_group_is_thrown_away_for_its_age(self):
        assert self.has_lost_writes or "requeued" not in dict(self.queue.judged)

    @invariant()
    def exactly_the_leased_tasks_are_in_flight(self):
        """The learner would wait for ever for any other."""
        store = self.queue.store
        leased = self.run(count_tasks(store, {})).leased
        assert self.run(store.redis.zcard(store.key("sampled_since"))) == leased

    @invariant()
    def no_task_is_finished_twice(self):
        assert max(Counter(task for task, _ in self.learned.finished).values(), default=1) == 1

    @invariant()
    def admission_matches_the_tasks_in_flight(self):
        """A drift in the counters would starve the learner or let staleness grow."""
        counters = self.run(self.queue.store.counters())
        outstanding = counters.get("admitted", 0) - counters.get("dropped", 0)
        if self.backup != "restored":
            assert 0 <= outstanding - self.learned.trained <= self.window

    def _as_learner(self, action):
        try:
            self.run(action)
        except RestartError:
            assert self.backup == "restored"
            self.run(self._restart_learner())

    async def _train(self, publish, is_replay=False):
        learned = self.learned
        version = len(learned.batches)
        cut = await self.queue.batch(BATCH, version, self.bound, is_replay=is_replay)
        if cut is None or not cut.entries:
            return cut
        learned.position = cut.position
        learned.batches += [[each.task_id for each in cut.groups]] * bool(cut.groups)
        learned.finished += [
            (entry.task_id, getattr(entry, "reason", ""))
            for outcome, entry in cut.entries
            if outcome != "requeued"
        ]
        if publish:
            await self.queue.serve(len(learned.batches), learned.trained, self.window)
        return cut

    async def _checkpoint(self, trim):
        self.learned.stamp = await self.queue.log.new_checkpoint_id()
        self.saved = deepcopy(self.learned)
        if trim:
            await self.queue.log.trim(self.saved.stamp, self.saved.position)

    async def _restart_learner(self):
        queue, self.learned = self.queue, deepcopy(self.saved)
        with spooled(rows(TASKS)) as spool:
            await queue.backlog.add(spool, 1, None, even_if_closed=True)
        await queue.backlog.close_when_empty(True)
        if await queue.start_learner(self.saved.stamp, self.saved.position) != "intact":
            await queue.log.rebuild(dict(self.saved.finished), self.saved.trained)
            self.learned.position = START
            await self._checkpoint(trim=True)
            assert await queue.start_learner(self.saved.stamp) == "intact"
        published = await newest_weights(queue.store)
        while published and len(self.learned.batches) < published.label.version:
            assert (await self._train(publish=False, is_replay=True)).groups
        await queue.serve(len(self.learned.batches), self.learned.trained, self.window)
        if self.backup == "restored":
            self.backup = None

    async def _run_to_the_end(self):
        await self._restart_learner()
        worker = Leases(self.queue.store, 0)
        for _ in range(10 * TASKS):
            for lease in (await worker.claim(100)).leases:
                await worker.commit(lease, group(lease.task, len(self.learned.batches)))
            if (cut := await self._train(publish=True)) and not cut.entries:
                return
        raise AssertionError("The run is stuck.")

    async def _keys(self):
        return await self.queue.store.redis.keys(self.queue.store.prefix + "*")

    async def _dump(self):
        return {key: await self.queue.store.redis.dump(key) for key in await self._keys()}

    async def _wipe(self):
        if keys := await self._keys():
            await self.queue.store.redis.delete(*keys)


def test_every_task_is_finished_exactly_once(shared_redis):
    Protocol.url = shared_redis.url
    run_state_machine_as_test(
        seed(2)(Protocol),
        settings=settings(
            max_examples=100,
            stateful_step_count=50,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
