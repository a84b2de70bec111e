"""What a run is doing and what it waits for, in plain words."""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from rollstream.common.config_files import load_record
from rollstream.common.text import redacted
from rollstream.launch.local_redis import counts_at_rest, live_url
from rollstream.monitor.split import MeasuredSplit, called_for
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import Store, connect
from rollstream.pipeline.tasks import QueueCounts, count_tasks
from rollstream.schemas.config import Config
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.messages import Activity, Process, Server
from rollstream.state import diagnostics, ownership
from rollstream.state.checkpoints import Checkpoints
from rollstream.state.folder import holder, is_ending
from rollstream.state.jsonl import last_lines

STOPPING = "its processes, which have been asked to stop"


class Status(msgspec.Struct):
    step: int = 0
    state: str = "running"
    """`starting`, `running`, `waiting`, `stopped` or `finished`."""
    waiting_on: str = ""
    processes: list[Process] = []
    servers: list[Server] = []
    queue: QueueCounts = msgspec.field(default_factory=QueueCounts)
    metrics: dict[str, Any] = {}
    """The last step's line of metrics.jsonl."""
    bottleneck: str = ""
    waste: str = ""
    """The sampled tokens that the latest steps did not train, by source and cause."""
    warnings: list[str] = []
    restarts: dict[str, int] = {}
    split: MeasuredSplit | None = None
    """How the measured rates would divide the GPUs of learner and servers. Only while running."""
    step_limit: int | None = None
    """`run.steps`, as the run was last started."""


async def status_of(config: Config, *, may_start_redis: bool = False) -> Status:
    """The status of any run. A killed one's tasks are counted only with `may_start_redis`."""
    if url := live_url(config):
        async with connect(url, config.run.name) as store:
            await ownership.prove(config, store, "read")
            found = msgspec.to_builtins(await live_status(_as_started(config), store))
        return msgspec.convert(_without_passwords(found), Status)
    status = _at_rest(config, _from_metrics(_as_started(config), _history(config)))
    may_start_redis = may_start_redis and not holder(config.run_folder.lock("supervisor"))
    try:
        status.queue = await counts_at_rest(config, may_start_redis=may_start_redis)
    except (RollstreamError, OSError) as error:
        status.warnings.append(f"The tasks cannot be counted. {error}")
    return status


def _as_started(config: Config) -> Config:
    """The run's own settings, which `--set` or an edit of the file may have made others."""
    try:
        started = load_record(config.run_folder.started_config)
    except (RollstreamError, OSError):
        return config
    return replace(started, run=replace(config.run, steps=started.run.steps), redis=config.redis)


