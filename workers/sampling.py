"""Connects a sampler to a run's scorers and servers."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollstream.pipeline.log import newest_weights
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.scoring import ScoringClient
from rollstream.pipeline.store import Store
from rollstream.processes.process import Heartbeat, background, race
from rollstream.rollout.admin import AdminError, ServerAdmin, admin_session
from rollstream.rollout.admission import check_protocol, check_sampling
from rollstream.rollout.router import Router
from rollstream.rollout.sampler import GroupSampler
from rollstream.schemas.config import Config
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Label, Process, Scoring, Server, Weights

POLL_SECONDS = 1.0
# Seconds between two counts of the episodes, and over which `tool_share` is their mean.
WATCH_INTERVAL = 0.25
TOOL_SHARE_SECONDS = 60
INITIAL_WEIGHTS = Weights(Label(0, 0), trained=0)

log = logging.getLogger(__name__)


@asynccontextmanager
async def remote_scoring(store: Store, lease: float) -> AsyncIterator[Scoring]:
    """Yields a function that has the run's scorers score a group, through Redis."""
    client = ScoringClient(store, lease)
    async with background(client.collect()):
        yield client.score


async def watch_episodes(sampler: GroupSampler, heartbeat: Heartbeat) -> None:
    """Tells `status` and the other samplers of this one's episodes, until it is cancelled."""
    await race(_count_episodes(sampler, heartbeat.process), _share_caches(sampler, heartbeat))


async def _count_episodes(sampler: GroupSampler, process: Process) -> None:
    """Keeps the heartbeat's counts, and a mean of them, since episodes often move in step."""
    kept, lately_in_tools, lately = 1 - WATCH_INTERVAL / TOOL_SHARE_SECONDS, 0.0, 0.0
    while True:
        episodes = sampler.gateway.episodes
        if process.role == "rollout":
            process.note, process.warning = sampler.teachers.outage, sampler.failures.warning
            process.dry_spell = sampler.failures.dry_spell
        process.episodes_at_model = sum(each.clock.waits_for_model for each in episodes)
        process.episodes_in_tools = len(episodes) - process.episodes_at_model
        process.episodes_without_room = len(sampler.client.caches.waiting)
        if episodes:
            lately_in_tools = kept * lately_in_tools + process.episodes_in_tools
            lately = kept * lately + len(episodes)
            process.tool_share = lately_in_tools / lately
        await asyncio.sleep(WATCH_INTERVAL)


async def _share_caches(sampler: GroupSampler, heartbeat: Heartbeat) -> None:
    """Each sampler may fill the servers' KV caches by its share of all episodes."""
    own = heartbeat.process
    while True:
        if episodes := len(sampler.gateway.episodes):
            others = sum(
                each.episodes_at_model + each.episodes_in_tools
                for each in await heartbeat.registry.processes()
                if (each.host, each.pid) != (own.host, own.pid)
            )
            sampler.client.caches.set_share(episodes / (episodes + others))
        await asyncio.sleep(POLL_SECONDS)


class ServerFollower:
    """Keeps a router's list of servers up to date. A rollout worker gets that with each claim.

    A server whose weights are older than `needed` counts as still updating.
    """

    def __init__(self, store: Store, router: Router, needed: Label | None = None) -> None:
        self.store, self.router, self.needed = store, router, needed
        # So that an older reading never replaces a newer one.
        self._reading = asyncio.Lock()

    async def run(self) -> None:
        async for _ in self.store.changes(timeout=1):
            await self.refresh()

    async def refresh(self) -> None:
        async with self._reading:
            servers = await Registry(self.store).servers()
            for server in servers:
                is_behind = self.needed and server.weights and server.weights.label < self.needed
                if is_behind and server.state == "ready":
                    server.state = "updating"
            self.router.update(servers)


async def serve_initial_weights(config: Config, store: Store) -> None:
    """Admits servers with the weights that they started on, until a learner publishes a version.

    Tinker's API needs that, since its base weights never change, and so does a `RolloutController`
    that has no trainer yet. The checks are the syncer's. It runs until it is cancelled.
    """
    async with background(_keep_admitting(config, store)):
        async for _ in store.changes(POLL_SECONDS):
            if await newest_weights(store):
                break
    await asyncio.Future()


async def _keep_admitting(config: Config, store: Store) -> None:
    """Admits each server that is not ready. The supervisor restarts one that keeps failing."""
    registry = Registry(store)
    async with admin_session() as http:
        async for _ in store.changes(POLL_SECONDS):
            secrets = {each.url: each.secret for each in await registry.processes() if each.url}
            for record in await registry.servers():
                if record.url not in secrets:
                    await registry.forget_server(record.url)
            for url, secret in secrets.items():
                if (await registry.server(url)).state != "ready":
                    await _admit(ServerAdmin(http, url, secret), config, registry)


async def _admit(admin: ServerAdmin, config: Config, registry: Registry) -> None:
    adapter = config.adapter_name if config.model.adapter else ""
    try:
        async with asyncio.timeout(config.inference.sync_timeout):
            await check_protocol(admin, config)
            if adapter:
                await admin.load_adapter(adapter, config.model.adapter)
            await admin.post("/update_weight_version", new_version=str(INITIAL_WEIGHTS.label))
            masks = await check_sampling(admin, config, adapter or config.model.name)
            cache_tokens = await admin.cache_tokens()
    except (AdminError, TaskError, TimeoutError) as error:
        before = await registry.server(admin.url)
        reason = str(error) or "no answer within inference.sync_timeout"
        if reason != before.reason:
            log.warning("Server %s is out of use: %s", admin.url, reason)
        failures = before.failures + 1
        await registry.set_server(Server(admin.url, "down", reason=reason, failures=failures))
        await asyncio.sleep(POLL_SECONDS)
    else:
        await registry.set_server(
            Server(
                admin.url,
                "ready",
                INITIAL_WEIGHTS,
                adapter=adapter,
                returns_masks=masks,
                secret=admin.secret,
                cache_tokens=cache_tokens,
            )
        )
