"""The supervisor: starts a run's processes on this machine, all of them or one role's."""

import asyncio
import dataclasses
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from rollstream.common.network import as_published
from rollstream.launch import services, tinker
from rollstream.launch.cores import usable_cores
from rollstream.launch.local_redis import LocalRedis, check_queue, live_url, own_redis
from rollstream.launch.planning import plan, plan_serving
from rollstream.launch.preflight import checked_data, reserving
from rollstream.monitor import console
from rollstream.monitor.concerns import idle_settings
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.spool import Spool
from rollstream.pipeline.store import Store, reach
from rollstream.planner import Placement, visible_gpus
from rollstream.planner.choice import as_serving
from rollstream.processes.children import Service, Supervisor
from rollstream.processes.process import Stop, background, join, on_ctrl_c, race
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.starting import (
    Start,
    base_model_at,
    id_scheme_at,
    is_already_finished,
    owning_run,
    owning_tinker_folder,
    watch_folder,
)
from rollstream.state import base_model, ownership
from rollstream.state.folder import holder, note_ending
from rollstream.state.resume import Ending, has_finished


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The other machines that `train` supervises. By default there are none."""

    address: str = "127.0.0.1"
    """The address by which they reach this machine."""
    services: Callable[[Config], Sequence[Service]] = lambda config: ()
    """Makes their services from this machine's final config, which has Redis's address."""
    servers: int = 0
    """The number of servers on the machines that only serve."""


RESUME, ALONE = Start(), Cluster()

log = logging.getLogger(__name__)


def attached(config: Config) -> Config:
    """The config of a role that joins a run, with the address of the run's Redis."""
    if url := live_url(config):
        return config.with_redis(url)
    raise InputError(
        f"No `rollstream train` is running in {config.folder}, and redis.url is not set. "
        "Roles that start one by one need redis.url to meet at."
    )


def log_suffix() -> str:
    """Tells apart the logs of roles that were started by hand."""
    return f"-{socket.gethostname()}-{os.getpid()}"


def is_supervised(config: Config) -> bool:
    return holder(config.run_folder.lock("supervisor")) is not None


async def train(
    config: Config,
    stopper: Callable[[], Stop] = on_ctrl_c,
    *,
    start: Start = RESUME,
    started: Callable[[], object] = lambda: None,
    cluster: Cluster = ALONE,
) -> Ending:
    """Runs every role on this machine and on those of `cluster`, until the run ends or stops."""
    if config.redis.url:
        await reach(config.redis.url)
    async with AsyncExitStack() as stack:
        held_origin = stack.enter_context(start.holding_origin())
        base = await base_model_at(start, config)
        config, placement, data = await _planned(base.pin(config), start, stack, cluster)
        if await is_already_finished(config, data, start):
            return "already finished"
        await _check_queue(placement)
        if not is_supervised(config):
            stack.enter_context(reserving(placement))
        await stack.enter_async_context(owning_run(config, placement, start))
        held_origin.close()
        supervisor = await stack.enter_async_context(Supervisor(config.run, config.run_folder))
        redis = await _start_redis(config, cluster.address, supervisor, stack)
        stop, config = stopper(), attached(placement.config)
        placement = dataclasses.replace(placement, config=config)
        store = await stack.enter_async_context(join(config, may_be_down=False))
        await stack.enter_async_context(base_model.leading(base, config.run_folder, store))
        if redis:
            await Registry(store).clear()
        learner = services.RunRanksService(placement, store, data)
        await learner.reset_run(refresh=start.refresh, starts_all=True)
        started()
        pool, elsewhere = services.pool(config), cluster.services(config)
        servers = services.servers(placement, store, beside_learner=True)
        rest = [services.syncer(placement), *servers, *elsewhere]
        logs = _logs(config, supervisor, [learner, *pool, *rest])
        async with background(
            race(console.show_progress(config, store), stop.wait()),
            console.relay_logs(logs, everything=False),
            watch_folder(config, stop),
            redis.beat(store, config.run.lease) if redis else ownership.keep_leading(config, store),
        ):
            await _supervise(config, supervisor, store, stop, [learner, *pool], rest)
    return _ending_of(config)


