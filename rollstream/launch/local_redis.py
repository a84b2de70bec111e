"""Finds a run's Redis, or starts one in its folder."""

import asyncio
import os
import re
import secrets
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from redis.exceptions import RedisError

from rollstream.pipeline import append_only
from rollstream.pipeline.store import (
    HOW_TO_GET_REDIS,
    Store,
    check_settings,
    connect,
    reach,
    refuse_old_version,
    version_in,
)
from rollstream.pipeline.tasks import QueueCounts, count_tasks
from rollstream.processes.children import PYTHON, Child, Service, Supervisor, free_port
from rollstream.processes.process import Heartbeat, race
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.state.folder import holder, note_id_scheme, try_lock
from rollstream.state.migrations import id_scheme_in_folder

LOOPBACK = "127.0.0.1"
# With no preamble the files are plain commands, which other versions and the embedded queue read.
_SETTINGS = """\
bind {host}
port {port}
requirepass {password}
appendonly yes
aof-use-rdb-preamble no
save ""
lua-time-limit 600000
"""
_WITH_PRIVATE_FILES = ("/bin/sh", "-c", 'umask 077 && exec "$@"', "sh")
_CANNOT_READ_FILES = re.compile(
    r"Can't handle RDB format version \d+|Wrong signature trying to load DB|"
    r"(Unknown command '\w+'|Bad file format) reading the append only file"
)


def redis_program() -> str | None:
    """None if the embedded queue has to take its place."""
    return shutil.which("redis-server") or shutil.which("valkey-server")


def has_real_redis(config: Config) -> bool:
    return bool(config.redis.url or redis_program())


async def check_queue(config: Config, *, on_gpus: bool) -> list[str]:
    """Raises InputError unless the run's queue will serve it. Returns what is unwise about it."""
    if config.redis.url:
        async with connect(config.redis.url, config.run.name) as store:
            return await check_settings(store.redis)
    if on_gpus and not has_real_redis(config):
        raise InputError(
            "A run on GPUs needs Redis, since the embedded queue is too slow for them, and no "
            f"redis-server is on PATH. {HOW_TO_GET_REDIS} Or set redis.url."
        )
    _refuse_unfit_program(redis_program(), config.run_folder.redis)
    return []


def _refuse_unfit_program(program: str | None, folder: Path) -> None:
    """It must be new enough, and able to read the files that the run has."""
    if not program:
        if append_only.needs_redis(folder):
            writer = append_only.snapshot_writer(folder)
            raise InputError(
                f"{writer} wrote the queue in {folder} in a form that only Redis reads, and no "
                f"redis-server is on PATH. {HOW_TO_GET_REDIS}"
            )
        return
    version = _version_of(program)
    refuse_old_version(program, version)
    # Redis 6.2 would overlook them, and start empty.
    if (version_in(version) or (7, 0)) < (7, 0) and (folder / append_only.MANIFEST).exists():
        raise InputError(
            f"Redis 7 or later wrote the queue in {folder}, and {program} has version {version}, "
            f"which cannot read it. {HOW_TO_GET_REDIS}"
        )


def _version_of(program: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):  # Starting it will then say what is wrong.
        said = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=10)
        if found := re.search(r"\bv=(\S+)", said.stdout):
            return found[1]
    return "unknown"


def live_url(config: Config) -> str | None:
    """`redis.url`, or else the address of the Redis that a running `train` has started."""
    if config.redis.url:
        return config.redis.url
    run = config.run_folder
    if holder(run.lock("redis")) and run.redis_url.exists():
        return run.redis_url.read_text() or None
    return None


async def refuse_unseen_redis(config: Config) -> None:
    """Raises InputError if the run's Redis is live elsewhere, and its lock does not show here."""
    run = config.run_folder
    try:
        url = run.redis_url.read_text()
        # Only a Slurm job's Redis can be reached from another machine.
        if urlsplit(url).hostname in (None, LOOPBACK):
            return
        await reach(url)
    except (OSError, InputError):
        return
    if not holder(run.lock("redis")):
        raise InputError(
            f"The run is live on {urlsplit(url).hostname}, but locks on {run.root} do not reach "
            "this machine. Give the command there, or mount the file system with `flock`."
        )


