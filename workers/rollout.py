"""The rollout worker: claims tasks, samples and scores a group for each, and logs it."""

import asyncio
import gc
import logging
import signal

from rollstream.pipeline import journal as journals
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import Store
from rollstream.pipeline.tasks import Lease, Leases, refuse_after_crashes
from rollstream.processes.process import (
    Heartbeat,
    background,
    cancel,
    join,
    on_signal,
    race,
    wait_at_most,
)
from rollstream.rollout.journal import TaskJournal
from rollstream.rollout.sampler import GroupSampler, failure_of, open_sampler
from rollstream.rollout.watchdog import Watchdog
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Failure, Group
from rollstream.state import resume
from rollstream.state.base_model import with_images_decided
from rollstream.state.dry_spell import DrySpell
from rollstream.workers.advantage_fn import AdvantageFn
from rollstream.workers.sampling import remote_scoring, watch_episodes

# Few enough that workers which wake together each get a part of a newly admitted batch.
CLAIM_AT_ONCE = 16

log = logging.getLogger(__name__)


class RolloutWorker:
    """Claims tasks, rolls each out while it holds the task's lease, and logs the result."""

    def __init__(self, config: Config, store: Store, sampler: GroupSampler) -> None:
        self.config = config
        self.store = store
        self.sampler = sampler
        self.advantage_fn = AdvantageFn(config)
        self.leases = Leases(store, config.run.lease)
        self.held: dict[bytes, tuple[Lease, asyncio.Task[None]]] = {}
        self._journals: dict[bytes, tuple[Lease, TaskJournal]] = {}
        self._dry_spell = DrySpell(config)
        self._draining = False
        self._wake = asyncio.Event()

    async def run(self, drain: asyncio.Event, stop: asyncio.Event) -> None:
        """After `drain`, finishes what it holds. After `stop`, hands it back at once."""
        async with asyncio.TaskGroup() as self._attempts:
            loops = self._claim(), self._renew(), self._watch_events(), self._keep_saving()
            async with background(*loops):
                await race(self._drain_after(drain), stop.wait())
            # The workflows may take longer to clean up than this process is given.
            handing_back = self._hand_back(list(self.held), list(self._journals.values()))
            await asyncio.gather(cancel(*(each for _, each in self.held.values())), handing_back)

    async def _hand_back(self, ids: list[bytes], tasks: list[tuple[Lease, TaskJournal]]) -> None:
        # A turn may end while its episode is being cancelled.
        while any(journal.unsaved for _, journal in tasks):
            await self._save(tasks)
        await self.leases.release(ids)

    async def _work_on(self, lease: Lease) -> None:
        """One attempt at a task, which ends in one entry of the log."""
        entry: Group | Failure
        try:
            refuse_after_crashes(lease.lost_attempts)
            task = await self.leases.load_task(lease)
            earlier = await self.leases.load_earlier_group(lease)
            has_turns = self.sampler.workflow_of(task.row)
            journal = await self._open_journal(lease) if has_turns else None
            entry = await self.sampler.roll_out(task, journal, earlier, self.advantage_fn.assign)
            self._filter(entry)
        except TaskError as error:
            entry = failure_of(lease.task, error)
            log.info("Task %s failed: %s", entry.task_id, entry.reason)
        # The learner reads no further than its next batch, so during a long step only we know.
        self._dry_spell.add(entry)
        self.sampler.failures.dry_spell = self._dry_spell.warning
        await self.leases.commit(lease, entry)
        if isinstance(entry, Failure) or entry.filtered:
            self._wake.set()

    async def _open_journal(self, lease: Lease) -> TaskJournal:
        journal = TaskJournal(await journals.load(self.store, lease))
        journal.saves_ends = not self._draining
        self._journals[lease.id] = lease, journal
        return journal

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(journals.SAVE_INTERVAL)
            await self._save(list(self._journals.values()))

    async def _save(self, tasks: list[tuple[Lease, TaskJournal]]) -> None:
        changed = {}
        for lease, journal in tasks:
            # A task that gets further than ever before is not what crashed the earlier workers.
            is_cleared = journal.has_advanced and 0 < lease.lost_attempts < journals.MOST_CRASHES
            if journal.unsaved:
                changed[journal] = journals.Changes(lease, dict(journal.unsaved), is_cleared)
        await journals.save(self.store, self.leases.worker, changed.values())
        for journal, (lease, records, is_cleared) in changed.items():
            journal.mark_saved(records)
            if is_cleared and lease.id in self.held:
                self.held[lease.id] = lease._replace(lost_attempts=0), self.held[lease.id][1]

    def _filter(self, group: Group) -> None:
        """Marks a group that has nothing to teach. Its tokens are logged only for the records."""
        group.filtered = self.advantage_fn.is_filtered(group)
        if group.filtered and self.config.run.save_rollouts != "tokens":
            for trajectory in group.trajectories:
                trajectory.segments = []

    async def _refuse_other_settings(self) -> None:
        """Raises InputError if this worker would sample otherwise than the learner expects."""
        # Once there is a server with weights, there has been a learner to say what it expects.
        registry = Registry(self.store)
        async for _ in self.store.changes(timeout=5):
            if any(server.weights for server in await registry.servers()):
                break
        ours = resume.sampling_of(self.config)
        for key, value in (await registry.sampling()).items():
            if ours.get(key, value) != value:
                raise InputError(
                    f"{key} is {ours[key]!r:.200} for this worker and {value!r:.200} for the "
                    "learner, which would train on the wrong distribution. Use the same config."
                )

    async def _claim(self) -> None:
        """Starts as many tasks as admission allows and this worker has room for."""
        await self._refuse_other_settings()
        while True:
            self._wake.clear()
            is_paused = self._draining or not self.sampler.teachers.are_ready
            room = 0 if is_paused else self.config.rollout.concurrency - len(self.held)
            most = min(room, CLAIM_AT_ONCE)
            claim = await self.leases.claim(most, (lease for lease, _ in self.held.values()))
            self.sampler.client.router.update(claim.servers)
            for lease in claim.leases:
                if lease.id not in self.held:
                    self._start(lease)
            if not most or (len(claim.leases) < most and not claim.is_cut_short):
                # No event tells of a lease that has run out.
                await wait_at_most(0.5, self._wake.wait())

    def _start(self, lease: Lease) -> None:
        def forget(_: object) -> None:
            # A usable group keeps its place in the admission window, so it frees only our own room.
            if lease.room or len(self.held) >= self.config.rollout.concurrency:
                self._wake.set()
            del self.held[lease.id]
            self._journals.pop(lease.id, None)

        attempt = self._attempts.create_task(self._work_on(lease))
        attempt.add_done_callback(forget)
        self.held[lease.id] = lease, attempt

    async def _renew(self) -> None:
        """Keeps the leases alive, and gives up a task that has passed to another worker."""
        while True:
            await asyncio.sleep(self.config.run.lease / 4)
            for lost in await self.leases.renew(self.held):
                if lost in self.held:
                    self.held[lost][1].cancel()

    async def _watch_events(self) -> None:
        async for _ in self.store.changes(timeout=5):
            self._wake.set()

    async def _drain_after(self, drain: asyncio.Event) -> None:
        await drain.wait()
        self._draining = True
        # The signal may have killed the episodes' tools too, and so have spoilt their rewards.
        for _, journal in self._journals.values():
            journal.saves_ends = False
        log.info("Draining %d groups.", len(self.held))
        if attempts := [attempt for _, attempt in self.held.values()]:
            await asyncio.wait(attempts, timeout=self.config.run.drain_timeout)


async def beat(store: Store, config: Config, sampler: GroupSampler) -> None:
    """A rollout worker's heartbeat, which tells `status` of its episodes and its teachers."""
    heartbeat = Heartbeat(store, config.run.lease, "rollout")
    for teacher in sampler.teachers.all:
        # So that a worker which starts later knows the teacher that the run began with.
        teacher.first_fingerprint = heartbeat.registry.first_teacher
    await race(heartbeat.run(), watch_episodes(sampler, heartbeat), sampler.teachers.watch())


async def main(config: Config) -> None:
    drain, stop = on_signal(signal.SIGTERM), on_signal(signal.SIGINT)
    config = with_images_decided(config)
    async with (
        join(config) as store,
        remote_scoring(store, config.run.lease) as scoring,
        open_sampler(config, scoring) as sampler,
        background(Watchdog(config).run(), beat(store, config, sampler)),
    ):
        # The collector then no longer walks all that the imports have made.
        gc.freeze()
        log.info("Rollout worker ready.")
        await RolloutWorker(config, store, sampler).run(drain, stop)
