"""What a run is doing and what it waits for, in plain words."""

import socket
from typing import Any

import msgspec
import psutil

from pipeline.backlog import Backlog
from pipeline.registry import Registry
from pipeline.store import Store, connect
from schemas.config import Config
from schemas.messages import Process, Server
from workers.local_redis import live_url
from workers.records import METRICS_FILE, last_line

WAITING_FOR_BATCH = "waiting for a batch"
FINISHED_FILE = "finished"


class Queue(msgspec.Struct):
    """Tasks by where they are."""

    enqueued: int = 0
    waiting: int = 0
    leased: int = 0
    scoring: int = 0
    logged: int = 0
    """In the trajectory log, which is trimmed at each checkpoint."""
    failed: int = 0
    closed: bool = False


class Status(msgspec.Struct):
    step: int
    state: str
    """`starting`, `running`, `waiting`, `stopped` or `finished`."""
    waiting_on: str
    processes: list[Process] = []
    servers: list[Server] = []
    queue: Queue = msgspec.field(default_factory=Queue)
    metrics: dict[str, Any] = {}


async def status_of(config: Config) -> Status:
    if url := live_url(config):
        async with connect(url, config.run.name) as store:
            return await live_status(config, store)
    return _at_rest(config, Status(0, "", "", metrics=last_line(config.folder / METRICS_FILE)))


async def live_status(config: Config, store: Store) -> Status:
    registry, counters = Registry(store), await store.counters()
    here = socket.gethostname()
    processes = [
        each
        for each in await registry.processes()
        if each.host != here or psutil.pid_exists(each.pid)
    ]
    status = Status(
        step=counters.get("version", 0),
        state="running",
        waiting_on="",
        processes=sorted(processes, key=lambda each: (each.role, each.host, each.pid)),
        servers=await registry.servers(),
        queue=await _queue(store, counters),
        metrics=last_line(config.folder / METRICS_FILE),
    )
    notes = [each.note for each in processes if each.role == "learner"]
    if counters.get("finished"):
        status.state = "finished"
    elif not processes:
        return _at_rest(config, status)
    elif not any(notes):
        status.state, status.waiting_on = "starting", "the learner, which is not running yet"
    elif (note := max(notes)) != WAITING_FOR_BATCH and not note.startswith("evaluating"):
        status.waiting_on = f"the learner, which is {note}"
        status.state = "starting" if note.startswith("loading") else "running"
    elif missing := _missing(status):
        status.state, status.waiting_on = "waiting", missing
    elif note != WAITING_FOR_BATCH:
        status.waiting_on = f"the servers, which are {note}"
    elif not status.queue.waiting and not status.queue.leased and not status.queue.closed:
        status.state = "waiting"
        status.waiting_on = (
            "prompts: add some with `rollstream enqueue`, or end the run with --close"
        )
    else:
        status.waiting_on = f"rollouts: {status.queue.leased} groups are in flight"
    return status


def _at_rest(config: Config, status: Status) -> Status:
    status.step = status.step or status.metrics.get("step", 0)
    if (config.folder / FINISHED_FILE).exists():
        status.state = "finished"
    else:
        status.state, status.waiting_on = (
            "stopped",
            "`rollstream train`, which starts or resumes it",
        )
    return status


def _missing(status: Status) -> str:
    roles = {each.role for each in status.processes}
    if "syncer" not in roles:
        return "the syncer, which `rollstream learner` starts"
    if not any(each.state in ("ready", "updating", "asleep") for each in status.servers):
        if reasons := [f"{each.url}: {each.reason}" for each in status.servers if each.reason]:
            return f"an inference server ({'; '.join(reasons)})"
        if "server" in roles or status.servers:
            return "an inference server, which is starting"
        return "an inference server: start one with `rollstream serve`"
    for role in ("scorer", "rollout"):
        if role not in roles:
            return f"a {role} worker: start one with `rollstream worker {role}`"
    return ""


async def _queue(store: Store, counters: dict[str, int]) -> Queue:
    redis, key = store.redis, store.key
    offered = await redis.xlen(key("prompts"))
    leased = (await redis.xpending(key("prompts"), "workers"))["pending"] if offered else 0
    return Queue(
        enqueued=counters.get("enqueued", 0),
        waiting=sum((await Backlog(store).sizes()).values()) + max(0, offered - leased),
        leased=leased,
        scoring=await redis.zcard(key("scoring")),
        logged=await redis.xlen(key("trajectories")),
        failed=await redis.hlen(key("failed")),
        closed=bool(counters.get("closed")),
    )
