"""The scorer: an arq worker that scores one group for each job.

`RewardPool` hands the group to child processes, and adds up the parts of its reward. Each child is
a `RewardProcess`, which is killed if it takes too long. `reward_runner.py` is the code inside it.

A group whose child crashes is tried once more in a new one. A child is killed with all that it
spawned, except a daemon that has its own session and has lost its parent.
"""

import asyncio
import codecs
import itertools
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Self

import msgspec

from rollstream.common import stats
from rollstream.common.limits import reward_fault
from rollstream.common.text import printable, redacted_output
from rollstream.pipeline.scoring import ScoringServer
from rollstream.processes.children import PYTHON, Child
from rollstream.processes.process import Heartbeat, background, join, on_signal, race
from rollstream.rollout.rewards.function import TAKES_GROUPS
from rollstream.schemas.config import Config
from rollstream.schemas.config.reward import RewardConfig
from rollstream.schemas.errors import InputError, RestartError, TaskError
from rollstream.schemas.messages import Process, Reply, Row, Score
from rollstream.workers.scorer.reward_runner import (
    LENGTH,
    OUTAGE,
    CurrentCall,
    Request,
    Response,
    Setup,
    Values,
    frame,
)

MAX_CHARACTERS = 2**18
PERIOD = 60.0
_NOTICE = f"\n[Rewards printed over {MAX_CHARACTERS:,} characters in a minute. The rest is cut.]\n"
_PIPE_CAPACITY = 2**20

LOAD_TIMEOUT = 120.0
_WATCH_INTERVAL = 0.1
_decode = msgspec.msgpack.Decoder(Response).decode

# Groups queued for each process, so that none idles while the next is fetched.
_GROUPS_PER_PROCESS = 4

log = logging.getLogger(__name__)


class PrintForwarder:
    """Passes on what rewards and their subprocesses print: escaped, and cut before it fills a disk.

    All of a pool's children share one allowance.
    """

    def __init__(self) -> None:
        self._room, self._refill_at = 0, 0.0
        self._lock = threading.Lock()

    def forward(self, fd: int) -> None:
        """Copies from a child's pipe to standard error, and blocks until the pipe is closed."""
        with open(fd, "rb") as pipe:
            chunks = iter(lambda: pipe.read1(_PIPE_CAPACITY), b"")
            for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
                with self._lock:
                    self.write(text)

    def write(self, text: str) -> None:
        now = time.monotonic()
        if now >= self._refill_at:
            self._room, self._refill_at = MAX_CHARACTERS, now + PERIOD
        if self._room < 0:
            return
        # A reward is debugged by printing replies, which must not reach a terminal as escape codes.
        shown = printable(redacted_output(text), keep="\n\r\t")
        with suppress(OSError):
            sys.stderr.write(shown if len(shown) <= self._room else shown[: self._room] + _NOTICE)
            sys.stderr.flush()
        self._room -= len(shown)


class ChildLost(Exception):
    """The child ended for a reason that may not be this group's."""


class RewardTimeout(TaskError):
    """A call took longer than `reward.timeout`."""