def _without_passwords(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_passwords(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_passwords(each) for each in value]
    return redacted(value) if isinstance(value, str) else value


def _history(config: Config) -> list[diagnostics.Metrics]:
    return last_lines(config.run_folder.metrics, diagnostics.HISTORY)


def _from_metrics(
    config: Config, recent: list[diagnostics.Metrics], processes: Sequence[Process] = ()
) -> Status:
    return Status(
        step_limit=config.run.steps,
        metrics=recent[-1] if recent else {},
        bottleneck=diagnostics.bottleneck(recent, config, processes),
        waste=diagnostics.describe_waste(recent[-diagnostics.RECENT :]),
        warnings=list(diagnostics.diagnose(recent, config).values()),
    )


async def live_status(config: Config, store: Store) -> Status:
    registry = Registry(store)
    here, listed = socket.gethostname(), await registry.processes()
    # After the processes: a learner that has left them has said by then that it has finished.
    counters = await store.counters()
    is_stopping = is_ending(config.run_folder)
    processes = [each for each in listed if each.host != here or psutil.pid_exists(each.pid)]
    history = _history(config)
    status = _from_metrics(config, history, processes)
    status.step = counters.get("version") or _step_on_disk(config, status)
    status.processes = sorted(processes, key=lambda each: (each.role, each.host, each.pid))
    status.servers = await registry.servers()
    records: list[Process | Server] = [*status.processes, *status.servers]
    for record in records:
        record.secret = "***" if record.secret else ""
    status.queue = await count_tasks(store, counters)
    status.restarts = await registry.restarts()
    learner = next((each for each in processes if each.activity), None)
    dry_spell = _dry_spell(learner, processes)
    # One for each role, since many rollout workers may have the same trouble.
    by_role = {each.role: each.warning for each in processes if each.warning}
    status.warnings += (by_role | {"rollout": dry_spell} if dry_spell else by_role).values()
    if counters.get("finished"):
        status.state = "finished"
    elif not processes:
        return _at_rest(config, status)
    elif is_stopping:
        status.waiting_on = STOPPING
    elif not learner:
        status.state, status.waiting_on = "starting", "the learner, which is not running yet"
    else:
        _say_what_is_awaited(status, config, learner, bool(counters.get("starts_all")), dry_spell)
        if not counters.get("has_served") and _awaits_first_server(status, config, counters):
            status.state = "starting"
    if dry_spell or "rollout" in by_role or status.state == "waiting":
        status.bottleneck = ""  # The latest steps no longer say what holds the run back.
    elif status.state == "running" and not is_stopping:
        _advise_on_speed(status, config, history)
    return status


def _dry_spell(learner: Process | None, processes: list[Process]) -> str:
    """The learner sees all workers' groups, but only while it fills a batch."""
    if learner and (learner.dry_spell or learner.activity is Activity.WAITING_FOR_BATCH):
        return learner.dry_spell
    return next((each.dry_spell for each in processes if each.dry_spell), "")


def _say_what_is_awaited(
    status: Status, config: Config, learner: Process, starts_all: bool, dry_spell: str
) -> None:
    if learner.activity not in (Activity.WAITING_FOR_BATCH, Activity.WAITING_FOR_EVALUATION):
        status.waiting_on = f"the learner, which is {learner.note}"
        status.state = "starting" if learner.activity is Activity.LOADING else "running"
    elif missing := _missing(status, config, starts_all):
        status.state, status.waiting_on = "waiting", missing
    elif learner.activity is Activity.WAITING_FOR_EVALUATION:
        status.waiting_on = "an evaluation, which holds the servers to one version"
    elif not status.queue.waiting and not status.queue.leased and not status.queue.closed:
        status.state = "waiting"
        status.waiting_on = (
            "prompts: add some with `rollstream enqueue`, or end the run with --close"
        )
    elif dry_spell:
        status.state = "waiting"
        status.waiting_on = "groups that teach something. The warning says why there are none"
    elif _waits_for_rewards(status):
        status.waiting_on = f"rewards: {status.queue.scoring} groups wait for a score"
        # More of a reward that is broken would not help.
        if learner.gets_useful_groups:
            status.waiting_on += f". {diagnostics.MORE_SCORING}"
    else:
        status.waiting_on = learner.awaited or _in_flight(status)


def _waits_for_rewards(status: Status) -> bool:
    return status.queue.scoring > status.queue.leased / 2 > 2


def _awaits_first_server(status: Status, config: Config, counters: Mapping[str, int]) -> bool:
    """Whether one is on its way. After a resume, the learner has work before any is up."""
    starts_one = counters.get("starts_all") and config.inference.starts_servers
    is_coming = starts_one or any(each.role == "server" for each in status.processes)
    is_failing = any(each.failures for each in status.servers)
    return bool(is_coming or config.inference.urls) and not (is_failing or _has_server(status))


def _has_server(status: Status) -> bool:
    return any(each.state in ("ready", "updating", "asleep") for each in status.servers)


def _advise_on_speed(status: Status, config: Config, history: list[diagnostics.Metrics]) -> None:
    waits_for_rewards = _waits_for_rewards(status)
    # A wait for rewards says nothing of the servers.
    if not waits_for_rewards:
        status.split = called_for(history, status.processes, status.queue.leased, config)
    elif not any(each.gets_useful_groups for each in status.processes):
        status.bottleneck = ""
        return
    split = status.split
    has_enough = bool(split and split.unit == "processes" and split.servers <= split.servers_now)
    status.bottleneck = diagnostics.bottleneck(
        history,
        config,
        status.processes,
        waits_for_rewards=waits_for_rewards,
        has_enough_servers=has_enough,
    )


def _in_flight(status: Status) -> str:
    what = "tools" if diagnostics.waits_on_tools(status.processes) else "rollouts"
    text = f"{what}: {status.queue.leased} groups are in flight"
    workers = [each for each in status.processes if each.role == "rollout"]
    at_model = sum(each.episodes_at_model for each in workers)
    in_tools = sum(each.episodes_in_tools for each in workers)
    if at_model or in_tools:
        text += f". Of their episodes, {at_model} wait for the model and {in_tools} are in tools"
    if without_room := sum(each.episodes_without_room for each in workers):
        text += f". {without_room} of the former wait for room in a server's KV cache"
    return text


def _step_on_disk(config: Config, status: Status) -> int:
    """A branch has no metrics yet at the step where it begins, and nothing published."""
    if status.metrics:
        return int(status.metrics["step"])
    return max(Checkpoints(config.run_folder).steps(), default=0)


def _at_rest(config: Config, status: Status) -> Status:
    """Completes the status from the run folder, for SFT and for a run with no live process."""
    status.step = status.step or _step_on_disk(config, status)
    checkpoint = Checkpoints(config.run_folder).latest()
    command = checkpoint.kind if checkpoint else "train"
    if config.run_folder.finished.exists():
        status.state = "finished"
    elif is_ending(config.run_folder):
        status.state, status.waiting_on = "running", STOPPING
    elif holder(config.run_folder.lock("supervisor")):
        status.state = "running" if command == "sft" else "starting"
    else:
        status.state = "stopped"
        status.waiting_on = f"`rollstream {command}`, which starts or resumes it"
        with suppress(FileNotFoundError):
            error = config.run_folder.error.read_text(encoding="utf-8")
            status.warnings.append(f"The run ended with an error: {error}")
    return status


def _missing(status: Status, config: Config, starts_all: bool) -> str:
    """Names a role that the learner lacks, if any. `train` sets `starts_all`: it starts them."""
    roles = {each.role for each in status.processes}
    # A scorer has a note only while it waits for a judge or a reward model.
    if notes := [each.note for each in status.processes if each.role == "scorer" and each.note]:
        return notes[0]
    if "syncer" not in roles:
        return "the syncer, which is starting"
    if not _has_server(status):
        if reasons := [f"{each.url}: {each.reason}" for each in status.servers if each.reason]:
            return f"an inference server ({'; '.join(reasons)})"
        is_coming = starts_all and config.inference.starts_servers
        if is_coming or config.inference.urls or "server" in roles or status.servers:
            return "an inference server, which is starting"
        return "an inference server: start one with `rollstream serve`"
    for role in ("scorer", "rollout"):
        if role not in roles and starts_all:
            return f"a {role} worker, which is starting"
        if role not in roles:
            return f"a {role} worker: start one with `rollstream worker {role}`"
    # A rollout worker has a note only while it waits for a teacher.
    outages = [each.note for each in status.processes if each.role == "rollout"]
    return outages[0] if all(outages) else ""
