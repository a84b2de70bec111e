"""One run's keys in Redis, the connection and scripts that reach them, and checks of the server.

Keys start with `rollstream:{NAME}:`, so runs can share a server.

- `home`: whose the run is: the folder's id and place, and the names of its model, data and reward.
- `base_model`: what `pinned-model.json` holds, for machines without the run folder.
- `rows`, `epochs`: each row once, and how many of its epochs are enqueued.
- `images`, `episode_images`: each image once, by its hash. Rows and log entries only refer to them.
  The second key lists those that no row has, each with the last entry that shows it, so that they
  go when the log is trimmed.
- `backlog:SOURCE`, `sources`, `mix`: tasks not yet admitted, and how the sources take turns.
- `prompts`: the stream of admitted and requeued tasks. Its pending entries are the leases. After a
  change of reward, a task may bring its earlier group, to be scored again.
- `sampled_since`: each task that is claimed and not yet logged, with the oldest version that may
  have sampled it.
- `episodes:TASK`: a leased task's journal: the recorded turns and the ended tries of its episodes
  (`schemas/journal.py`).
- `enqueued_by_hand`: the rows that `enqueue` gave, which stay whatever becomes of `data.train`.
- `trajectories`, `requeued`, `rejected`: the log, and those of its entries whose task was requeued,
  or failed because the entry could not be trained.
- `withdrawn_rows`, `withdrawn`: rows that are no longer sampled, each with the reason, and the
  tasks that were left out for it.
- `weights`: the stream of published versions.
- `state`, `settings`, `stamps`: admission counters and flags, the sampling settings that workers
  must share, and the ids of the checkpoints that Redis has seen.
- `teacher`, `source_teachers`: each teacher's logprobs of a fixed text, as first seen since the run
  last started.
- `failed`, `finished`, `retry`: failed tasks with their reasons, what a rebuilt queue must leave
  out, and the failed tasks that it must not.
- `hold:SOURCE`, `draft:SOURCE`, `receipt:ID`: while a backlog gets a new order: who holds it, and
  that order so far. Then for an hour a note that it was applied, so that a call that is sent twice
  acts once.
- `servers`, `ready`, `ready_versions`, `processes`, `deadlines`, `alive:ROLE`, `grace`, `restarts`,
  `events`: the registry.
- `scoring`, `submitted`, `scores:WORKER`: arq's queue, the list on which idle scorers wait for a
  job, and the results for each worker.
- `commands`, `command_log`, `order:CLIENT`, `results:CLIENT:N`: in a session, or under `rollstream
  tinker`: the command log, its checkpoint, the commands that wait for an earlier one, and each
  answer.
- `sessions`, `training_runs`, `samplers`, `inflight`, `trained_on`: Tinker's sessions and clients,
  and each client's newest in-flight weights and base weights.
"""

import asyncio
import re
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.exceptions import ResponseError

from rollstream.common.text import redacted
from rollstream.schemas.errors import InputError, RollstreamError, TaskError
from rollstream.schemas.messages import FORMAT, check_format

HOW_TO_GET_REDIS = (
    "Get it with `conda install -c conda-forge redis-server`, with `brew install redis`, or with "
    "`apt install redis-server` on Debian 12, Ubuntu 24.04 and later."
)
OLDEST_VERSION = (6, 2)

MIB = 1 << 20
# Redis's buffer for a client's input holds a little more than the value that it is reading.
_BUFFER_MARGIN = 64 << 10
ALWAYS_FITS = MIB - _BUFFER_MARGIN
"""Bytes in a value that Redis takes even under the lowest limits that can be set."""
_LARGEST_STREAM_ENTRY = 1000 * MIB

LUA = Path(__file__).with_name("lua")
RETRY_PAUSE = 0.25
BUSY_SECONDS = 300
DISCONNECTED = (exceptions.ConnectionError, exceptions.TimeoutError, ConnectionError)
_TCP = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
KEEPALIVE = {getattr(socket, name): value for name, value in _TCP.items() if hasattr(socket, name)}

T = TypeVar("T")


class TooLargeError(InputError, TaskError):
    """Redis would hang up on a value. That fails the task, or the command, which brought it."""


def version_in(text: str) -> tuple[int, int] | None:
    found = re.search(r"(\d+)\.(\d+)\.\d+", text)
    return (int(found[1]), int(found[2])) if found else None


def refuse_old_version(name: str, version: str) -> None:
    if (version_in(version) or OLDEST_VERSION) < OLDEST_VERSION:
        raise InputError(
            f"{name} has version {version}, and Rollstream needs Redis 6.2 or later. "
            f"{HOW_TO_GET_REDIS}"
        )