class RewardProcess(asyncio.Protocol):
    """The pool's handle on one child, which loads the given parts. Calls wait until it has."""

    def __init__(self, setup: Setup, printer: PrintForwarder) -> None:
        self.alive = True
        self.retired = False
        """It may hold abandoned work, so it takes no more and ends with its last request."""
        self.outage = ""
        """The server that its rewards wait for, in words."""
        self._setup = setup
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._buffer = bytearray()
        self._transport: asyncio.Transport | None = None
        self._loading = True
        self._loaded: asyncio.Future[Response | Exception] = self._loop.create_future()
        self._pending = {0: self._loaded}
        self._users = 0
        self._busy_since = time.monotonic()
        prints, childs_end = os.pipe()
        self._forwarding = threading.Thread(target=printer.forward, args=[prints], daemon=True)
        self._forwarding.start()
        self._spawn(childs_end)
        self._connecting = self._loop.create_task(
            self._loop.create_unix_connection(lambda: self, sock=self._socket)
        )
        self._timer = self._loop.call_later(_WATCH_INTERVAL, self._watch)

    def _spawn(self, output: int) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as shared, open(output, "wb") as out:
            shared.truncate(CurrentCall.SIZE)
            self._current_call = CurrentCall(shared.fileno())
            self._current_call.mark()
            fds = theirs.fileno(), shared.fileno(), out.fileno()
            command = [*PYTHON, "-m", "rollstream.workers.scorer.reward_runner", *map(str, fds)]
            self._child = Child(command, {}, log=None, pass_fds=fds)

    async def load(self) -> Response:
        """Wait until the parts are loaded. The answer says of which kind each is."""
        answer = await asyncio.shield(self._loaded)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def call(self, parts: list[str], row: msgspec.Raw, replies: list[Reply]) -> list[Values]:
        request = Request(next(self._ids), parts, row, replies)
        self._users += 1
        try:
            if self._loading:
                await self.load()
            answer = await self._send(request)
            if isinstance(answer, Exception):
                raise answer
            self.retired |= answer.timed_out
            if answer.is_fatal:
                raise InputError(answer.error)
            if answer.error:
                raise (RewardTimeout if answer.timed_out else TaskError)(answer.error)
            stats.add(answer.stats)
            return answer.values
        except asyncio.CancelledError:
            self.retired = True
            raise
        finally:
            self._pending.pop(request.id, None)
            self._users -= 1
            if self.retired and not self._users:
                self.kill()

    async def _send(self, request: Request) -> Response | Exception:
        if not self.alive:
            return ChildLost("the reward process ended while idle")
        assert self._transport
        self._transport.write(frame(request))
        if not self._pending:
            self._busy_since = time.monotonic()
        future = self._pending[request.id] = self._loop.create_future()
        return await future

    def kill(self, error: Exception | None = None) -> None:
        """End the process and all that it spawned. Whoever waits for it gets `error`."""
        if not self.alive:
            return
        self.alive = False
        self._timer.cancel()
        self._child.kill()
        # Its last prints may say why it ended. A process that escaped may hold the pipe open.
        self._forwarding.join(timeout=0.5)
        if self._transport:
            self._transport.abort()
        code = self._child.code or 0
        number = code - 128
        was_signalled = number in signal.valid_signals()
        how = (
            f"signal {number}, {signal.strsignal(number)}" if was_signalled else f"exit code {code}"
        )
        error = error or ChildLost(f"{self._running()} lost its process ({how})")
        for future in self._pending.values():
            if not future.done():
                future.set_result(error)

    def _running(self) -> str:
        part, parts = self._current_call.part, self._setup.parts
        names = parts if part == CurrentCall.NO_PART else [parts[part]]
        return "reward " + " or ".join(f'"{name}"' for name in names)

    def _watch(self) -> None:
        self._timer = self._loop.call_later(_WATCH_INTERVAL, self._watch)
        timeout = self._setup.config.reward.timeout
        limit = max(timeout, LOAD_TIMEOUT) if self._loading else timeout
        # A process that the child forked can hold the socket open after the child's death.
        if self._child.code is not None:
            self.kill()
        elif self._pending:
            silent = time.monotonic() - max(self._current_call.since, self._busy_since)
            if silent > limit:
                self.kill(self._timed_out(limit))

    def _timed_out(self, limit: float) -> Exception:
        if self._child.is_stopped():
            return ChildLost(f"the process of {self._running()} was stopped")
        if self._loading:
            return InputError(f"{self._running()} was still loading after {limit:g} s.")
        reason = f"{self._running()} timed out after {limit:g} s (reward.timeout)"
        # Any of the groups that share a process may be the one that blocks it.
        blameless = self.retired or len(self._pending) > 1
        return ChildLost(reason) if blameless else RewardTimeout(f"{reason}.")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        assert self._transport
        if self.alive:
            self._transport.write(frame(self._setup))
        else:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            response = _decode(self._buffer[LENGTH.size : end])
            del self._buffer[:end]
            if self._loading and response.error:
                return self.kill(InputError(response.error))
            self._loading = False
            if response.id == OUTAGE:
                self.outage = response.outage
            future = self._pending.pop(response.id, None)
            if future and not future.done():
                future.set_result(response)

    def connection_lost(self, exc: Exception | None) -> None:
        self.kill()


def warn_of_idle_parts(reward: RewardConfig, source: str) -> None:
    """Warns if no reward that lists its sources has `source`, a name the user did not choose."""
    parts = reward.parts.values()
    if any(part.sources for part in parts) and not any(source in part.sources for part in parts):
        log.warning(
            "These rows are of the source %r, so the rewards that list sources are left out.",
            source,
        )


