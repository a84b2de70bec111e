"""The sandbox as seen from outside: its settings, its memory, and the requests to its driver."""

import atexit
import importlib
import marshal
import os
import re
import select
import signal
import site
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Annotated, Any, NamedTuple

import psutil
from msgspec import Meta

from rollstream.sandbox import bubblewrap, checker, driver, remote
from rollstream.schemas.config.section import Count, Positive, Section
from rollstream.schemas.errors import TaskError

_BYTES_PER_FILE = 1024

_DRIVER = Path(driver.__file__).read_text()
# Seconds that the driver gets for its own work, on a machine that may be very busy.
_PATIENCE = 20.0
# Seconds past a program's time limit, after which the whole sandbox is ended from outside.
_GRACE = 0.5
_MEMORY_INTERVAL = 0.01
_PYTEST_MODULES = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "PYTHONHASHSEED": "0",
    "PYTHONINTMAXSTRDIGITS": "0",
    "PYTHONUTF8": "1",
    "LC_ALL": "C.UTF-8",
    # Each thread of these would reserve address space, which is what the limit counts.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
}


class Descendants:
    """Watches the memory of the processes that `driver` starts from now on, and of their files.

    `scratch` is their folder in memory. The kernel limits only each process, unless it is given a
    control group, which few users may make.
    """

    def __init__(self, driver: int, scratch: str | None) -> None:
        self._driver, self._scratch = driver, scratch
        self._members: dict[int, psutil.Process] = {}
        # Remembered, so that a look costs little on a machine with thousands of processes.
        self._strangers = set(psutil.pids()) - {driver}

    def hold_more_than(self, limit: int) -> bool:
        self._update()
        room = limit - self._in_files()
        members = self._members.values()
        if sum(_held(each, is_exact=False) for each in members) <= room:
            return False
        return sum(_held(each, is_exact=True) for each in members) > room

    def kill(self) -> None:
        self._update()
        for member in self._members.values():
            with suppress(psutil.Error):
                member.kill()

    def _update(self) -> None:
        alive = set(psutil.pids())
        self._strangers &= alive
        self._members = {pid: each for pid, each in self._members.items() if pid in alive}
        # A process whose parent is not yet known to be either waits for the next look.
        for pid in sorted(alive - self._strangers - self._members.keys() - {self._driver}):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                parent = process.ppid()
                if parent == self._driver or parent in self._members:
                    self._members[pid] = process
                elif parent in self._strangers:
                    self._strangers.add(pid)

    def _in_files(self) -> int:
        if self._scratch is None:
            return 0
        try:
            folder = os.statvfs(f"/proc/{self._driver}/root{self._scratch}")
        except OSError:
            return 0
        contents = (folder.f_blocks - folder.f_bfree) * folder.f_frsize
        return contents + (folder.f_files - folder.f_ffree) * _BYTES_PER_FILE


def _held(process: psutil.Process, is_exact: bool) -> int:
    """The bytes that a process holds. The exact figure is slow, and divides up shared pages."""
    try:
        if process.status() == psutil.STATUS_ZOMBIE:
            # Its first thread has ended, and shows no memory. Others may go on.
            process = psutil.Process(max(process.threads(), key=lambda t: t.id != process.pid).id)
        with suppress(psutil.AccessDenied):
            if is_exact:
                return int(process.memory_full_info().pss)
        return int(process.memory_info().rss)
    except (psutil.Error, ValueError):
        return 0


class SandboxError(TaskError):
    """The sandbox did not start, which says nothing about the program."""


class Execution(NamedTuple):
    stdout: str
    stderr: str
    exit_code: int
    """Minus the signal's number, if one ended it."""
    timed_out: bool
    overflowed: bool
    """Its output reached the limit, and is cut there."""
    out_of_memory: bool = False
    """Its processes and files together passed the limit, and its output is lost."""

    @property
    def ok(self) -> bool:
        return not (self.exit_code or self.timed_out or self.overflowed)