async def learn(config: Config, start: Start = RESUME) -> Ending:
    """Runs this machine's learner ranks and, on the learner's first machine, the syncer."""
    config = attached(config)
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(join(config, may_be_down=False))
        if config.learner.node_rank:
            await ownership.prove(config, store, "write")
            base = await stack.enter_async_context(base_model.following(config, store))
            await base_model.refuse_replaced(config.model, store)
        else:
            held_origin = stack.enter_context(start.holding_origin())
            base = await base_model_at(start, config)
        config, placement, data = await _planned(base.pin(config), start, stack)
        if await is_already_finished(config, data, start):
            return "already finished"
        await _check_queue(placement)
        learner = services.RunRanksService(placement, store, data)
        if config.learner.node_rank:
            suffix = f"-node-{config.learner.node_rank}"
            await supervise_role(config, store, on_ctrl_c(), suffix, [learner], [])
            return _ending_of(config)
        await stack.enter_async_context(owning_run(config, placement, start))
        held_origin.close()
        await stack.enter_async_context(base_model.leading(base, config.run_folder, store))
        await learner.reset_run(refresh=start.refresh, starts_all=False)
        if not config.data.train:
            log.info("data.train is empty, so the run waits for `rollstream enqueue`.")
        stop = on_ctrl_c()
        async with background(watch_folder(config, stop), ownership.keep_leading(config, store)):
            await supervise_role(config, store, stop, "", [learner], [services.syncer(placement)])
    return _ending_of(config)


async def serve(config: Config) -> None:
    """Runs this machine's servers until it is stopped, but not while the run is finished."""
    config = attached(config)
    async with joining(config, code={}) as store, base_model.following(config, store) as base:
        config = base.pin(config)
        placement = plan_serving(as_serving(config), visible_gpus(), usable_cores())
        stop = on_ctrl_c()
        while not stop.was_asked:
            if await has_finished(config, store):
                log.info("The run is finished. Its servers stay down until it goes on.")
                await race(stop.wait(), _until_finished_is(False, config, store))
                continue
            servers = services.servers(placement, store)
            for server in servers:
                server.drains = True
            await race(
                supervise_role(config, store, stop, log_suffix(), servers, []),
                _until_finished_is(True, config, store),
            )


async def _until_finished_is(wanted: bool, config: Config, store: Store) -> None:
    while await has_finished(config, store) != wanted:
        await asyncio.sleep(0.5)


async def serve_tinker(config: Config) -> None:
    """Runs the servers, the learner's ranks and Tinker's front end, until they are stopped."""
    base = base_model.to_go_on_from(config.folder, tinker.with_adapters(config))
    given, config = config, tinker.for_serving(base.pin(config))
    for concern in idle_settings(given, "tinker"):
        log.warning("%s", concern)
    placement = plan(config)
    await _check_queue(placement)
    async with AsyncExitStack() as stack:
        if not is_supervised(config):
            stack.enter_context(reserving(placement))
        await stack.enter_async_context(owning_tinker_folder(config))
        log.info("%s", placement)
        supervisor = await stack.enter_async_context(Supervisor(config.run, config.run_folder))
        redis = await _start_redis(config, ALONE.address, supervisor, stack)
        stop, config = on_ctrl_c(), attached(placement.config)
        placement = dataclasses.replace(placement, config=config)
        store = await stack.enter_async_context(join(config, may_be_down=False))
        await stack.enter_async_context(base_model.leading(base, config.run_folder, store))
        await Registry(store).clear()
        first = [tinker.front_end(config)]
        rest = [tinker.TinkerRanksService(placement), *services.servers(placement, store)]
        async with background(
            _announce_tinker(config, store),
            console.relay_logs(_logs(config, supervisor, [*first, *rest]), everything=False),
            watch_folder(config, stop),
            redis.beat(store, config.run.lease) if redis else ownership.keep_leading(config, store),
        ):
            await _supervise(config, supervisor, store, stop, first, rest)