class RewardPool:
    """Runs the configured rewards, inside `async with`.

    Sync rewards get a child to themselves for each group. Async ones share one further child.
    If it `waits`, scoring outlasts an outage of a judge or a reward model. Otherwise that raises
    InputError, as a wrong URL or key always does.
    """

    def __init__(self, config: Config, *, waits: bool = False) -> None:
        self._config, self._waits = config, waits
        self._parts = config.reward.parts
        self.batch_parts: list[str] = []
        """The parts that take a whole group. Known once the pool is entered."""
        self._id_parts: list[str] = []
        self._column_parts: list[str] = []
        self._async_parts: list[str] = []
        self._sync_parts: list[str] = []
        self._children: list[RewardProcess] = []
        self._idle: list[RewardProcess] = []
        self._shared: RewardProcess | None = None
        self._processes = asyncio.Semaphore(config.reward.processes)
        self._in_flight = asyncio.Semaphore(config.reward.concurrency)
        self._printer = PrintForwarder()
        self._closed = False

    @property
    def capacity(self) -> int:
        """How many groups are worth scoring at once. Known once the pool is entered."""
        reward = self._config.reward
        return reward.concurrency if self._async_parts else _GROUPS_PER_PROCESS * reward.processes

    @property
    def outage(self) -> str:
        """The server that scoring waits for, in words. Empty if there is none."""
        return next((each.outage for each in self._children if each.alive and each.outage), "")

    async def __aenter__(self) -> Self:
        try:
            await self._load()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        for child in self._children:
            child.kill()

    async def probe(self, sources: Collection[str] | None = None) -> None:
        """Sends a trivial request to each judge and reward model, or to those of these sources."""
        parts = self._async_parts
        if sources is not None:
            parts = [name for name in parts if any(self._applies(name, each) for each in sources)]
        if parts:
            await self._run_async(parts, msgspec.Raw(msgspec.msgpack.encode(None)), [])

    async def score(self, row: Row, replies: list[Reply]) -> list[Score]:
        """A score for each reply. Raises TaskError if a reward fails on any of them."""
        if not replies:
            stats.scalar(TAKES_GROUPS, bool(self.batch_parts))
            return []
        if self._config.only_distils(row.source):
            return [Score(0.0, {"none": 0.0}) for _ in replies]
        encoded = msgspec.Raw(msgspec.msgpack.encode(row))
        values: list[Values] = [{} for _ in replies]
        # Sync parts go first: a group that fails them then costs no call to a paid judge.
        for names, run in (self._sync_parts, self._run_sync), (self._async_parts, self._run_async):
            if parts := [name for name in names if self._applies(name, row.source)]:
                for known, new in zip(values, await run(parts, encoded, replies), strict=True):
                    known.update(new)
        return [self._total(known, row) for known in values]

    def parts_reading_columns(self, source: str) -> list[str]:
        return [name for name in self._column_parts if self._applies(name, source)]

    def _applies(self, name: str, source: str) -> bool:
        sources = self._parts[name].sources
        return not sources or source in sources

    def _total(self, values: Values, row: Row) -> Score:
        terms = [part.weight * values[name] for name, part in self._parts.items() if name in values]
        if not terms:
            raise TaskError(
                f"no reward applies to this row of source {row.source!r}: each part of reward.fn "
                "lists other sources or returned None."
            )
        total = sum(terms)
        if fault := reward_fault(total):
            raise TaskError(f"{fault} It is the weighted sum of {values!s:.300}.")
        return Score(total, values, any(name in values for name in self._id_parts))

    async def _load(self) -> None:
        for last_try in (False, True):
            child = self._start(list(self._parts))
            try:
                loaded = await child.load()
                break
            except ChildLost as error:
                if last_try:
                    raise InputError(f"reward.fn: while loading, {error}.") from None
        self._async_parts, self.batch_parts = loaded.async_parts, loaded.batch_parts
        self._id_parts, self._column_parts = loaded.id_parts, loaded.column_parts
        self._sync_parts = [name for name in self._parts if name not in self._async_parts]
        if self._sync_parts:
            self._idle.append(child)
        else:
            self._shared = child

    def _start(self, parts: list[str]) -> RewardProcess:
        if self._closed:
            raise RestartError("The reward pool closed while a group was being scored.")
        child = RewardProcess(Setup(self._config, parts, self._waits), self._printer)
        self._children = [other for other in self._children if other.alive] + [child]
        return child

    async def _run_sync(
        self, parts: list[str], row: msgspec.Raw, replies: list[Reply]
    ) -> list[Values]:
        async with self._processes:
            self._idle = [child for child in self._idle if child.alive]
            child = self._idle.pop() if self._idle else self._start(self._sync_parts)
            try:
                return await child.call(parts, row, replies)
            except ChildLost:
                child = self._start(self._sync_parts)
                return await _last_try(child, parts, row, replies)
            finally:
                self._idle.append(child)

    async def _run_async(
        self, parts: list[str], row: msgspec.Raw, replies: list[Reply]
    ) -> list[Values]:
        async with self._in_flight:
            if not self._shared or not self._shared.alive or self._shared.retired:
                self._shared = self._start(self._async_parts)
            try:
                return await self._shared.call(parts, row, replies)
            except ChildLost:
                # Alone this time, so that only the group that brought the process down fails.
                async with self._processes:
                    child = self._start(self._async_parts)
                    try:
                        return await _last_try(child, parts, row, replies)
                    finally:
                        child.kill()


async def _last_try(
    child: RewardProcess, parts: list[str], row: msgspec.Raw, replies: list[Reply]
) -> list[Values]:
    try:
        return await child.call(parts, row, replies)
    except ChildLost as error:
        raise TaskError(f"{error}, on a second try too.") from None


async def _tell_of_outages(pool: RewardPool, process: Process) -> None:
    """Keeps the heartbeat's note, which `status` shows."""
    while True:
        process.note = pool.outage
        await asyncio.sleep(_WATCH_INTERVAL)


async def main(config: Config) -> None:
    drain, stop = on_signal(signal.SIGTERM), on_signal(signal.SIGINT)
    lease = config.run.lease
    async with join(config) as store, RewardPool(config, waits=True) as pool:
        server = ScoringServer(store, pool.score, pool.capacity, lease)
        heartbeat = Heartbeat(store, lease, "scorer")
        telling = _tell_of_outages(pool, heartbeat.process)
        async with background(server.serve(), server.watch_jobs(), heartbeat.run(), telling):
            log.info("Scorer ready.")
            await race(drain.wait(), stop.wait())
            await race(server.worker.drain(config.run.drain_timeout), stop.wait())
        await server.worker.abandon()