async def info_of(redis: Any, *section: str) -> dict[str, Any]:
    """The server's reply to INFO. It is empty for the embedded queue, and if INFO is forbidden."""
    try:
        return dict(await redis.info(*section))
    except ResponseError:
        return {}


async def check_settings(redis: Any) -> list[str]:
    """Raises InputError if a run cannot work on this server. Returns what else is unwise."""
    info, concerns = await info_of(redis), []
    if info.get("cluster_enabled"):
        raise InputError("This Redis is a cluster, and Rollstream needs a single server.")
    if info.get("role") == "slave":
        raise InputError("This Redis is a replica. Give the address of its primary.")
    policy = info.get("maxmemory_policy", "") if info.get("maxmemory") else ""
    if policy.startswith(("allkeys", "volatile")):
        problem = (
            f"Redis's maxmemory-policy is {policy}, which would delete parts of the queue without "
            "notice. Set it to noeviction."
        )
        if policy.startswith("allkeys"):
            raise InputError(problem)
        concerns.append(problem)  # Only jobs and answers expire, and a job is sent again.
    if info.get("aof_enabled") == 0:
        concerns.append(
            "Redis's appendonly is off, so if Redis restarts it loses enqueued rows and finished "
            "rollouts. Set appendonly to yes."
        )
    limit = await largest_value(redis)
    if limit < 512 * MIB:
        concerns.append(
            f"Redis takes at most {limit / MIB:,.1f} MiB in a value, so a task with a larger group "
            "fails. Raise its proto-max-bulk-len and client-query-buffer-limit."
        )
    return concerns


async def largest_value(redis: Any) -> int:
    limits = {"proto-max-bulk-len": 512 * MIB, "client-query-buffer-limit": 1024 * MIB}
    with suppress(ResponseError):  # Hosted servers forbid CONFIG, and keep the defaults.
        for name in list(limits):
            limits |= await redis.config_get(name)
    value, buffer = map(int, limits.values())
    return min(value, buffer - _BUFFER_MARGIN, _LARGEST_STREAM_ENTRY)


async def refuse_too_large(redis: Any, what: str, size: int) -> None:
    if size > ALWAYS_FITS and size > (limit := await largest_value(redis)):
        raise TooLargeError(
            f"{what} has {size / MIB:,.1f} MiB, and Redis takes at most {limit / MIB:,.1f} MiB in "
            "a value. Make it smaller, or raise Redis's proto-max-bulk-len and "
            "client-query-buffer-limit."
        )


def is_outage(error: BaseException) -> bool:
    """Whether Redis is away, or busy with somebody's long script, so that it may answer later."""
    return isinstance(error, DISCONNECTED) or _is_busy(error)


def _is_busy(error: BaseException) -> bool:
    is_reply = isinstance(error, exceptions.ResponseError)
    return is_reply and bool(re.search(r"\bBUSY \w+ is busy", str(error)))


async def _patiently(call: Callable[[], Awaitable[T]], patience: float) -> T:
    """Tries again for `patience` seconds, and for longer while Redis says that it is busy."""
    since = None
    while True:
        try:
            return await call()
        except (exceptions.RedisError, ConnectionError) as error:
            since = since or time.monotonic()
            limit = max(patience, BUSY_SECONDS) if _is_busy(error) else patience
            if not is_outage(error) or time.monotonic() - since >= limit:
                raise
        await asyncio.sleep(RETRY_PAUSE)


class _PatientRedis(Redis):
    """A client that also retries a connection that breaks in its handshake, unlike redis-py's."""

    patience = 0.0

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        # Redis hangs up on a value past its limit, which would look like an outage.
        size = max((len(each) for each in args if isinstance(each, bytes)), default=0)
        await refuse_too_large(self, "What was sent", size)
        return await _patiently(partial(super().execute_command, *args, **options), self.patience)


