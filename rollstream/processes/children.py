"""Child processes, which cannot outlive their parent, and the supervisor that restarts them.

Every role, server, reward process and metric sink is a `Child`.
"""

import asyncio
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Self

import msgspec
import psutil

from rollstream.processes import tether
from rollstream.processes.masked_log import MaskedLog
from rollstream.processes.process import (
    CONFIG_VARIABLE,
    VERDICT_VARIABLE,
    Verdict,
    cancel,
    race,
    wait_at_most,
)
from rollstream.schemas.config import Config, RunConfig
from rollstream.schemas.errors import InputError, RestartError, RollstreamError
from rollstream.schemas.run_folder import RunFolder

PYTHON = (sys.executable, "-P")
STDERR = 2
_ERROR_WITH_MESSAGE = re.compile(r"Error: +\S")

log = logging.getLogger(__name__)


def tethered(command: Sequence[str], grace: float = 0) -> list[str]:
    return [*PYTHON, tether.__file__, str(grace), *command]


def role_command(role: str, *args: str) -> list[str]:
    return [*PYTHON, "-m", "rollstream.workers", role, *args]


def role_environment(config: Config) -> dict[str, str]:
    """Passes the config in a variable, so that its passwords reach neither a disk nor `ps`."""
    return {CONFIG_VARIABLE: msgspec.json.encode(config).decode()}


