"""The RL loop: next batch, step, publish, checkpoint. The last two end beside the next step.

All else, such as the curriculum and the warnings, watches the loop as one of its `observers`.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollstream.learner.advantages import has_advantages
from rollstream.learner.batch import (
    PreparedBatch,
    is_usable,
    oldest_version,
    prepare,
    stale_metrics,
)
from rollstream.pipeline.deadlines import AgeBound
from rollstream.pipeline.log import BatchReader, GroupBatch, LearnerQueue
from rollstream.pipeline.registry import Registry
from rollstream.processes.process import cancel, race
from rollstream.schemas.config import Config
from rollstream.schemas.messages import Activity, Group, Label
from rollstream.state.diagnostics import Stopwatch
from rollstream.state.folder import FolderGuard
from rollstream.state.progress import Overlap, Progress
from rollstream.state.records import summarise
from rollstream.workers.learner.evaluations import Evaluations
from rollstream.workers.learner.observers import JudgedEntry, Observer
from rollstream.workers.learner.service import LearnerService

log = logging.getLogger(__name__)


@dataclass
class WeightSync(Observer):
    """Hands each version to the servers, in turn with evaluations and with servers that sleep."""

    config: Config
    service: LearnerService
    queue: LearnerQueue
    evaluations: Evaluations
    watch: Stopwatch
    folder_guard: FolderGuard

    @property
    def holds_up_next_batch(self) -> bool:
        """Whether the next batch is sampled from the new version, so that nothing can overlap."""
        return self.config.inference.sleep or not self.config.learner.batches_ahead

    async def begin(self, version: int, trained: int) -> Coroutine[Any, Any, int]:
        """Starts to write the present weights as `version`, after which training may go on.

        Await what it returns to announce the version once it is written. That gives the bytes that
        a server must fetch. `trained` counts the groups trained so far, which admission needs.
        """
        label = Label(self.queue.incarnation, version)
        await self._wait_for_evaluation()
        self.folder_guard.check()
        with self.watch.doing(Activity.PUBLISHING):
            writing = await self.service.begin_snapshot(label)
        return self._announce(label, trained, writing)

    async def before_step(self, batch: PreparedBatch, *, is_replay: bool) -> None:
        """With `inference.sleep`, the servers have the learner's GPU memory between steps."""
        if not self.config.inference.sleep:
            return
        await self._wait_for_evaluation()
        with self.watch.doing(Activity.WAITING_FOR_SLEEP):
            await self.queue.ask_servers_to_sleep()
            while await Registry(self.queue.store).has_waking_server():
                await asyncio.sleep(0.02)

    async def _announce(self, label: Label, trained: int, writing: Awaitable[int]) -> int:
        size = await writing
        if self.config.inference.sleep:
            await self.service.release_memory()
        await self.queue.publish(label.version, trained, self.config.learner.window)
        self.evaluations.start_if_due(label)
        return size

    async def _wait_for_evaluation(self) -> None:
        with self.watch.doing(Activity.WAITING_FOR_EVALUATION):
            await self.evaluations.release()


class ReadyBatch(NamedTuple):
    logged: GroupBatch
    packed: PreparedBatch