class Store:
    def __init__(self, redis: Redis, name: str) -> None:
        # redis-py annotates each command as "a value or an awaitable", which suits no caller.
        self.redis: Any = redis
        self.prefix = f"rollstream:{{{name}}}:"
        self._scripts = {}
        prelude = ""
        for folder in (LUA, LUA / "learner"):
            prelude += (folder / "prelude.lua").read_text()
            for file in set(folder.glob("*.lua")) - {folder / "prelude.lua"}:
                self._scripts[file.stem] = redis.register_script(prelude + file.read_text())

    def key(self, name: str) -> str:
        return self.prefix + name

    async def run(self, script: str, *args: Any, transaction: Any = None) -> Any:
        return await self._scripts[script]([self.key("state")], args, transaction)

    async def at_once(self, queue_commands: Callable[[Any], Awaitable[object]]) -> list[Any]:
        """Runs the commands that the function gives to its argument as one transaction."""

        async def attempt() -> list[Any]:
            async with self.redis.pipeline() as transaction:
                await queue_commands(transaction)
                return list(await transaction.execute())

        return await _patiently(attempt, getattr(self.redis, "patience", 0))

    async def counters(self) -> dict[str, int]:
        fields = await self.redis.hgetall(self.key("state"))
        return {key.decode(): int(value) for key, value in fields.items() if key != b"owner"}

    async def changes(self, timeout: float) -> AsyncIterator[None]:
        """Yields now, and after each change that workers or the syncer act on, or each timeout."""
        seen = b"0"
        while True:
            yield
            if read := await self.redis.xread(
                {self.key("events"): seen}, block=int(timeout * 1000)
            ):
                [(_, events)] = read
                seen, _ = events[-1]

    async def rename(self, name: str) -> int:
        """Move the whole run to another name. Returns how many keys it has."""
        keys = {key async for key in self.redis.scan_iter(self.prefix + "*", count=1000)}
        target = Store(self.redis, name).prefix.encode()
        async with self.redis.pipeline() as transaction:
            for key in keys:
                transaction.rename(key, target + key.removeprefix(self.prefix.encode()))
            # A heartbeat's key may have expired since the scan.
            await transaction.execute(raise_on_error=False)
        return len(keys)

    async def wait_until_written(self) -> None:
        """Waits until Redis has written its file.

        It answers before it writes, by up to two seconds if the disk is slow.
        """
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            if not (await info_of(self.redis, "persistence")).get("aof_buffer_length"):
                return
            await asyncio.sleep(0.01)


@asynccontextmanager
async def connect(
    url: str, name: str, patience: float = 5, *, may_be_down: bool = False, only_reads: bool = False
) -> AsyncIterator[Store]:
    """Reconnects for `patience` seconds. The first connection must work, unless `may_be_down`."""
    if not may_be_down:
        await reach(url)
    # Not socket_timeout: redis-py then sends through `wait_for`, which on Python 3.11 can swallow
    # a cancellation. The kernel notices a peer that is gone.
    tcp = {"socket_keepalive": True, "socket_keepalive_options": KEEPALIVE}
    options = {} if url.startswith("unix:") else tcp
    pool = ConnectionPool.from_url(url, socket_connect_timeout=5, **options)
    try:
        redis = _PatientRedis(connection_pool=pool)
        redis.patience = patience
        store = Store(redis, name)
        stored = await store.redis.hget(store.key("state"), "format")
        if stored is None and not only_reads:
            await store.redis.hsetnx(store.key("state"), "format", FORMAT)
        check_format(int(stored or FORMAT), "This run's queue")
        yield store
    finally:
        await pool.disconnect()


async def reach(url: str) -> None:
    """Raises InputError unless a Redis that is new enough answers there."""
    try:
        async with Redis.from_url(url, socket_connect_timeout=3) as redis:
            info = await _patiently(partial(_info_once_loaded, redis), patience=0)
    except ValueError:
        # Its message would quote the part of a password that was taken for the port.
        raise InputError(
            "Redis's URL is not redis://:PASSWORD@HOST:PORT. In a password, write / as %2F, "
            "# as %23 and ? as %3F."
        ) from None
    except (exceptions.RedisError, OSError) as error:
        reason = str(error) or "it does not answer."
        raise InputError(f"Cannot reach Redis at {redacted(url)}: {reason}") from None
    refuse_old_version(f"The Redis at {redacted(url)}", str(info.get("redis_version")))


async def _info_once_loaded(redis: Redis) -> dict[str, Any]:
    while True:
        try:
            async with asyncio.timeout(10):
                await redis.ping()
                return await info_of(redis, "server")
        except exceptions.BusyLoadingError:
            await asyncio.sleep(RETRY_PAUSE)


def explain(error: exceptions.RedisError) -> RollstreamError | None:
    """Puts the errors of Redis that a person has to mend into words that say how."""
    if isinstance(error, exceptions.OutOfMemoryError) or "OOM command" in str(error):
        return RollstreamError(
            "Redis is at its memory limit. Raise its maxmemory and start the run again; "
            "learner.max_log_mib bounds what the log takes. The last checkpoint is whole."
        )
    if "MISCONF" in str(error):
        return RollstreamError(f"Redis cannot write to its disk, which may be full: {error}")
    return None