def free_port(host: str = "127.0.0.1") -> int:
    """A port that stays free while a server starts, which must bind it with SO_REUSEADDR.

    Hanging up first leaves the port in TIME_WAIT, so for a minute the kernel gives it to no one
    who asks for any port.
    """
    with socket.create_server((host, 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()
    return int(address[1])


def cause_in(output: str) -> str:
    """The last line of a log that names an error's cause. Earlier errors may be harmless."""
    lines = output.strip().splitlines() or [""]
    errors = (line for line in reversed(lines) if _ERROR_WITH_MESSAGE.search(line))
    return next((line for line in errors if "root cause" not in line), lines[-1]).strip()


class Child:
    """Starts at once. `kill`, or leaving `async with`, ends it and everything that it started."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path | None,
        *,
        grace: float = 0,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Without `log`, it prints to our standard error.

        Its standard input closes when we end it or die. It then has `grace` seconds to live.
        """
        self.log, self.grace = log, grace
        self.pid = 0
        """The command's process id. It is set on entering `async with`."""
        # Not in the run folder, whose disk may be full. It exists only once the child has failed.
        unique = Path(tempfile.gettempdir(), f"rollstream-{uuid.uuid4().hex}")
        self._verdict = Path(environment.get(VERDICT_VARIABLE, unique))
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **environment}
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        # One that outlives us would be left with a broken pipe, so it masks its own output.
        self._output = MaskedLog(log) if log and not grace else None
        file = self._output.pipe if self._output else log.open("ab") if log else nullcontext()
        self._lifeline, theirs = socket.socketpair()
        with theirs, file as output:
            self._tether = subprocess.Popen(
                tethered(command, grace),
                stdin=theirs.fileno(),
                stdout=output or STDERR,
                stderr=output,
                env=environment | {VERDICT_VARIABLE: str(self._verdict)},
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self._ended: Future[int] = Future()
        # So that a cancelled `wait` does not cancel it for the others.
        self._ended.set_running_or_notify_cancel()
        threading.Thread(target=self._note_end, daemon=True).start()

    def _note_end(self) -> None:
        self._ended.set_result(self._tether.wait())

    async def __aenter__(self) -> Self:
        try:
            while self.code is None and not self.pid:
                await asyncio.sleep(0.01)
                with suppress(psutil.Error, OSError, IndexError):
                    group = os.getpgid(psutil.Process(self._tether.pid).children()[0].pid)
                    self.pid = group if group != self._tether.pid else 0
        except BaseException:
            await self.__aexit__()
            raise
        self.pid = self.pid or self._tether.pid
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(asyncio.to_thread(self.kill))

    def kill(self) -> None:
        self._lifeline.shutdown(socket.SHUT_WR)
        self._tether.send_signal(signal.SIGCONT)
        # Our end reads as closed once every process that inherited the other end is gone.
        self._lifeline.settimeout(self.grace + 10)
        with suppress(OSError):
            self._lifeline.recv(1)
        self._tether.kill()
        self._tether.wait()
        self._lifeline.close()
        if self._output:
            self._output.wait()
        self._verdict.unlink(missing_ok=True)

    @property
    def code(self) -> int | None:
        """The exit code as a shell gives it: 128 + N after signal N. None while it runs."""
        return self._tether.poll()

    def tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.code is None:
                return psutil.Process(self._tether.pid).children(recursive=True)
        return []

    def is_stopped(self) -> bool:
        """Whether any of its processes is suspended, as by SIGSTOP.

        What runs under a further Child, as the learner's evaluator does, is not counted.
        """
        ours = str(self._verdict)
        with suppress(psutil.Error):
            stopped = (each for each in self.tree() if each.status() == psutil.STATUS_STOPPED)
            return any(each.environ().get(VERDICT_VARIABLE, ours) == ours for each in stopped)
        return False

    async def wait(self) -> int:
        return await asyncio.wrap_future(self._ended)

    async def end(self, how: signal.Signals, timeout: float) -> None:
        """Ask it to end, and wait a while."""
        self._tether.send_signal(how)
        await wait_at_most(timeout, self.wait())

    @property
    def was_killed(self) -> bool:
        return self.code in (128 + signal.SIGKILL, -signal.SIGKILL, 128 + signal.SIGTERM)

    def error(self, name: str) -> RollstreamError:
        """Why it ended. A RestartError if a new one might do better."""
        with suppress(OSError, msgspec.DecodeError):
            verdict = msgspec.json.decode(self._verdict.read_bytes(), type=Verdict)
            if not verdict.final:
                return RestartError(f"{name} failed: {verdict.message} (see {self.log})")
            return (InputError if verdict.code == 2 else RollstreamError)(verdict.message)
        if self.was_killed:
            return RestartError(f"{name} was killed.")
        cause = cause_in(self.last_output())
        return RestartError(f"{name} exited with code {self.code}: {cause:.500} (see {self.log})")

    def last_output(self) -> str:
        """The end of what it wrote. Call it once the child has ended."""
        assert self._output
        return self._output.tail()


async def run_role(config: Config, role: str, *args: str, **variables: str) -> None:
    """Runs a role whose work has an end, and raises what made it fail."""
    environment, log = role_environment(config) | variables, config.run_folder.log(role)
    async with Child(role_command(role, *args), environment, log) as child:
        if await child.wait():
            raise child.error(f"The {role}")


class Service:
    """A command to keep running. Servers, Redis and the learner add what only they need."""

    def __init__(
        self,
        role: str,
        command: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        *,
        instance: int | str | None = None,
    ) -> None:
        """Services with the same `role` stand in for each other. `instance` tells them apart."""
        self.role = role
        self.name = role if instance is None else f"{role}-{instance}"
        self.command = command
        self.environment = environment or {}
        self.stop_timeout = 5.0

    async def prepare(self) -> Sequence[str]:
        """Runs before each start, and gives the command."""
        return self.command

    async def watch(self, child: Child) -> None:
        """Runs beside the child, and raises RestartError to have it replaced."""
        await asyncio.Future()

    async def stop(self, child: Child) -> None:
        """Asks the child to shut down cleanly. Whatever is left afterwards is killed."""
        await child.end(signal.SIGINT, self.stop_timeout)

    def error(self, child: Child) -> RollstreamError | None:
        """Why the child ended, or None if its work is done."""
        return child.error(self.name)


class Supervisor:
    """Keeps services running: restarts them with back-off, and replaces stalled ones."""

    def __init__(self, settings: RunConfig, run: RunFolder, log_suffix: str = "") -> None:
        self.settings = settings
        self.run = run
        self.log_suffix = log_suffix
        self.progress: object = None
        """Set by the owner. Any change in it shows that restarts are helping."""
        self.restarted: list[str] = []
        """The services that were restarted, for the owner to take and report."""
        self._children: dict[Service, Child] = {}
        self._keepers: dict[Service, asyncio.Task[None]] = {}
        self._stopping: set[Service] = set()
        self._outcome: asyncio.Future[None] = asyncio.Future()

    def log_file(self, service: Service) -> Path:
        return self.run.log(service.name + self.log_suffix)

    def start(self, *services: Service) -> None:
        for service in services:
            keeper = self._keepers[service] = asyncio.create_task(self._keep(service))
            keeper.add_done_callback(self._keeper_ended)

    async def wait(self) -> None:
        """Waits until a service's work is done. Raises if one has failed for good."""
        await asyncio.shield(self._outcome)

    async def stop(self, *services: Service) -> None:
        self._stopping.update(services)
        running = [(each, self._children[each]) for each in services if each in self._children]
        try:
            await asyncio.gather(*(service.stop(child) for service, child in running))
        finally:
            await self.kill(*services)

    async def kill(self, *services: Service) -> None:
        await cancel(*(self._keepers.pop(each) for each in services if each in self._keepers))

    async def __aenter__(self) -> "Supervisor":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill(*self._keepers)
        await cancel(self._outcome)

    def _keeper_ended(self, keeper: asyncio.Task[None]) -> None:
        if keeper.cancelled() or self._outcome.done():
            return
        service = next((each for each, task in self._keepers.items() if task is keeper), None)
        if service is None or service in self._stopping:
            return
        error = keeper.exception()
        running_roles = {each.role for each, task in self._keepers.items() if not task.done()}
        if error is None:
            self._outcome.set_result(None)
        elif isinstance(error, RestartError) and service.role in running_roles:
            log.warning("%s Going on without it.", error)
        else:
            self._outcome.set_exception(error)

    async def _keep(self, service: Service) -> None:
        failures, progress = 0, self.progress
        while True:
            try:
                return await self._run_once(service)
            except RestartError as error:
                if service in self._stopping:
                    return
                if self.progress != progress:
                    failures, progress = 0, self.progress
                failures += 1
                if failures > self.settings.max_restarts:
                    message = f"Giving up on {service.name} after {failures} failures. {error}"
                    raise RestartError(message) from None
                log.warning("%s Starting it again.", error)
                self.restarted.append(service.name)
            await asyncio.sleep(min(0.1 * 2**failures, 10))

    async def _run_once(self, service: Service) -> None:
        command = await service.prepare()
        async with Child(command, service.environment, self.log_file(service)) as child:
            self._children[service] = child
            try:
                await race(child.wait(), service.watch(child), self._notice_stall(service, child))
            finally:
                del self._children[service]
            if error := service.error(child):
                raise error

    async def _notice_stall(self, service: Service, child: Child) -> None:
        timeout = self.settings.stall_timeout
        while True:
            # Seldom, since each look reads the machine's whole table of processes.
            await asyncio.sleep(min(10, timeout / 4))
            deadline = time.monotonic() + timeout
            while child.is_stopped():
                if time.monotonic() >= deadline:
                    raise RestartError(
                        f"{service.name} has been stopped for longer than run.stall_timeout."
                    )
                await asyncio.sleep(min(2, timeout / 4))