class Sandbox(Section, frozen=True):
    """Runs Python with no network, no environment and none of the user's files."""

    timeout: Positive = 6.0
    memory_mib: Annotated[int, Meta(ge=64, le=2**20)] = 1024
    processes: Count = 16
    output_mib: Annotated[int, Meta(ge=1, le=1024)] = 32
    site_packages: bool = False
    unsafe_no_sandbox: bool = False

    def run(self, program: str, stdin: str = "") -> Execution:
        """Runs a program once. Raises SandboxError if the sandbox does not start."""
        with self.session() as session:
            return session.run(program, stdin, self.timeout)

    def passes(self, program: str, prelude: str, tests: tuple[Any, ...], deadline: float) -> bool:
        """Runs `tests`, the arguments of `checker.passes`, beside the program.

        Each call of the program gets `self.timeout`, and all end by `deadline`, a monotonic time.
        """
        if tests[0] != "pytest":
            with self.session() as session:
                return session.passes(program, prelude, tests, deadline)
        key = self, os.getpid()
        kept = _WITH_PYTEST.pop(key, None) or Driver(self, has_pytest=True)
        with ExitStack() as on_error:
            on_error.callback(kept.close)
            passed = kept.passes(program, prelude, tests, deadline)
            on_error.pop_all()
        _WITH_PYTEST[key] = kept
        return passed

    def session(self) -> "closing[Driver]":
        """Gives a driver that runs one program several times, without a new start for each."""
        return closing(Driver(self))

    def refusal(self) -> str:
        """Why no program can run here, or ""."""
        try:
            with self.session() as session:
                trial = session.run("print(6 * 7)", "", _PATIENCE)
            if trial.stdout == "42\n":
                return ""
            problem = f"Python does not run in the sandbox: {trial.stderr[-300:].strip()}."
        except SandboxError as error:
            problem = str(error)
        return (
            f"{problem} It needs bubblewrap 0.7 or later (apt install bubblewrap), and user "
            "namespaces. A container gets those from deploy/seccomp.json, and Ubuntu's host from "
            "`sysctl kernel.apparmor_restrict_unprivileged_userns=0`. To run a model's "
            "programs with all your rights instead, set unsafe_no_sandbox = true"
        )


