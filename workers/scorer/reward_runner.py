"""The child process in which reward code runs, and the messages between it and the pool.

Each message is msgpack, sent after its length.
"""

import asyncio
import inspect
import mmap
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from rollstream.common import stats
from rollstream.common.imports import allow_imports_from
from rollstream.common.limits import logged_fault
from rollstream.common.stats import Stats
from rollstream.common.text import as_unicode, remember_secrets
from rollstream.rollout.rewards.function import RewardFunction, Values
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Reply, Row
from rollstream.state.named_files import watch_named_files

LENGTH = struct.Struct("<Q")
OUTAGE = -1
"""The id of a response that answers no request, and tells that `outage` has changed."""


class Setup(Struct):
    """The first message to a child."""

    config: Config
    parts: list[str]
    waits: bool
    """As an `OutageGuard`'s."""


class Request(Struct):
    id: int
    parts: list[str]
    row: Raw
    """Decoded anew for each call, so that a reward which edits its row affects no other call."""
    replies: list[Reply]
    """With none, the parts only probe their servers."""


class Response(Struct, omit_defaults=True):
    """Answers the request with this id. Id 0 answers `Setup`."""

    id: int
    values: list[Values] = []
    async_parts: list[str] = []
    batch_parts: list[str] = []
    id_parts: list[str] = []
    column_parts: list[str] = []
    error: str = ""
    is_fatal: bool = False
    """Whether the error is the set-up's, and not this group's."""
    outage: str = ""
    timed_out: bool = False
    stats: Stats = {}


_decode_request = msgspec.msgpack.Decoder(Request).decode
_decode_row = msgspec.msgpack.Decoder(Row).decode