class LocalRedis(Service):
    def __init__(self, config: Config, host: str = LOOPBACK) -> None:
        super().__init__("redis")
        self.folder, self.settings = config.run_folder.redis, config.run_folder.redis_settings
        self.host, self.port, self.program = host, free_port(host), redis_program()
        self.password = secrets.token_hex(16)
        self.url = f"redis://:{self.password}@{host}:{self.port}"
        self.pid = 0
        self.is_up = asyncio.Event()

    async def prepare(self) -> Sequence[str]:
        text = _SETTINGS.format(host=self.host, port=self.port, password=self.password)
        _write_private(self.settings, text)
        program = (
            [self.program]
            if self.program
            else [*PYTHON, "-m", "rollstream.pipeline.embedded_redis"]
        )
        return [*_WITH_PRIVATE_FILES, *program, str(self.settings), "--dir", str(self.folder)]

    async def watch(self, child: Child) -> None:
        self.pid = child.pid
        while not self.is_up.is_set():
            try:
                await reach(self.url)
                self.is_up.set()
            except InputError:
                await asyncio.sleep(0.02)
        await super().watch(child)

    async def beat(self, store: Store, lease: float) -> None:
        while True:
            await Heartbeat(store, lease, "redis", self.pid).beat()
            await asyncio.sleep(min(1, lease / 4))

    async def stop(self, child: Child) -> None:
        await child.end(signal.SIGTERM, 30)

    def error(self, child: Child) -> RollstreamError:
        error = child.error(self.name)
        if self.is_up.is_set() or child.was_killed:
            return error
        if self.program and (refusal := _CANNOT_READ_FILES.search(child.last_output())):
            return InputError(self._why_unreadable(self.program, refusal[0]))
        return RollstreamError(str(error))

    def _why_unreadable(self, program: str, refusal: str) -> str:
        cannot = f"{program} has version {_version_of(program)}, and cannot read the queue in"
        if writer := append_only.snapshot_writer(self.folder):
            cause = f"{writer} wrote it, so put that or a later version on PATH."
        else:
            cause = "Unless it is damaged, a newer Redis or Valkey wrote it, so put that on PATH."
        return (
            f"{cannot} {self.folder}: {refusal}. {cause} Or move that folder away, which loses the "
            "rows from `enqueue` and the rollouts since the last checkpoint."
        )


@asynccontextmanager
async def own_redis(
    config: Config, supervisor: Supervisor, *, shared: bool, host: str = LOOPBACK
) -> AsyncIterator[LocalRedis | None]:
    """Starts Redis on the run's files, or gives None if another command has them."""
    run = config.run_folder
    await refuse_unseen_redis(config)
    with try_lock(run.lock("redis")) as locked:
        if not locked:
            yield None
            return
        _make_private(run.redis)
        # Once Redis has files, a folder without this note would count as an older release's.
        if not run.id_scheme.exists():
            note_id_scheme(run, id_scheme_in_folder(run))
        run.redis_url.unlink(missing_ok=True)
        redis = LocalRedis(config, host)
        _refuse_unfit_program(redis.program, run.redis)
        run.queue_counts.unlink(missing_ok=True)
        supervisor.start(redis)
        try:
            await race(redis.is_up.wait(), supervisor.wait())
            if shared:
                _write_private(run.redis_url, redis.url)
            yield redis
        finally:
            run.redis_url.unlink(missing_ok=True)
            try:
                if redis.is_up.is_set():
                    await race(_save_counts(config, redis.url), asyncio.sleep(5))
            finally:
                await supervisor.stop(redis)
                (redis.folder / "redis.conf").unlink(missing_ok=True)


async def _save_counts(config: Config, url: str) -> None:
    """So that `status` need not start Redis. If this fails, it does."""
    with suppress(InputError, RedisError, OSError):
        async with connect(url, config.run.name, patience=0) as store:
            counts = await count_tasks(store, await store.counters())
        _write_private(config.run_folder.queue_counts, msgspec.json.encode(counts).decode())


async def counts_at_rest(config: Config, *, may_start_redis: bool) -> QueueCounts:
    """The tasks in the run's own Redis, while that does not run. None of them is in flight."""
    run = config.run_folder
    if may_start_redis and not run.queue_counts.exists() and append_only.files_in(run.redis):
        async with (
            Supervisor(config.run, run) as supervisor,
            own_redis(config, supervisor, shared=False),
        ):
            pass
    try:
        counts = msgspec.json.decode(run.queue_counts.read_bytes(), type=QueueCounts)
    except FileNotFoundError:
        return QueueCounts()
    counts.waiting, counts.leased, counts.scoring = counts.waiting + counts.leased, 0, 0
    return counts


@asynccontextmanager
async def any_redis(config: Config) -> AsyncIterator[str]:
    """The URL of the run's Redis. If none is running, one runs for as long as the block."""
    async with Supervisor(config.run, config.run_folder) as supervisor:
        while not (url := live_url(config)):
            async with own_redis(config, supervisor, shared=False) as redis:
                if redis:
                    yield redis.url
                    return
            await asyncio.sleep(0.1)
        yield url


async def make_durable(config: Config, store: Store) -> None:
    """Returns when what Redis has accepted is in its files, and a run's own are on the disk."""
    await store.wait_until_written()
    if not config.redis.url:
        await asyncio.to_thread(append_only.sync, config.run_folder.redis)


def _make_private(folder: Path) -> None:
    """Earlier releases let everyone read the files."""
    folder.mkdir(mode=0o700, exist_ok=True)
    for path in (folder, *folder.rglob("*")):
        with suppress(PermissionError):  # Some network file systems have no modes.
            path.chmod(0o700 if path.is_dir() else 0o600)


def _write_private(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    with open(partial, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
