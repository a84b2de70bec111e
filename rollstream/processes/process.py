"""What every process shares: logging, signals, its heartbeat, and how it ends."""

import asyncio
import errno
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import uvloop
from redis.exceptions import RedisError

from rollstream.common.text import for_terminal, redacted, redacted_output, remember_secrets
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import Store, connect, explain
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RestartError, RollstreamError, first_error
from rollstream.schemas.messages import Process, Role

T = TypeVar("T")

CONFIG_VARIABLE = "ROLLSTREAM_RESOLVED_CONFIG"
VERDICT_VARIABLE = "ROLLSTREAM_VERDICT_FILE"
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


class Verdict(msgspec.Struct):
    """Why a child ended, for its supervisor. torchrun hides the exit codes of its ranks."""

    message: str
    code: int
    final: bool
    """True if starting the child again would not help."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(super().format(record))


def log_to(handler: logging.Handler, format: str = LOG_FORMAT) -> None:
    handler.setFormatter(_Formatter(format))
    logging.getLogger("rollstream").addHandler(handler)
    logging.getLogger("rollstream").setLevel(logging.INFO)


def given_config() -> Config:
    """The config that this process's parent resolved."""
    config = msgspec.json.decode(os.environ[CONFIG_VARIABLE], type=Config)
    remember_secrets(config)
    return config


def run(main: Coroutine[Any, Any, int | None]) -> int:
    """Runs a process's coroutine. Returns its exit code, having printed why if it failed."""
    try:
        return uvloop.run(main) or 0
    except KeyboardInterrupt:
        return 1
    except BaseException as raised:
        error = _explained(first_error(raised))
    if isinstance(error, RollstreamError):
        code = 2 if isinstance(error, InputError) else 1
        verdict = Verdict(redacted(str(error)), code, final=not isinstance(error, RestartError))
    else:
        print(redacted_output("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        verdict = Verdict(redacted_output(repr(error)), 1, final=False)
    with suppress(OSError):
        if VERDICT_VARIABLE in os.environ:
            # The first rank to fail knows the cause; the others only see that it is gone.
            with Path(os.environ[VERDICT_VARIABLE]).open("xb") as file:
                file.write(msgspec.json.encode(verdict))
        print(f"rollstream: {for_terminal(verdict.message)}", file=sys.stderr, flush=True)
    return verdict.code


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, RedisError):
        return explain(error) or RestartError(f"Redis failed: {error}")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RollstreamError(
            f"The disk is full: {error}. The last checkpoint is whole; make room and start again."
        )
    unusable = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
    if isinstance(error, OSError) and error.errno in unusable:
        return InputError(f"Cannot use {error.filename}: {error.strerror}.")
    return error


def join(config: Config, *, may_be_down: bool = True) -> AbstractAsyncContextManager[Store]:
    """Connects to the run's Redis. With `may_be_down`, it waits if Redis is down just now."""
    return connect(config.redis.url, config.run.name, config.redis.timeout, may_be_down=may_be_down)


def on_signal(*signals: signal.Signals) -> asyncio.Event:
    event = asyncio.Event()
    for each in signals:
        asyncio.get_running_loop().add_signal_handler(each, event.set)
    return event


class Stop(asyncio.Event):
    """Set at each request to stop. A supervisor takes a second one as "do not wait"."""

    was_asked = False

    def set(self) -> None:
        self.was_asked = True
        super().set()

    def ask_once(self) -> None:
        """Never counts as a second request. It is for signals that repeat, such as SIGHUP."""
        if not self.was_asked:
            self.set()


def on_ctrl_c() -> Stop:
    """A stop that Ctrl-C and SIGTERM set. So does a closed terminal, except under `nohup`."""
    stop, loop = Stop(), asyncio.get_running_loop()
    for each in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(each, stop.set)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, stop.ask_once)
    return stop


async def race(*awaitables: Awaitable[Any]) -> Any:
    """The result or error of the first to end. The others are cancelled, and awaited.

    Against `asyncio.sleep`, it is the deadline for cleaning up after a cancellation, where
    `asyncio.timeout` fails before Python 3.11.3.
    """
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def wait_at_most(seconds: float, awaitable: Awaitable[Any]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await awaitable


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    # More than once, because on Python 3.11 `wait_for`, which libraries use, can swallow one.
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        await asyncio.wait(pending, timeout=15)
    for task in tasks:
        if not task.cancelled():
            task.exception()


@asynccontextmanager
async def background(*loops: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Runs endless loops beside the block. An error in one ends the block with that error."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop) for loop in loops]
            yield
            await cancel(*tasks)
    except BaseExceptionGroup as errors:
        raise first_error(errors) from None


class Heartbeat:
    """Keeps a process listed in the registry, which drops it after `lease` silent seconds."""

    def __init__(self, store: Store, lease: float, role: Role, pid: int | None = None) -> None:
        self.registry = Registry(store)
        self.lease = lease
        self.process = Process(role, pid or os.getpid(), socket.gethostname())

    async def beat(self) -> None:
        await self.registry.beat(self.process, self.lease)

    async def run(self) -> None:
        try:
            while True:
                await self.beat()
                await asyncio.sleep(min(1, self.lease / 4))
        finally:
            with suppress(RedisError):
                await race(self.registry.beat(self.process, 0), asyncio.sleep(1))