def frame(message: Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data


class CurrentCall:
    """Which part a child runs, and since when, in memory that it shares with the pool.

    With it the pool times each call and names the one that crashed, for no message per call.
    """

    SIZE = 16
    NO_PART = -1

    def __init__(self, fd: int) -> None:
        self._cells = memoryview(mmap.mmap(fd, self.SIZE)).cast("q")

    def mark(self, part: int = NO_PART) -> None:
        self._cells[0] = time.monotonic_ns()
        self._cells[1] = part

    @property
    def since(self) -> float:
        return self._cells[0] / 1e9

    @property
    def part(self) -> int:
        return self._cells[1]


def _framed(response: Response) -> bytes:
    """The response, or an error in its place if it holds what cannot be recorded."""
    totals = {name: total for name, (total, _) in response.stats.items()}
    faults = (logged_fault("reward part", values) for values in response.values)
    if fault := logged_fault("stat", totals) or next(filter(None, faults), ""):
        response = replace(response, values=[], stats={}, error=response.error or fault)
    response.error = as_unicode(response.error)
    return frame(response)


def _wait_to_be_killed() -> NoReturn:
    """Waits once the pool is gone. What a reward started can be killed only while this lives."""
    while True:
        signal.pause()


class RewardRunner:
    def __init__(self, connection: socket.socket, current_call: CurrentCall) -> None:
        self.connection, self.current_call = connection, current_call
        self.incoming = connection.makefile("rb")
        self.functions: dict[str, RewardFunction] = {}
        self.pid = os.getpid()
        setup = msgspec.msgpack.decode(self.receive(), type=Setup)
        self.config, self.parts, self.waits = setup.config, setup.parts, setup.waits
        remember_secrets(self.config)
        watch_named_files(self.config)

    def receive(self) -> bytes:
        header = self.incoming.read(LENGTH.size)
        if not header:
            _wait_to_be_killed()
        return self.incoming.read(LENGTH.unpack(header)[0])

    def end_if_forked(self) -> None:
        """Ends a child that a reward forked, which would otherwise answer the pool's requests."""
        if os.getpid() != self.pid:
            os._exit(0)

    def send(self, response: Response) -> None:
        self.current_call.mark()
        # If the pool is gone, the next read finds that out.
        with suppress(ConnectionError):
            self.connection.sendall(_framed(response))

    def run(self) -> None:
        for folder in self.config.run.import_path:
            allow_imports_from(folder)
        try:
            for index, name in enumerate(self.parts):
                self.current_call.mark(index)
                self.functions[name] = RewardFunction(name, self.config)
                self.end_if_forked()
        except InputError as error:
            self.end_if_forked()
            return self.send(Response(0, error=str(error)))
        self.guards = {name: each.guard for name, each in self.functions.items() if each.guard}
        for guard in self.guards.values():
            guard.waits = self.waits
        functions = self.functions.values()
        loaded = Response(
            0,
            async_parts=[each.name for each in functions if each.is_async],
            batch_parts=[each.name for each in functions if each.may_compare],
            id_parts=[each.name for each in functions if each.reads_ids],
            column_parts=[each.name for each in functions if each.reads_columns],
        )
        self.send(loaded)
        if loaded.async_parts == self.parts:
            asyncio.run(self.serve_together())
        else:
            self.serve_in_turn()

    def calls(self, request: Request) -> Iterator[tuple[RewardFunction, slice]]:
        """Each call that a request needs: its function, and which of the replies it scores."""
        for name in request.parts:
            function = self.functions[name]
            if function.is_batch:
                yield function, slice(None)
            else:
                yield from ((function, slice(i, i + 1)) for i in range(len(request.replies)))

    def call(self, function: RewardFunction, request: Request, which: slice) -> Any:
        self.current_call.mark(self.parts.index(function.name))
        return function.call(_decode_row(request.row), request.replies[which])

    def serve_in_turn(self) -> None:
        """Answers one request at a time, outside any event loop, so that rewards can use their own.

        It runs on the main thread, where their signal handlers work.
        """
        runner = asyncio.Runner()
        while True:
            request = _decode_request(self.receive())
            response = Response(request.id, [{} for _ in request.replies])
            for function, which in self.calls(request):
                try:
                    result = self.call(function, request, which)
                    # A plain decorator hides that the function under it is async.
                    if inspect.iscoroutine(result):
                        result = runner.run(result)
                    function.record(result, response.values[which])
                except BaseException as error:
                    response = Response(request.id, error=function.explain(error))
                    break
                finally:
                    self.end_if_forked()
            response.stats = stats.drain()
            self.send(response)

    async def serve_together(self) -> None:
        """Answers many requests at once, which it can when all of its rewards are async."""
        reader, writer = await asyncio.open_unix_connection(sock=self.connection)

        async def answer(request: Request) -> None:
            with stats.collecting() as noted:
                work = self.score_together if request.replies else self.probe
                response = await work(request)
            response.stats = noted
            writer.write(_framed(response))

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.beat(writer))
            while True:
                try:
                    (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                    tasks.create_task(answer(_decode_request(await reader.readexactly(size))))
                except (asyncio.IncompleteReadError, ConnectionError):
                    _wait_to_be_killed()

    async def beat(self, writer: asyncio.StreamWriter) -> None:
        """Shows the pool that the event loop runs, and tells it of outages.

        The pool kills this process if it blocks.
        """
        told = ""
        while True:
            self.current_call.mark()
            outage = "; ".join(each.outage for each in self.guards.values() if each.outage)
            if outage != told:
                writer.write(frame(Response(OUTAGE, outage=outage)))
                told = outage
            await asyncio.sleep(min(self.config.reward.timeout / 20, 1))

    async def probe(self, request: Request) -> Response:
        try:
            for name in filter(self.guards.__contains__, request.parts):
                await self.guards[name].confirm()
        except InputError as error:
            return Response(request.id, error=str(error), is_fatal=True)
        return Response(request.id)

    async def score_together(self, request: Request) -> Response:
        timeout = self.config.reward.timeout
        response = Response(request.id, [{} for _ in request.replies])
        results: asyncio.Queue[Response] = asyncio.Queue()

        async def run(function: RewardFunction, which: slice) -> None:
            # A timer and not a cancellation, which the reward could swallow.
            reason = f'reward "{function.name}" timed out after {timeout:g} s (reward.timeout).'
            late = Response(request.id, error=reason, timed_out=True)
            timer = asyncio.get_running_loop().call_later(timeout, results.put_nowait, late)
            if function.guard:
                timer.cancel()
            try:
                function.record(await self.call(function, request, which), response.values[which])
                results.put_nowait(response)
            except BaseException as error:
                is_fatal = bool(function.guard) and isinstance(error, InputError)
                fault = str(error) if is_fatal else function.explain(error)
                results.put_nowait(Response(request.id, error=fault, is_fatal=is_fatal))
            finally:
                self.end_if_forked()
                timer.cancel()

        tasks = [asyncio.create_task(run(*call)) for call in self.calls(request)]
        # All calls are awaited even after one fails, so that none is left running untimed.
        ended = [await results.get() for _ in tasks]
        for task in tasks:
            task.cancel()
        # The gravest end is reported.
        return max(ended, key=lambda x: (x.is_fatal, x.timed_out, bool(x.error)), default=response)


if __name__ == "__main__":
    socket_fd, shared_fd, prints_fd = map(int, sys.argv[1:])
    del sys.argv[1:]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    for stream in (sys.stdout, sys.stderr):
        os.dup2(prints_fd, stream.fileno())
    for fd in (socket_fd, shared_fd, prints_fd):
        os.set_inheritable(fd, False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    RewardRunner(socket.socket(fileno=socket_fd), CurrentCall(shared_fd)).run()