class Driver:
    """Keeps one driver for as long as the runs leave nothing behind.

    Once a program runs, whatever happens to the driver counts as that program's failure.
    """

    def __init__(self, settings: Sandbox, has_pytest: bool = False) -> None:
        self._settings, self._has_pytest, self._stack = settings, has_pytest, ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._pid = 0

    def close(self) -> None:
        self._stack.close()

    def run(self, program: str, stdin: str, timeout: float, prelude: str = "") -> Execution:
        """`prelude` is code whose names the program can use without importing them."""
        limit = self._settings.output_mib << 20
        descendants = self._prepare()
        try:
            self._send(_utf8(program), prelude, _utf8(stdin), timeout, [])
            header = self._read(driver.HEADER.size, timeout + _GRACE, descendants)
            code, timed_out, is_used_up, *sizes = driver.HEADER.unpack(header)
            out, err = (self._read(min(size, limit), _PATIENCE) for size in sizes)
        except (OSError, MemoryError) as error:
            descendants.kill()
            self.close()
            is_late, is_large = isinstance(error, TimeoutError), isinstance(error, MemoryError)
            return Execution("", "", -signal.SIGKILL, is_late, False, is_large)
        if is_used_up:
            self.close()
        stdout, stderr = (each.decode(errors="replace") for each in (out, err))
        return Execution(stdout, stderr, code, timed_out, max(sizes) >= limit)

    def passes(self, program: str, prelude: str, tests: tuple[Any, ...], deadline: float) -> bool:
        descendants, verdict = self._prepare(), driver.FAILED
        try:
            self._send(_utf8(program), prelude, b"", self._settings.timeout, _test_modules())
            self._await_ready()
            with self._starting():
                self._send(*tests)
                self._await_ready()
            verdict = self._read(len(driver.PASSED), deadline - time.monotonic(), descendants)
            # A driver that can take another program says so, also if the tests gave no verdict.
            if self._has_pytest and verdict != driver.READY:
                self._await_ready()
        except (OSError, MemoryError):
            descendants.kill()
            self.close()
        return verdict == driver.PASSED

    def _await_ready(self) -> None:
        if self._read(len(driver.READY), _PATIENCE) != driver.READY:
            raise OSError("it gave an unknown answer")

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SandboxError(f"The sandbox failed: {self._last_words() or error}.") from None

    def _prepare(self) -> Descendants:
        if (
            self._process
            and self._process.stdout
            and _is_readable(self._process.stdout.fileno(), 0)
        ):
            # It has ended while it was idle.
            self.close()
        if self._process and not self._settings.unsafe_no_sandbox and _used_loopback(self._pid):
            self.close()
        if not self._process:
            with self._starting():
                self._start()
        return Descendants(self._pid, None if self._settings.unsafe_no_sandbox else bubblewrap.HOME)

    def _start(self) -> None:
        settings = self._settings
        is_isolated = not settings.unsafe_no_sandbox
        folders = (
            list(filter(os.path.isdir, site.getsitepackages())) if settings.site_packages else []
        )
        packages = _files_of("numpy", *(_PYTEST_MODULES if self._has_pytest else ()))
        limits = {
            "memory": settings.memory_mib << 20,
            "output": settings.output_mib << 20,
            "processes": settings.processes,
            "isolated": is_isolated,
            "drop_root": is_isolated and bubblewrap.must_drop_root(),
            "pytest": self._has_pytest,
        }
        import_path = list(dict.fromkeys([*folders, *map(os.path.dirname, packages)]))
        if is_isolated:
            import_path = list(map(bubblewrap.inside, import_path))
        argument = marshal.dumps((limits, import_path)).hex()
        command = [bubblewrap.PYTHON, "-SBP", "-c", _DRIVER, argument]
        if is_isolated:
            readable = [*folders, *packages]
            self._pid = bubblewrap.start(command, readable, limits["memory"], self._spawn)
        else:
            scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            self._pid = self._spawn(command, [], self._stack.enter_context(scratch)).pid
        if self._has_pytest:
            self._send(_test_modules())
        self._await_ready()

    def _spawn(
        self, command: list[str], fds: list[int], cwd: str = "/"
    ) -> "subprocess.Popen[bytes]":
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=cwd,
            env=_ENVIRONMENT,
            pass_fds=fds,
            start_new_session=True,
        )
        self._stack.callback(self._end, self._process)
        return self._process

    def _end(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = None
        with suppress(BrokenPipeError), process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _send(self, *request: Any) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(marshal.dumps(marshal.dumps(request)))
        self._process.stdin.flush()

    def _read(self, size: int, timeout: float, watched: Descendants | None = None) -> bytes:
        """Raises MemoryError if meanwhile the watched processes pass the limit."""
        assert self._process and self._process.stdout
        fd, data, deadline = self._process.stdout.fileno(), bytearray(), time.monotonic() + timeout
        while len(data) < size:
            while not _is_readable(fd, _MEMORY_INTERVAL):
                if time.monotonic() > deadline:
                    raise TimeoutError("it does not answer")
                if watched and watched.hold_more_than(self._settings.memory_mib << 20):
                    raise MemoryError
            part = os.read(fd, min(size - len(data), 2**16))
            if not part:
                raise OSError("it ended")
            data += part
        return bytes(data)

    def _last_words(self) -> str:
        stream = self._process and self._process.stderr
        if not stream or not _is_readable(stream.fileno(), 0.1):
            return ""
        said = os.read(stream.fileno(), 2**16).decode(errors="replace")
        return said.strip().rpartition("\n")[2].rstrip(".")[:300]


# The idle drivers that have started pytest, by their settings and the process that owns them.
_WITH_PYTEST: dict[tuple[Sandbox, int], Driver] = {}


@atexit.register
def close_idle_drivers() -> None:
    for key in [key for key in _WITH_PYTEST if key[1] == os.getpid()]:
        _WITH_PYTEST.pop(key).close()


def _used_loopback(pid: int) -> bool:
    """A closed connection keeps its port for a minute, and the next program may want that port."""
    with suppress(OSError):
        return bool(re.search(r"\blo: *[1-9]", Path(f"/proc/{pid}/net/dev").read_text()))
    return False


def _is_readable(fd: int, timeout: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


@cache
def _test_modules() -> list[tuple[str, CodeType]]:
    """Our code that tests need in the sandbox, which has none of our files."""
    return [
        (module.__name__, compile(Path(str(module.__file__)).read_text(), module.__name__, "exec"))
        for module in (remote, checker)
    ]


@cache
def _files_of(*modules: str) -> list[str]:
    """The files and folders of installed modules, with the libraries that their wheels bring."""
    try:
        # Importing them also leaves their bytecode, which a sandbox could not write.
        files = [Path(str(importlib.import_module(name).__file__)) for name in modules]
    except Exception as error:
        needed = f"The sandbox needs {', '.join(modules)}"
        raise SandboxError(f"{needed}, and one cannot be imported: {error!r}.") from None
    paths = [str(file.parent if file.name == "__init__.py" else file) for file in files]
    return list(filter(os.path.exists, [*paths, *(f"{path}.libs" for path in paths)]))