@dataclass
class Learner:
    config: Config
    service: LearnerService
    queue: LearnerQueue
    progress: Progress
    weight_sync: WeightSync
    observers: list[Observer]
    watch: Stopwatch
    stop: asyncio.Event
    publishing: Overlap
    checkpointing: Overlap

    async def train(self) -> None:
        """Trains until the steps or the data run out, or until it is asked to stop."""
        now = self.progress.now
        reader = BatchReader(self.queue, now.position)
        upcoming = asyncio.create_task(self._next_batch(reader, now.step))
        try:
            while batch := await self._wait_for(upcoming):
                # The next batch is read and packed while this one trains.
                version = now.step + bool(batch.logged.groups)
                upcoming = asyncio.create_task(self._next_batch(reader, version))
                if metrics := await self._step(batch, Activity.TRAINING):
                    await self._publish(metrics)
                    if self.progress.is_checkpoint_due(self.config):
                        await self._begin_checkpoint()
        finally:
            await cancel(upcoming)

    async def replay(self, published: int) -> None:
        """Trains again, without publishing, what an earlier learner published."""
        now = self.progress.now
        reader = BatchReader(self.queue, now.position)
        while now.step < published and not self.stop.is_set():
            batch = await self._next_batch(reader, now.step, is_replay=True)
            if not batch:
                break
            if metrics := await self._step(batch, Activity.REPLAYING):
                # Every server takes a new learner's weights whole.
                self._record(self._timed(metrics), self.service.snapshot_bytes, is_replay=True)
                if self.progress.is_checkpoint_due(self.config):
                    await self._begin_checkpoint()
        await self._wait_for_checkpoint()

    async def checkpoint(self) -> None:
        """Writes a checkpoint, and returns when it is complete."""
        await self._begin_checkpoint()
        await self._wait_for_checkpoint()

    async def _next_batch(
        self, reader: BatchReader, version: int, *, is_replay: bool = False
    ) -> ReadyBatch | None:
        """The batch that trains `version`. None after the last step, and at the end of the data."""
        settings, steps = self.config.learner, self.config.run.steps
        if steps and version >= steps:
            return None

        def usable(group: Group) -> bool:
            is_fresh = is_usable(group, version, settings.max_staleness)
            return is_fresh and has_advantages(group, settings)

        # All that a replay can use is in the log already, and in order.
        wait, bound = 0 if is_replay else 0.25, None
        if settings.max_staleness is not None and not is_replay:
            bound = AgeBound(version - settings.max_staleness, oldest_version)
        while True:
            judged = reader.fill(settings.groups_per_step, usable, wait, bound)
            async for id, outcome, content in judged:
                self._say_what_is_awaited(reader)
                entry = JudgedEntry(id, outcome, content, version + 1, is_replay)
                for observer in self.observers:
                    await observer.on_entry(entry)
            self._say_what_is_awaited(reader)
            batch = reader.take()
            if batch or is_replay:
                break
        if not (batch and batch.entries):
            return None
        shares, packs = self.service.shares, self.service.packs
        packed = await asyncio.to_thread(prepare, batch.groups, version, settings, shares, packs)
        packed.metrics |= stale_metrics(batch.groups, batch.requeued)
        if settings.max_staleness is not None:
            packed.metrics["postponed_groups"] = batch.postponed
        return ReadyBatch(batch, packed)

    def _say_what_is_awaited(self, reader: BatchReader) -> None:
        tasks, awaited = reader.awaited_tasks(), ""
        if tasks:
            others = f" and {len(tasks) - 1} more" if len(tasks) > 1 else ""
            awaited = (
                f"task {tasks[0]}{others}, whose first tokens would otherwise grow older than "
                f"learner.max_staleness = {self.config.learner.max_staleness} allows. Raise or "
                "remove that to train on meanwhile"
            )
        self.watch.process.awaited = awaited

    async def _wait_for(self, upcoming: asyncio.Task[ReadyBatch | None]) -> ReadyBatch | None:
        with self.watch.doing(Activity.WAITING_FOR_BATCH):
            await race(upcoming, self.stop.wait())
        return None if self.stop.is_set() else upcoming.result()

    async def _step(self, batch: ReadyBatch, activity: Activity) -> dict[str, Any] | None:
        """Trains and records a batch. The data's last batch may have no group, and gives None."""
        now, (logged, packed) = self.progress.now, batch
        step, metrics = now.step + 1, None
        self.progress.folder_guard.check()
        oldest, write = packed.metrics["staleness_max"], self.progress.records.write_entries
        recording = asyncio.to_thread(write, logged, step, oldest, self.config)
        if logged.groups:
            for observer in self.observers:
                await observer.before_step(packed, is_replay=activity == Activity.REPLAYING)
            with self.watch.doing(activity, step):
                trained, _ = await asyncio.gather(self.service.step(packed, step), recording)
            metrics = {"step": step} | packed.metrics | trained
            metrics |= summarise(logged, trained["stats"])
            for observer in self.observers:
                observer.after_step(metrics)
            now.step, now.trained = step, now.trained + len(logged.groups)
        else:
            await recording
        now.position = logged.position
        self.progress.log_bytes += logged.size
        return metrics

    async def _publish(self, metrics: dict[str, Any]) -> None:
        """Publishes the new weights, and writes the step's metrics once they are announced."""
        now = self.progress.now
        await self._wait_for_publishing()
        announcing = await self.weight_sync.begin(now.step, now.trained)
        if self.weight_sync.holds_up_next_batch:
            with self.watch.doing(Activity.PUBLISHING):
                size = await announcing
            self._record(self._timed(metrics), size)
        else:
            self.publishing.start(self._record_after(announcing, self._timed(metrics)))

    async def _wait_for_publishing(self) -> None:
        with self.watch.doing(Activity.PUBLISHING):
            await self.publishing.wait()

    def _timed(self, metrics: dict[str, Any]) -> dict[str, Any]:
        step, seconds = self.progress.now.step, self.watch.lap()
        speed = metrics["trained_tokens"] / seconds["step_seconds"]
        return {"step": step, "time": time.time(), **metrics, "tokens_per_second": speed, **seconds}

    async def _record_after(self, announcing: Awaitable[int], line: dict[str, Any]) -> None:
        self._record(line, await announcing)

    def _record(self, line: dict[str, Any], published: int, *, is_replay: bool = False) -> None:
        line = line | {
            "published_bytes": published,
            "comparable_since": self.progress.now.reward_since,
        }
        self.progress.record_step(line, is_replay=is_replay)
        log.info("Step %d: reward %.3f.", line["step"], line["reward_mean"])
        for observer in self.observers:
            observer.on_record(line, is_replay=is_replay)

    async def _begin_checkpoint(self) -> None:
        # The checkpoint must cover its own step's line of metrics.
        await self._wait_for_publishing()
        await self._wait_for_checkpoint()
        with self.watch.doing(Activity.CHECKPOINTING):
            self.progress.now.id = await self.queue.new_checkpoint_id()
            completing = await self.progress.begin_checkpoint(self.config, self.service.begin_save)
        self.checkpointing.start(self._trim_after(completing))

    async def _trim_after(self, completing: Awaitable[None]) -> None:
        await completing
        saved = self.progress.saved
        await self.queue.trim(saved.id, saved.position)
        log.info("Checkpoint at step %d.", saved.step)

    async def _wait_for_checkpoint(self) -> None:
        with self.watch.doing(Activity.CHECKPOINTING):
            await self.checkpointing.wait()