async def _announce_tinker(config: Config, store: Store) -> None:
    while not any(each.role == "tinker" for each in await Registry(store).processes()):
        await asyncio.sleep(0.1)
    host = f"[{config.tinker.host}]" if ":" in config.tinker.host else config.tinker.host
    url = as_published(f"http://{host}:{config.tinker.port}")
    log.info("Serving Tinker's API: TINKER_BASE_URL=%s", url)


@asynccontextmanager
async def joining(config: Config, code: dict[str, str]) -> AsyncIterator[Store]:
    """Connects a role that was started by hand, and keeps checking that the run is its own.

    `code` has the digests of the user's code that the role runs.
    """
    async with join(config, may_be_down=False) as store:
        await ownership.prove(config, store, "write", code)
        async with background(ownership.keep_proving(config, store, code)):
            yield store


async def _planned(
    config: Config, start: Start, stack: AsyncExitStack, cluster: Cluster = ALONE
) -> tuple[Config, Placement, Spool]:
    """Plans the GPUs first, then reads the data. If that has images, it plans again."""
    placement = plan(config, cluster.servers)
    id_scheme = await id_scheme_at(start, config)
    config, data = stack.enter_context(checked_data(config, id_scheme=id_scheme))
    if config.model.images != placement.config.model.images:
        placement = plan(config, cluster.servers)
    return config, placement, data


def _ending_of(config: Config) -> Ending:
    return "finished" if config.run_folder.finished.exists() else "stopped"


async def supervise_role(
    config: Config,
    store: Store,
    stop: Stop,
    suffix: str,
    first: Sequence[Service],
    rest: Sequence[Service],
) -> None:
    async with Supervisor(config.run, config.run_folder, suffix) as supervisor:
        logs = _logs(config, supervisor, [*first, *rest])
        async with background(console.relay_logs(logs, everything=True)):
            await _supervise(config, supervisor, store, stop, first, rest)


def _logs(config: Config, supervisor: Supervisor, started: Sequence[Service]) -> list[Path]:
    """The log files of the services, and of the evaluator that a learner among them starts."""
    logs = [supervisor.log_file(each) for each in started]
    if any(isinstance(each, services.RunRanksService) for each in started):
        logs.append(config.run_folder.log("evaluator"))
    return logs


async def _supervise(
    config: Config,
    supervisor: Supervisor,
    store: Store,
    stop: asyncio.Event,
    first: Sequence[Service],
    rest: Sequence[Service],
) -> None:
    """Keeps the services running until the work is done, fails or is stopped.

    It then stops those in `first`, which need the `rest` to finish their work.
    """
    supervisor.start(*first, *rest)
    try:
        await race(supervisor.wait(), stop.wait(), _report_to_redis(supervisor, store))
    finally:
        note_ending(config.run_folder)
        if stop.is_set():
            log.info("Stopping. A second Ctrl-C does not wait.")
        stop.clear()
        await race(supervisor.stop(*first), stop.wait())
        await supervisor.stop(*rest)


async def _report_to_redis(supervisor: Supervisor, store: Store) -> None:
    while True:
        counters = await store.counters()
        supervisor.progress = [counters.get(key, 0) for key in ("version", "dropped", "answered")]
        while supervisor.restarted:
            await Registry(store).count_restart(supervisor.restarted.pop())
        await asyncio.sleep(0.5)


async def _check_queue(placement: Placement) -> None:
    on_gpus = bool(placement.learner_gpus or placement.server_gpus)
    for concern in await check_queue(placement.config, on_gpus=on_gpus):
        log.warning("%s", concern)


async def _start_redis(
    config: Config, host: str, supervisor: Supervisor, stack: AsyncExitStack
) -> LocalRedis | None:
    """Starts the run's own Redis. Returns None if the config names one."""
    if config.redis.url:
        return None
    start = partial(own_redis, config, supervisor, shared=True, host=host)
    while not (redis := await stack.enter_async_context(start())):
        log.info("Waiting for another command to finish with this run's Redis.")
        await asyncio.sleep(1)
    return redis
