"""What the supervisor of a learner does to the run folder and the queue before anything starts."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rollstream.common.text import for_terminal
from rollstream.launch import tinker
from rollstream.launch.branching import Origin, began_at
from rollstream.launch.intake import id_scheme_of
from rollstream.launch.local_redis import refuse_unseen_redis
from rollstream.launch.preflight import keeping_snapshots, refuse_folder, verified_checkpoint
from rollstream.monitor.concerns import concerns
from rollstream.monitor.sinks import forward_metrics
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.spool import IdScheme, Spool
from rollstream.pipeline.store import Store
from rollstream.planner import Placement
from rollstream.processes.process import Stop, background, join
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import base_model, folder, ownership, resume
from rollstream.state.base_model import BaseModel
from rollstream.state.checkpoints import Checkpoints, read_checkpoint, reading
from rollstream.state.folder import holder, only_one

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """The flags of `train`."""

    fresh: bool = False
    refresh: bool = False
    origin: Path | None = None

    def holding_origin(self) -> ExitStack:
        """Until this is closed, no run removes the checkpoint that `--from` names."""
        held = ExitStack()
        if self.origin:
            held.enter_context(reading(self.origin))
        return held


async def base_model_at(start: Start, config: Config) -> BaseModel:
    """The base model of the run or its origin. A new run's servers may have chosen one already."""
    resumes = not start.fresh and Checkpoints(config.run_folder).steps()
    if start.origin and not resumes:
        return base_model.to_go_on_from(start.origin, config)
    if start.fresh:
        return base_model.resolve(config, None)
    if resumes or base_model.stored_in(config.folder):
        return base_model.to_go_on_from(config.folder, config)
    async with _shared_queue(config) as store:
        return base_model.resolve(config, await base_model.shared_in(store) if store else None)


async def id_scheme_at(start: Start, config: Config) -> IdScheme:
    """A branch takes over its origin's history, and so the ids of its rows."""
    resumes = not start.fresh and Checkpoints(config.run_folder).steps()
    if start.origin and not resumes:
        origin = Checkpoints(RunFolder(start.origin)).latest() or read_checkpoint(start.origin)
        if origin:
            return origin.id_scheme
    return IdScheme.AS_READ if start.fresh else await id_scheme_of(config)


async def is_already_finished(config: Config, data: Spool, start: Start) -> bool:
    checkpoint = Checkpoints(config.run_folder).latest()
    if start.fresh or not checkpoint:
        return False
    if start.origin and not began_at(checkpoint, start.origin):
        return False
    if resume.has_reached_its_steps(config):
        return True
    if start.refresh or not resume.has_used_up(config, data):
        return False
    if not config.redis.url:
        return True
    # Tasks may have been requeued from a machine that does not have the folder.
    async with join(config, may_be_down=False) as store:
        await ownership.prove(config, store, "lead")
        counters = await store.counters()
        return bool(counters.get("finished")) or "incarnation" not in counters


@asynccontextmanager
async def owning_run(config: Config, placement: Placement, start: Start) -> AsyncIterator[None]:
    """Locks and prepares the run. Nothing is written before its folder and queue prove ours."""
    run = config.run_folder
    await refuse_unseen_redis(config)
    origin = _origin_of_new_branch(config, start)
    if start.fresh:
        await archive(config)
    refuse_folder(config)
    async with _shared_queue(config) as store:
        if store:
            await ownership.prove(config, store, "lead")
    async with only_one(run, "supervisor"):
        async with _shared_queue(config) as store:
            if store:
                await ownership.lead(config, store)
        if origin:
            await origin.branch(config)
        if checkpoint := verified_checkpoint(config, "train"):
            log.info("Resuming %s from step %d.", config.folder, checkpoint.step)
        for concern in concerns(placement.config):
            log.warning("%s", concern)
        log.info("%s", placement)
        with keeping_snapshots(placement.config):
            async with recording_ending(config):
                yield


@asynccontextmanager
async def owning_tinker_folder(config: Config) -> AsyncIterator[None]:
    """As `owning_run`, for `rollstream tinker`."""
    run = config.run_folder
    async with _shared_queue(config) as store:
        if store:
            await ownership.prove(config, store, "lead")
    async with only_one(run, "supervisor"):
        tinker.claim_folder(config)
        run_id = folder.ensure_id(run)
        run.stop_request.unlink(missing_ok=True)
        async with _shared_queue(config) as store:
            if store:
                await ownership.lead(config, store)
                await store.redis.hsetnx(store.key("state"), "owner", run_id)
        yield


@asynccontextmanager
async def recording_ending(config: Config) -> AsyncIterator[None]:
    """Under the supervisor's lock: forgets how the run last ended, and notes this end."""
    run = config.run_folder
    folder.ensure_id(run)
    for file in (run.finished, run.error, run.stop_request, run.ending):
        file.unlink(missing_ok=True)
    folder.save_started_config(config)
    try:
        async with background(forward_metrics(config)):
            yield
    except RollstreamError as error:
        # For `status`. The error may well be that the disk is full.
        with suppress(OSError):
            run.error.write_text(for_terminal(str(error)), encoding="utf-8")
        raise


async def watch_folder(config: Config, stop: Stop) -> None:
    """Passes on a request to stop, and raises if the folder is no longer in its place."""
    folder_guard = folder.FolderGuard(config.run_folder)
    while True:
        folder_guard.check()
        if config.run_folder.stop_request.exists():
            stop.ask_once()
        await asyncio.sleep(0.2)


def _origin_of_new_branch(config: Config, start: Start) -> Origin | None:
    """None also if the branch exists already: the command that began a branch resumes it too."""
    existing = None if start.fresh else Checkpoints(config.run_folder).latest()
    if not start.origin or (existing and began_at(existing, start.origin)):
        return None
    return Origin(config, start.origin)


@asynccontextmanager
async def _shared_queue(config: Config) -> AsyncIterator[Store | None]:
    """The queue at `redis.url`. None for a Redis in the run folder, which needs no proof."""
    if not config.redis.url:
        yield None
        return
    async with join(config, may_be_down=False) as store:
        yield store


async def archive(config: Config) -> None:
    """`--fresh`: sets the run aside under a dated name, in Redis and on disk, deleting nothing."""
    run = config.run_folder
    for role in ("supervisor", "learner", "redis"):
        if other := holder(run.lock(role)):
            raise InputError(f"The run is live (process {other[0]} on {other[1]}). Stop it first.")
    if config.folder.exists():
        folder.refuse_moving(config)
    when = time.strftime("%Y%m%d-%H%M%S")
    if config.redis.url:
        async with join(config, may_be_down=False) as store:
            await ownership.prove_archivable(config, store)
            if any(each.role == "learner" for each in await Registry(store).processes()):
                raise InputError("A learner is running under this run.name. Stop it first.")
            if set(await store.counters()) != {"format"} or await store.redis.exists(
                store.key("home")
            ):
                await store.rename(f"{config.run.name}-{when}")
                log.info("The old run's queue is now named %s-%s.", config.run.name, when)
    if config.folder.exists():
        moved = config.folder.rename(f"{config.folder}-{when}")
        log.info("The old run is now in %s.", moved)
